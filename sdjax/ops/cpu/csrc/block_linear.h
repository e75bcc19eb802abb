// Products with quantised weights. A dense layer is a mixture with one expert.
//
// The integer product rounds the inputs to 8 bits, with a scale for each 32 or 16. The float product is exact, unless it
// goes through bfloat16.
#pragma once

#include "block_weights.h"
#include "byte_products.h"
#include "experts.h"

namespace {

// A few consecutive inputs of one row. Their sum is that of the rounded values, so a zero point cancels exactly.
template <int Count>
struct Rounded {
  int8_t values[Count];
  float scale, sum;

  // Rounds up to kLanes runs of the `count` inputs, into places that are `stride` apart. Each lane finds one run's scale.
  static void round_runs(const float* x, int64_t count, int64_t runs, Rounded* to, int64_t stride) {
    auto part = [&](int run, int k) { return count > run * Count + k ? widen_up_to(x + run * Count + k, count - run * Count - k) : Vec{}; };
    Vec sizes[kLanes] = {}, totals[kLanes] = {};
    for (int run = 0; run < runs; run++)
      UNROLL for (int k = 0; k < Count; k += kLanes) sizes[run] = larger_size(sizes[run], size_of(part(run, k)));
    const Vec scales = step_for(reduce_each(sizes, larger_size), 127), inverses = 1 / scales;
    for (int run = 0; run < runs; run++)
      UNROLL for (int k = 0; k < Count; k += kLanes) {
        const Vec shifted = part(run, k) * inverses[run] + kRound;
        store_low_bytes(to[run * stride].values + k, (Bits)shifted);
        totals[run] += shifted - kRound;
      }
    const Vec sums = sum_each(totals) * scales;
    for (int run = 0; run < runs; run++) to[run * stride].scale = scales[run], to[run * stride].sum = sums[run];
  }
};

// While a tile multiplies, it fetches from here on, by this many bytes for each block of inputs.
struct Fetch {
  const uint8_t* from;
  int64_t pace;
};

// A tile's rows share the unpacking of each code, in registers. Later tiles find the panel in the cache.
template <Encoding E, int Step>
struct IntegerProduct {
  // More rows would not fit the registers, and each size of tile takes long to build.
#if defined(__ARM_FEATURE_DOTPROD)
  static constexpr int kTileRows = 4;
#else
  static constexpr int kTileRows = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 2;
#endif
  using Packed = Rounded<Step>;
  const Format& format;
  const int64_t blocks = ceil_div(format.inputs, kBlockInputs);

  int64_t packed_size() const { return blocks * (kBlockInputs / Step); }

  // Lays out one of a tile's rows, in [steps, rows].
  void pack_row(const float* x, int64_t row, int64_t rows, Packed* tile) const {
    for (int64_t step = 0; step < packed_size(); step += kLanes) {
      const int64_t runs = std::min<int64_t>(kLanes, packed_size() - step);
      Packed::round_runs(x + step * Step, format.inputs - step * Step, runs, tile + step * rows + row, rows);
    }
  }

  // The results are [the tiles' rows, kWidth]. A panel is read in several places at once, so meanwhile its tiles fetch
  // the next one between them, from its start to its end.
  void multiply(const uint8_t* panel, const Packed* x, const Members* tiles, const Members* end, float* results) const {
    const int64_t pace = ceil_div(format.panel_bytes, (end - tiles) * blocks);
    for (int p = 0; p < kGroup; p++, panel += format.panel_bytes)
      for (const Members* tile = tiles; tile < end; tile++) {
        const Fetch fetch{panel + format.panel_bytes + (tile - tiles) * blocks * pace, pace};
        multiply_tile(tile->count, panel, x + tile->first * packed_size(), fetch,
                      results + (tile->first - tiles->first) * kWidth + p * kPanel);
      }
  }

  template <int Rows = kTileRows>
  void multiply_tile(int64_t rows, const uint8_t* panel, const Packed* x, Fetch fetch, float* results) const {
    if (rows == Rows) return multiply_panel<Rows>(panel, x, fetch, results);
    if constexpr (Rows > 1) multiply_tile<Rows - 1>(rows, panel, x, fetch, results);
  }

