// The products of a mixture of experts: linear's tiles, over the tokens that have chosen each expert.
//
// The experts' panels lie end to end. A choice is a place in the flattened [tokens, choices].
#pragma once

#include "linear.h"

namespace {

// A run of the sorted choices, which all name one expert.
struct Members {
  int64_t expert, first, count;
};

struct Grouping {
  std::vector<int64_t> choices;  // They are sorted by expert. Padding is left out.
  std::vector<Members> tiles;
  std::vector<int64_t> first_tiles;  // Each chosen expert has one entry, and the end of `tiles` follows.

  Grouping(const int32_t* chosen, int64_t size, int64_t experts, int64_t tile_rows) {
    for (int64_t i = 0; i < size; i++)
      if (chosen[i] >= 0 && chosen[i] < experts) choices.push_back(i);
    std::stable_sort(choices.begin(), choices.end(), [&](int64_t a, int64_t b) { return chosen[a] < chosen[b]; });
    for (int64_t first = 0, end = 0; first < int64_t(choices.size()); first = end) {
      const int64_t expert = chosen[choices[first]];
      while (end < int64_t(choices.size()) && chosen[choices[end]] == expert) end++;
      first_tiles.push_back(tiles.size());
      const int64_t rows = end - first, count = ceil_div(rows, tile_rows);
      for (int64_t tile = 0; tile < count; tile++)
        tiles.push_back({expert, first + tile * rows / count, (tile + 1) * rows / count - tile * rows / count});
    }
    first_tiles.push_back(tiles.size());
  }
};

// `sharing` consecutive choices have the same row of x. Each expert has `panels`.
template <class T>
void experts(const float* x, int64_t sharing, int64_t inputs, const T* w, int64_t panels, const Grouping& grouping, float* out) {
  const int64_t pairs = ceil_div(inputs, 2), words = packed_words<T>(pairs);
  static thread_local std::vector<float> scratch;
  if (scratch.size() < grouping.choices.size() * words) scratch.resize(grouping.choices.size() * words);
  float* packed = scratch.data();
  pool().run(grouping.tiles.size(), [&](int64_t index) {
    const Members& tile = grouping.tiles[index];
    for (int64_t r = 0; r < tile.count; r++)
      pack_row<T>(x + grouping.choices[tile.first + r] / sharing * inputs, inputs, r, tile.count, packed + tile.first * words);
  });

  // A task is one group of one expert's panels. Its later tiles find those weights in L2.
  const int64_t groups = panels / kGroup;
  pool().run((grouping.first_tiles.size() - 1) * groups, [&](int64_t task) {
    const int64_t panel = task % groups * kGroup;
    const int64_t first = grouping.first_tiles[task / groups], tiles = grouping.first_tiles[task / groups + 1] - first;
    for (int index = 0; index < tiles; index++) {
      const Members& tile = grouping.tiles[first + index];
      float results[kMaxRows * kWidth];
      multiply_rows<T>(tile.count, {.x = packed + tile.first * words,
                                    .w = w + (tile.expert * panels + panel) * pairs * kLine,
                                    .out = results,
                                    .panel_stride = pairs * kLine,
                                    .out_stride = kWidth,
                                    .pairs = int(pairs),
                                    .accumulate = false,
                                    .index = index,
                                    .tiles = int(tiles),
                                    .to_next_block = kGroup * pairs * kLine});
      for (int64_t r = 0; r < tile.count; r++)
        std::copy_n(results + r * kWidth, kWidth, out + (grouping.choices[tile.first + r] * panels + panel) * kPanel);
    }
  });
}

inline ffi::Error Experts(Floats x, ffi::AnyBuffer w, Ints chosen, ffi::Result<Floats> out, int32_t storage) {
  const int64_t inputs = x.dimensions()[2], outputs = out->dimensions()[2], panels = outputs / kPanel;
  if (w.dimensions()[1] != ceil_div(inputs, 2) || outputs % (kGroup * kPanel) || w.dimensions()[0] % panels)
    return ffi::Error::InvalidArgument("experts: the input does not fit the packed weight");
  const int64_t count = w.dimensions()[0] / panels, sharing = chosen.dimensions()[1] / x.dimensions()[1];
  const int32_t* choices = chosen.typed_data();
  float* y = out->typed_data();
  for (int64_t i = 0; i < int64_t(chosen.element_count()); i++)
    if (choices[i] < 0 || choices[i] >= count) std::fill_n(y + i * outputs, outputs, 0.f);
  const Grouping grouping(choices, chosen.element_count(), count, kMaxRows);
  auto product = [&](auto* data) { experts(x.typed_data(), sharing, inputs, data, panels, grouping, y); };
  if (storage == kInt8) product(static_cast<const int8_t*>(w.untyped_data()));
  else with_storage(storage, w, product);
  return ffi::Error::Success();
}

}  // namespace
