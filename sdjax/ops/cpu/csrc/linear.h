// The matrix product.
//
// Weights are [panels, input pairs, 32]: a line holds two inputs of 16 outputs. bfloat16 and int8 lines are
// [output][input], so that a lane holds an output's pair; the other types are [input][output].
#pragma once

#include "handlers.h"

namespace {

constexpr int kPanel = 16, kLine = 2 * kPanel;
constexpr int kGroup = 4;  // the panel count is a multiple of this
constexpr int kMaxRows = kLanes == 16 ? 12 : 6;
constexpr int kAhead = 32;       // lines between a prefetch and its use
constexpr int kBlockPairs = 256;  // keeps a tile of inputs in L1, and a sum of 8-bit by 16-bit products in 32 bits

// As many output vectors as leave the sums in registers. More panels at once are also more memory streams.
constexpr int tile_vectors(int rows) { return kLanes == 16 ? (rows <= 6 ? 4 : 2) : kLanes == 8 ? (rows <= 2 ? 4 : 2) : 4; }

template <class T>
inline Vec load_weights(const T* line, int input, int output) {
  return widen(line + input * kPanel + output);
}

inline Vec load_weights(const BFloat16* line, int input, int output) {
  Bits both = load<Bits>(line + 2 * output);
  if (input == 0) return (Vec)(both << 16);
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The mask is read from memory. In one of the sixteen registers it would make a full tile spill its sums.
  static const Bits high_halves = Bits{} + 0xFFFF0000u;
  asm("vpand %1, %0, %0" : "+x"(both) : "m"(high_halves));
  return (Vec)both;
#else
  return (Vec)(both & 0xFFFF0000u);
#endif
}

template <class T>
struct Tile {
  const float* x;  // [pairs, 2, rows]
  const T* w;
  float* out;
  int64_t panel_stride, out_stride;
  int pairs, panels;
  bool accumulate;
};

template <int Rows, class T>
void multiply(const Tile<T>& t) {
  constexpr int kVectors = tile_vectors(Rows), kPanels = kVectors * kLanes / kPanel;
  const int64_t stride = t.panel_stride;
  const int turn = std::max(0, t.pairs - kAhead);  // from here on, prefetch the next panels' first lines
  for (int panel = 0; panel < t.panels; panel += kPanels) {
    const T* w = t.w + panel * stride;
    const float* x = t.x;
    float* out = t.out + panel * kPanel;
    Vec sums[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < kVectors; v++)
        sums[r][v] = t.accumulate ? load<Vec>(out + r * t.out_stride + v * kLanes) : Vec{};
    for (int pair = 0; pair < t.pairs; pair++, w += kLine, x += 2 * Rows) {
      const T* ahead = w + (pair < turn ? kAhead * kLine : kPanels * stride - turn * kLine);
      UNROLL for (int p = 0; p < kPanels; p++)
        UNROLL for (int i = 0; i < kLine; i += 64 / sizeof(T)) __builtin_prefetch(ahead + p * stride + i, 0, 2);
      UNROLL for (int input = 0; input < 2; input++) {
        Vec weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++)
          weights[v] = load_weights(w + v * kLanes / kPanel * stride, input, v * kLanes % kPanel);
        UNROLL for (int r = 0; r < Rows; r++)
          UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] += weights[v] * x[input * Rows + r];
        asm("" : "+r"(w));  // load the line again for its second input: holding it would spill sums
      }
    }
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < kVectors; v++) store(out + r * t.out_stride + v * kLanes, sums[r][v]);
  }
}

#if defined(HAS_BFLOAT16_PRODUCTS)
// Twice the rate, for inputs that are rounded to bfloat16 as on a GPU.
// Each block of inputs fills the first half of its place in x, with [pairs, rows] of two such values.
template <int Rows>
void multiply(const Tile<BFloat16>& t) {
  constexpr int kVectors = tile_vectors(Rows), kPanels = kVectors * kLanes / kPanel;
  const int64_t stride = t.panel_stride;
  const int turn = std::max(0, t.pairs - kAhead);
  for (int panel = 0; panel < t.panels; panel += kPanels) {
    const BFloat16* w = t.w + panel * stride;
    const float* x = t.x;
    float* out = t.out + panel * kPanel;
    Vec sums[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = t.accumulate ? load<Vec>(out + r * t.out_stride + v * kLanes) : Vec{};
    for (int pair = 0; pair < t.pairs; pair++, w += kLine, x += Rows) {
      if (pair % kBlockPairs == 0) x = t.x + 2 * Rows * pair;
      const BFloat16* ahead = w + (pair < turn ? kAhead * kLine : kPanels * stride - turn * kLine);
      UNROLL for (int p = 0; p < kPanels; p++) __builtin_prefetch(ahead + p * stride, 0, 2);
      Bits weights[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load<Bits>(w + v * kLanes / kPanel * stride + 2 * (v * kLanes % kPanel));
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < kVectors; v++)
          sums[r][v] = add_bfloat16_products(sums[r][v], weights[v], Bits{} + load<uint32_t>(x + r));
    }
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < kVectors; v++) store(out + r * t.out_stride + v * kLanes, sums[r][v]);
  }
}
#endif