  template <int Rows>
  __attribute__((noinline)) void multiply_panel(const uint8_t* panel, const Packed* x, Fetch fetch, float* results) const {
    constexpr Levels kLevels = levels_of(E);
    Codes<E> codes(format, panel);
    Factors<E> factors(format, panel, Step);
    Vec sums[Rows][kPanelVectors] = {};
    for (int64_t block = 0; block < blocks; block++, codes.advance(), fetch.from += fetch.pace) {
      UNROLL for (int line = 0; line <= kLevels.bits; line++) __builtin_prefetch(fetch.from + 64 * line, 0, 2);
      UNROLL for (int first = 0; first < kBlockInputs; first += Step, x += Rows) {
        factors.advance();
        Whole dots[Rows][kPanelVectors] = {};
        dot_bytes<kLevels.largest, Step / 4>([&](int i, int v) { return codes.levels(first / 4 + i, v); }, x, dots);
        UNROLL for (int r = 0; r < Rows; r++)
          UNROLL for (int v = 0; v < kPanelVectors; v++) {
            sums[r][v] += factors.offset.of[v] * x[r].sum;
            sums[r][v] += __builtin_convertvector(dots[r][v], Vec) * (factors.scale.of[v] * x[r].scale);
          }
      }
    }
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < kPanelVectors; v++) store(results + r * kWidth + v * kLanes, sums[r][v]);
  }
};

// A few blocks at a time become panels of T that stay in L1, and linear.h's tiles multiply those.
template <Encoding E, class T>
struct FloatProduct {
  static constexpr int kTileRows = kMaxRows, kChunkPairs = 128 / sizeof(T);
  using Packed = float;
  const Format& format;
  const int64_t pairs = ceil_div(format.inputs, 2);

  int64_t packed_size() const { return packed_words<T>(pairs); }

  void pack_row(const float* x, int64_t row, int64_t rows, Packed* tile) const { ::pack_row<T>(x, format.inputs, row, rows, tile); }

  void multiply(const uint8_t* panels, const Packed* x, const Members* tiles, const Members* end, float* results) const {
    static_assert(kGroup == 4 && kBlockPairs % kChunkPairs == 0);
    auto of_panel = [&](int p) { return Widener<E>(format, panels + p * format.panel_bytes); };
    Widener<E> wideners[] = {of_panel(0), of_panel(1), of_panel(2), of_panel(3)};
    alignas(64) T weights[kGroup][kChunkPairs * kLine];
    for (int64_t pair = 0; pair < pairs; pair += kChunkPairs) {
      const int count = std::min<int64_t>(kChunkPairs, pairs - pair);
      for (int p = 0; p < kGroup; p++) wideners[p].widen_next(ceil_div(2 * count, kBlockInputs), weights[p]);
      for (const Members* tile = tiles; tile < end; tile++)
        multiply_rows<T>(tile->count, {x + tile->first * packed_size() + packed_offset<T>(pair, tile->count), weights[0],
                                       results + (tile->first - tiles->first) * kWidth, kChunkPairs * kLine, kWidth, count, pair > 0});
    }
  }
};

struct Operands {
  const float* x;
  int64_t sharing;  // This many consecutive choices have the same row of x.
  const uint8_t* weights;
  const int32_t* chosen;
  int64_t choices, experts, outputs;
  float* out;
};

template <class Product>
void multiply_members(const Product& product, const Operands& o) {
  const Grouping grouping(o.chosen, o.choices, o.experts, Product::kTileRows);
  static thread_local std::vector<char> scratch;
  const size_t bytes = grouping.choices.size() * product.packed_size() * sizeof(typename Product::Packed);
  if (scratch.size() < bytes) scratch.resize(bytes);
  auto* packed = reinterpret_cast<typename Product::Packed*>(scratch.data());
  pool().run(grouping.tiles.size(), [&](int64_t index) {
    const Members& tile = grouping.tiles[index];
    for (int64_t r = 0; r < tile.count; r++) {
      const float* row = o.x + grouping.choices[tile.first + r] / o.sharing * product.format.inputs;
      product.pack_row(row, r, tile.count, packed + tile.first * product.packed_size());
    }
  });

  const int64_t groups = o.outputs / kWidth;
  pool().run((grouping.first_tiles.size() - 1) * groups, [&](int64_t task) {
    const Members* first = grouping.tiles.data() + grouping.first_tiles[task / groups];
    const Members* end = grouping.tiles.data() + grouping.first_tiles[task / groups + 1];
    const int64_t rows = end[-1].first + end[-1].count - first->first, group = task % groups;
    static thread_local std::vector<float> results;
    if (results.size() < size_t(rows * kWidth)) results.resize(rows * kWidth);
    const uint8_t* panels = o.weights + (first->expert * groups + group) * kGroup * product.format.panel_bytes;
    product.multiply(panels, packed, first, end, results.data());
    for (int64_t r = 0; r < rows; r++)
      std::copy_n(results.data() + r * kWidth, kWidth, o.out + grouping.choices[first->first + r] * o.outputs + group * kWidth);
  });
}

