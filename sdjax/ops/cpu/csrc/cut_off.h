// The cut-off of top-k and top-p, as cut_off.py describes it.
//
// A few passes over a row find the narrow band in which the cut-off lies. The rest of the search reads only that band.
#pragma once

#include <vector>

#include "scores.h"

namespace {

constexpr float kFarthest = 32;  // All logits that are further below the best one share the last band.
constexpr float kBandWidth = 0.5;

struct Weighted {
  const float* logits;  // None is above 0, so its size is its distance from the best.
  const float* weights;
  int64_t size;

  // Returns the weight of the logits that are nearer than `bound`.
  float within(float bound) const {
    constexpr int kSums = 4;  // With one sum, each addition would wait for the last.
    const int32_t bits = load<int32_t>(&bound);  // As a float, a tiny bound would be flushed to zero.
    const auto part = [&](Vec logit, Vec weight) { return select((Bits)((Whole)size_of(logit) < bits), weight, Vec{}); };
    Vec totals[kSums] = {};
    int64_t i = 0;
    for (; i + kSums * kLanes <= size; i += kSums * kLanes)
      for (int s = 0; s < kSums; s++) totals[s] += part(widen(logits + i + s * kLanes), widen(weights + i + s * kLanes));
    for (; i < size; i += kLanes) totals[0] += part(widen_up_to(logits + i, size - i), widen_up_to(weights + i, size - i));
    return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
  }

  // Returns the logits at a distance from `near` up to but not including `far`. They last until the thread's next call.
  Weighted band(float near, float far) const {
    static thread_local std::vector<float> room;
    room.resize(std::max<size_t>(room.size(), 2 * size));
    float *kept_logits = room.data(), *kept_weights = room.data() + size;
    int64_t count = 0;
    for (int64_t first = 0; first < size; first += kLanes) {
      const Vec distance = size_of(widen_up_to(logits + first, size - first));
      const Bits is_inside = (Bits)(distance >= near) & (Bits)(distance < far);
      if (!any(is_inside)) continue;
      for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, size - first); lane++) {
        kept_logits[count] = logits[first + lane];
        kept_weights[count] = weights[first + lane];
        count += is_inside[lane] & 1;
      }
    }
    return {kept_logits, kept_weights, count};
  }
};

// Returns the largest distance such that the logits which are nearer weigh less than `enough`.
float cut_distance(const Weighted& row, float enough) {
  float near = 0, far = kInfinity, weight_nearer = 0;
  for (float step = kFarthest / 2; step >= kBandWidth; step /= 2) {
    const float middle = near + step, weight = row.within(middle);
    if (weight < enough) {
      near = middle;
      weight_nearer = weight;
    } else {
      far = middle;
    }
  }

  // Non-negative floats order as their bits do. The answer is from `low` up to but not including `high`.
  const Weighted band = row.band(near, far);
  uint32_t low = load<uint32_t>(&near), high = load<uint32_t>(&far) + (far == kInfinity);
  while (high - low > 1) {
    const uint32_t middle = low + (high - low) / 2;
    if (weight_nearer + band.within(load<float>(&middle)) < enough) low = middle;
    else high = middle;
  }
  return load<float>(&low);
}

ffi::Error CutOff(Floats logits, Floats weights, Floats enough, ffi::Result<Floats> cuts) {
  const int64_t size = logits.dimensions().back();
  for_each_token(cuts->element_count(), size, [&](int64_t row) {
    const Weighted own{logits.typed_data() + row * size, weights.typed_data() + row * size, size};
    cuts->typed_data()[row] = -cut_distance(own, enough.typed_data()[row]);
  });
  return ffi::Error::Success();
}

}  // namespace