// int8 weights meet inputs that are rounded to 16 bits, so an outlier among the inputs costs the others no accuracy.
// Each block of inputs fills its place in x with [pairs, rows] of two int16, and then a scale for each row.
template <int Rows>
void multiply(const Tile<int8_t>& t) {
  constexpr int kVectors = tile_vectors(Rows), kPanels = kVectors * kLanes / kPanel;
  const int64_t stride = t.panel_stride;
  const int turn = std::max(0, t.pairs - 2 * kAhead);
  for (int panel = 0; panel < t.panels; panel += kPanels) {
    const int8_t* w = t.w + panel * stride;
    for (int r = 0; r < Rows && !t.accumulate; r++) std::fill_n(t.out + panel * kPanel + r * t.out_stride, kPanels * kPanel, 0.f);
    for (int first = 0; first < t.pairs; first += kBlockPairs) {
      const float* x = t.x + 2 * Rows * first;
      Whole sums[Rows][kVectors] = {};
      for (int pair = first; pair < std::min(first + kBlockPairs, t.pairs); pair++, w += kLine, x += Rows) {
        const int8_t* ahead = w + (pair < turn ? 2 * kAhead * kLine : kPanels * stride - turn * kLine);
        UNROLL for (int p = 0; p < kPanels; p++) __builtin_prefetch(ahead + p * stride, 0, 2);
        Whole weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++)
          weights[v] = widen_pairs(w + v * kLanes / kPanel * stride + 2 * (v * kLanes % kPanel));
        UNROLL for (int r = 0; r < Rows; r++)
          UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = add_pair_products(sums[r][v], weights[v], Whole{} + load<int32_t>(x + r));
      }
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < kVectors; v++) {
          float* out = t.out + panel * kPanel + r * t.out_stride + v * kLanes;
          store(out, load<Vec>(out) + __builtin_convertvector(sums[r][v], Vec) * x[r]);
        }
    }
  }
}

template <class T, int Rows = kMaxRows>
void multiply_rows(int rows, const Tile<T>& tile) {
  if (rows == Rows) return multiply<Rows>(tile);
  if constexpr (Rows > 1) multiply_rows<T, Rows - 1>(rows, tile);
}

// Lays out a tile's rows as `multiply` reads them, in 2 * pairs floats for each.
template <class T>
void pack(const float* x, int64_t rows, int64_t inputs, float* to) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t k = 0; k < inputs; k++) to[k * rows + r] = x[r * inputs + k];
  std::fill_n(to + inputs * rows, inputs % 2 * rows, 0.f);
}

#if defined(HAS_BFLOAT16_PRODUCTS)
template <>
void pack<BFloat16>(const float* x, int64_t rows, int64_t inputs, float* to) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t k = 0; k < inputs; k += kLanes) {
      const Halves rounded = round_to_bfloat16(widen_up_to(x + r * inputs + k, inputs - k));
      float* block = to + k / (2 * kBlockPairs) * 2 * kBlockPairs * rows + k / 2 % kBlockPairs * rows + r;
      for (int64_t pair = 0; pair < std::min<int64_t>(kLanes / 2, ceil_div(inputs - k, 2)); pair++)
        std::memcpy(block + pair * rows, reinterpret_cast<const char*>(&rounded) + 4 * pair, 4);
    }
}
#endif