using Numbers = ffi::Span<const int64_t>;

bool fits(Numbers numbers, const Bytes& w, int64_t inputs) {
  if (numbers.size() * sizeof(int64_t) != sizeof(Format)) return false;
  const Format format = load<Format>(numbers.begin());
  return format.inputs == inputs && format.panel_bytes == w.dimensions()[1];
}

ffi::Error multiply_blocks(Numbers numbers, const Bytes& w, int64_t inputs, bool exact, const Operands& o) {
  if (!fits(numbers, w, inputs) || o.outputs % kWidth || o.experts * o.outputs != w.dimensions()[0] * kPanel)
    return ffi::Error::InvalidArgument("linear: the input does not fit the quantised weight");
  for (int64_t i = 0; i < o.choices; i++)
    if (o.chosen[i] < 0 || o.chosen[i] >= o.experts) std::fill_n(o.out + i * o.outputs, o.outputs, 0.f);
  const Format format = load<Format>(numbers.begin());
  with_encoding(format.encoding, [&](auto constant) {
    constexpr Encoding E = decltype(constant)::value;
    if constexpr (E != Encoding::kFp8) {
      if (!exact && format.group % kBlockInputs) return multiply_members(IntegerProduct<E, kLeastGroup>{format}, o);
      if (!exact) return multiply_members(IntegerProduct<E, kBlockInputs>{format}, o);
    } else if constexpr (kHasNarrowInputs<BFloat16>) {
      if (!exact) return multiply_members(FloatProduct<E, BFloat16>{format}, o);
    }
    multiply_members(FloatProduct<E, float>{format}, o);
  });
  return ffi::Error::Success();
}

ffi::Error BlockLinear(Floats x, Bytes w, Ints live, ffi::Result<Floats> out, Numbers format, bool exact) {
  const int64_t rows = x.dimensions()[0];
  std::vector<int32_t> chosen(rows, -1);
  std::fill_n(chosen.begin(), std::clamp<int64_t>(*live.typed_data(), 0, rows), 0);
  const Operands operands{x.typed_data(), 1, w.typed_data(), chosen.data(), rows, 1, out->dimensions()[1], out->typed_data()};
  return multiply_blocks(format, w, x.dimensions()[1], exact, operands);
}

ffi::Error BlockExperts(Floats x, Bytes w, Ints chosen, ffi::Result<Floats> out, Numbers format, bool exact) {
  const int64_t outputs = out->dimensions()[2], sharing = chosen.dimensions()[1] / x.dimensions()[1];
  const Operands operands{x.typed_data(), sharing, w.typed_data(), chosen.typed_data(), int64_t(chosen.element_count()),
                          w.dimensions()[0] * kPanel / outputs, outputs, out->typed_data()};
  return multiply_blocks(format, w, x.dimensions()[2], exact, operands);
}

// An embedding lookup. A row that is out of range is padding, and gets zeros at no cost.
ffi::Error BlockRows(Bytes w, Ints rows, ffi::Result<Floats> out, Numbers numbers) {
  const int64_t inputs = out->dimensions()[1];
  if (!fits(numbers, w, inputs)) return ffi::Error::InvalidArgument("rows: the result does not fit the quantised weight");
  const Format format = load<Format>(numbers.begin());
  with_encoding(format.encoding, [&](auto constant) {
    pool().run(rows.element_count(), [&](int64_t index) {
      const int64_t row = rows.typed_data()[index];
      float block[kBlockInputs * kPanel], *to = out->typed_data() + index * inputs;
      if (row < 0 || row >= w.dimensions()[0] * kPanel) return std::fill(to, to + inputs, 0.f);
      Widener<decltype(constant)::value> widener(format, w.typed_data() + row / kPanel * format.panel_bytes);
      for (int64_t k = 0; k < inputs; k++) {
        if (k % kBlockInputs == 0) widener.widen_next(1, block);
        to[k] = block[k % kBlockInputs * kPanel + row % kPanel];
      }
    });
  });
  return ffi::Error::Success();
}

}  // namespace
