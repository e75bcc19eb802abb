// Searches and sums over a row of scores, which has one for each token of a vocabulary. scores.py describes them.
#pragma once

#include "tokenwise.h"

namespace {

constexpr float kInfinity = __builtin_inff();

// The largest of the keys that it is offered, in falling order. Of equal ones, the first comes first.
template <class Key>
class Ranking {
 public:
  Ranking(Key* keys, int32_t* places, int64_t room) : keys_(keys), places_(places), room_(room) {}

  bool takes(Key key) const { return size_ < room_ || key > keys_[room_ - 1]; }

  void offer(Key key, int32_t place) {
    if (!takes(key)) return;
    int64_t rank = size_ < room_ ? size_++ : room_ - 1;
    for (; rank > 0 && key > keys_[rank - 1]; rank--) keys_[rank] = keys_[rank - 1], places_[rank] = places_[rank - 1];
    keys_[rank] = key, places_[rank] = place;
  }

 private:
  Key* keys_;
  int32_t* places_;
  int64_t room_, size_ = 0;
};

// Most runs of a row have nothing better than what came before them, and their maximum shows that.
void top_k(const float* scores, int64_t size, int64_t count, float* best, int32_t* tokens) {
  constexpr int64_t kRun = 8 * kLanes;
  Ranking<float> ranking(best, tokens, count);
  Bits faults = {};
  for (int64_t first = 0; first < size; first += kRun) {
    const int64_t end = std::min(first + kRun, size);
    Vec top = Vec{} - kInfinity;
    for (int64_t i = first; i < end; i += kLanes) {
      const Vec part = widen_up_to(scores + i, size - i);
      top = maximum(part, top);
      faults |= (Bits)(part != part);
    }
    if (ranking.takes(largest(top)))
      for (int64_t i = first; i < end; i++) ranking.offer(scores[i], i);
  }
  if (any(faults)) std::fill_n(best, count, __builtin_nanf(""));
}

ffi::Error TopK(Floats scores, ffi::Result<Floats> best, ffi::Result<Ints> tokens) {
  const int64_t size = scores.dimensions().back(), count = best->dimensions().back();
  if (count < 1 || count > size) return ffi::Error::InvalidArgument("top_k: k must lie between 1 and the row's length");
  for_each_token(scores.element_count() / size, size, [&](int64_t row) {
    top_k(scores.typed_data() + row * size, size, count, best->typed_data() + row * count, tokens->typed_data() + row * count);
  });
  return ffi::Error::Success();
}

ffi::Error SumOfExponentials(Floats scores, ffi::Result<Floats> totals) {
  const int64_t size = scores.dimensions().back();
  for_each_token(totals->element_count(), size, [&](int64_t row) {
    const float* own = scores.typed_data() + row * size;
    Vec total = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Bits is_present = lane_mask((1u << std::min<int64_t>(size - i, kLanes)) - 1);
      total += select(is_present, exp_negative(widen_up_to(own + i, size - i)), Vec{});
    }
    totals->typed_data()[row] = sum(total);
  });
  return ffi::Error::Success();
}

}  // namespace