template <>
void pack<int8_t>(const float* x, int64_t rows, int64_t inputs, float* to) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t first = 0; first < inputs; first += 2 * kBlockPairs) {
      const int64_t count = std::min<int64_t>(2 * kBlockPairs, inputs - first), pairs = ceil_div(count, 2);
      const float* from = x + r * inputs + first;
      Vec top = {}, faults = {};  // NaN once a value is not finite
      for (int64_t k = 0; k < count; k += kLanes) {
        const Vec values = widen_up_to(from + k, count - k);
        top = maximum(top, maximum(values, -values)), faults += values - values;
      }
      const float scale = std::max(largest(top), 1e-30f) / 32767 + sum(faults);
      Halves rounded[2 * kBlockPairs / kLanes];
      for (int64_t k = 0; k < count; k += kLanes)
        rounded[k / kLanes] = __builtin_convertvector((Bits)(widen_up_to(from + k, count - k) * (1 / scale) + kRound), Halves);
      float* block = to + first * rows + r;
      for (int64_t pair = 0; pair < pairs; pair++)
        std::memcpy(block + pair * rows, reinterpret_cast<const char*>(rounded) + 4 * pair, 4);
      block[pairs * rows] = scale;
    }
}

template <class T>
void linear(const float* x, int64_t rows, int64_t inputs, const T* w, int64_t panels, float* out) {
  const int64_t pairs = ceil_div(inputs, 2), tiles = ceil_div(rows, kMaxRows);
  auto first_row = [&](int64_t tile) { return tile * rows / tiles; };

  static thread_local std::vector<float> scratch;
  if (scratch.size() < size_t(rows * pairs * 2)) scratch.resize(rows * pairs * 2);
  float* packed = scratch.data();
  pool().run(tiles, [&](int64_t tile) {
    const int64_t first = first_row(tile);
    pack<T>(x + first * inputs, first_row(tile + 1) - first, inputs, packed + first * pairs * 2);
  });

  // One tile streams the weights once. Several reuse a block of them from L2, while leaving each thread a few tasks.
  const int64_t block = tiles == 1 ? pairs : kBlockPairs;
  const int64_t span = kGroup * (tiles == 1 ? 1 : std::clamp<int64_t>(panels / (kGroup * 4 * pool().size()), 1, 4));
  pool().run(ceil_div(panels, span), [&](int64_t task) {
    const int64_t panel = task * span;
    for (int64_t pair = 0; pair < pairs; pair += block)
      for (int64_t tile = 0; tile < tiles; tile++) {
        const int64_t first = first_row(tile), count = first_row(tile + 1) - first;
        multiply_rows<T>(count, {packed + 2 * (first * pairs + pair * count), w + (panel * pairs + pair) * kLine,
                                 out + (first * panels + panel) * kPanel, pairs * kLine, panels * kPanel,
                                 int(std::min(block, pairs - pair)), int(std::min(span, panels - panel)), pair > 0});
      }
  });
}

// From [panels, 16, units] to panels of [units, 16] that are `stride` bytes apart.
// Loading is mostly page faults, so the threads share those too.
template <class Unit>
void transpose(const char* from, Unit* to, int64_t panels, int64_t units, int64_t stride) {
  pool().run(panels, [&](int64_t panel) {
    for (int64_t first = 0; first < units; first += 64)
      for (int lane = 0; lane < kPanel; lane++)
        for (int64_t k = first; k < std::min(first + 64, units); k++)
          to[panel * stride / sizeof(Unit) + k * kPanel + lane] = load<Unit>(from + ((panel * kPanel + lane) * units + k) * sizeof(Unit));
  });
}

inline ffi::Error Linear(Floats x, ffi::AnyBuffer w, Ints live, ffi::Result<Floats> out, int32_t storage) {
  const int64_t total = x.dimensions()[0], inputs = x.dimensions()[1], panels = w.dimensions()[0];
  if (w.dimensions()[1] != ceil_div(inputs, 2) || panels % kGroup)
    return ffi::Error::InvalidArgument("linear: the input does not fit the packed weight");
  const int64_t rows = std::clamp<int64_t>(*live.typed_data(), 0, total);
  float* y = out->typed_data();
  std::fill(y + rows * panels * kPanel, y + total * panels * kPanel, 0.f);
  auto product = [&](auto* data) { linear(x.typed_data(), rows, inputs, data, panels, y); };
  if (rows && storage == kInt8) product(static_cast<const int8_t*>(w.untyped_data()));
  else if (rows) with_storage(storage, w, product);
  return ffi::Error::Success();
}

}  // namespace
