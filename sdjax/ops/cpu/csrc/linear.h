// The matrix product.
//
// Weights are [panels, input pairs, 32]: a line holds two inputs of 16 outputs. bfloat16 and int8 lines are
// [output][input], so that a lane holds an output's pair; the other types are [input][output].
#pragma once

#include "handlers.h"

namespace {

constexpr int kPanel = 16, kLine = 2 * kPanel;
constexpr int kGroup = 4;  // the panel count is a multiple of this
constexpr int64_t kWidth = kGroup * kPanel;  // A task has this many outputs.
constexpr int kMaxRows = kLanes == 16 ? 12 : 6;
constexpr int kAhead = 2048;      // bytes of a panel between a prefetch and its use
constexpr int kBlockPairs = 256;  // keeps a tile of inputs in L1, and a sum of 8-bit by 16-bit products in 32 bits
constexpr int kRowWords = kBlockPairs + 16;  // A block of narrow inputs gives each row these. The rest spreads rows over L1.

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

// Weights of these types meet inputs that are rounded to 16 bits.
template <class T>
constexpr bool kHasNarrowInputs = std::is_same_v<T, int8_t>;
#if defined(HAS_BFLOAT16_PRODUCTS)
template <>
constexpr bool kHasNarrowInputs<BFloat16> = true;
#endif

// Returns the room that each of a tile's rows takes for so many pairs of inputs.
template <class T>
int64_t packed_words(int64_t pairs) { return kHasNarrowInputs<T> ? ceil_div(pairs, kBlockPairs) * kRowWords : 2 * pairs; }

// Returns where a tile of so many rows has this pair of its first row.
template <class T>
int64_t packed_offset(int64_t pair, int64_t rows) {
  return kHasNarrowInputs<T> ? pair / kBlockPairs * rows * kRowWords + pair % kBlockPairs : 2 * pair * rows;
}

// A few rows of inputs, and the group of panels that they meet.
template <class T>
struct Tile {
  const float* x;  // It is as `pack_row` lays it out.
  const T* w;
  float* out;
  int64_t panel_stride, out_stride;
  int pairs;
  bool accumulate;
  // Several tiles may multiply one block of weights. Each then fetches its part of the block that comes next.
  int index = 0, tiles = 1;
  int64_t to_next_block = 0;
};

// Keeps the memory busy while a tile multiplies `Panels` panels side by side.
template <int Panels, class T>
class Prefetcher {
 public:
  Prefetcher(const Tile<T>& t, const T* w) : stride_(t.panel_stride * sizeof(T)), pace_(ceil_div(kLineBytes, t.tiles)) {
    ahead_ = reinterpret_cast<const char*>(w);
    if (t.tiles > 1) {
      ahead_ += t.to_next_block * sizeof(T) + t.index * t.pairs * kLineBytes / t.tiles;
      return;
    }
    turn_ = ahead_ + std::max<int64_t>(t.pairs * kLineBytes, kAhead);
    next_panels_ = ahead_ + Panels * stride_;
    ahead_ += kAhead;
  }

  // It is called for each pair of inputs.
  ALWAYS_INLINE void advance() {
    if (ahead_ == turn_) ahead_ = next_panels_;
    UNROLL for (int p = 0; p < Panels; p++)
      UNROLL for (int i = 0; i < kLineBytes; i += 64) __builtin_prefetch(ahead_ + p * stride_ + i, 0, 2);
    ahead_ += pace_;
  }

 private:
  static constexpr int64_t kLineBytes = kLine * sizeof(T);
  const int64_t stride_, pace_;
  const char *ahead_, *turn_ = nullptr, *next_panels_ = nullptr;
};

template <int Rows, class T>
void multiply(const Tile<T>& t) {
  constexpr int kVectors = tile_vectors(Rows), kPanels = kVectors * kLanes / kPanel;
  const int64_t stride = t.panel_stride;
  for (int panel = 0; panel < kGroup; panel += kPanels) {
    const T* w = t.w + panel * stride;
    Prefetcher<kPanels, T> prefetcher(t, w);
    const float* x = t.x;
    float* out = t.out + panel * kPanel;
    Vec sums[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < kVectors; v++)
        sums[r][v] = t.accumulate ? load<Vec>(out + r * t.out_stride + v * kLanes) : Vec{};
    for (int pair = 0; pair < t.pairs; pair++, w += kLine, x += 2 * Rows) {
      prefetcher.advance();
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
template <int Rows>
void multiply(const Tile<BFloat16>& t) {
  constexpr int kVectors = tile_vectors(Rows), kPanels = kVectors * kLanes / kPanel;
  const int64_t stride = t.panel_stride;
  for (int panel = 0; panel < kGroup; panel += kPanels) {
    const BFloat16* w = t.w + panel * stride;
    Prefetcher<kPanels, BFloat16> prefetcher(t, w);
    float* out = t.out + panel * kPanel;
    Vec sums[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = t.accumulate ? load<Vec>(out + r * t.out_stride + v * kLanes) : Vec{};
    for (int first = 0; first < t.pairs; first += kBlockPairs) {
      const float* x = t.x + packed_offset<BFloat16>(first, Rows);
      for (const float* end = x + std::min(kBlockPairs, t.pairs - first); x != end; w += kLine, x++) {
        prefetcher.advance();
        Bits weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) weights[v] = load<Bits>(w + v * kLanes / kPanel * stride + 2 * (v * kLanes % kPanel));
        UNROLL for (int r = 0; r < Rows; r++)
          UNROLL for (int v = 0; v < kVectors; v++)
            sums[r][v] = add_bfloat16_products(sums[r][v], weights[v], Bits{} + load<uint32_t>(x + r * kRowWords));
      }
    }
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < kVectors; v++) store(out + r * t.out_stride + v * kLanes, sums[r][v]);
  }
}
#endif

// int8 weights meet inputs that are rounded to 16 bits, so an outlier among the inputs costs the others no accuracy.
// In each block of inputs, a row's scale follows its pairs.
template <int Rows>
void multiply(const Tile<int8_t>& t) {
  constexpr int kVectors = tile_vectors(Rows), kPanels = kVectors * kLanes / kPanel;
  const int64_t stride = t.panel_stride;
  for (int panel = 0; panel < kGroup; panel += kPanels) {
    const int8_t* w = t.w + panel * stride;
    Prefetcher<kPanels, int8_t> prefetcher(t, w);
    for (int r = 0; r < Rows && !t.accumulate; r++) std::fill_n(t.out + panel * kPanel + r * t.out_stride, kPanels * kPanel, 0.f);
    for (int first = 0; first < t.pairs; first += kBlockPairs) {
      const float *block = t.x + packed_offset<int8_t>(first, Rows), *x = block;
      Whole sums[Rows][kVectors] = {};
      for (int pair = first; pair < std::min(first + kBlockPairs, t.pairs); pair++, w += kLine, x++) {
        prefetcher.advance();
        Whole weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++)
          weights[v] = widen_pairs(w + v * kLanes / kPanel * stride + 2 * (v * kLanes % kPanel));
        UNROLL for (int r = 0; r < Rows; r++)
          UNROLL for (int v = 0; v < kVectors; v++)
            sums[r][v] = add_pair_products(sums[r][v], weights[v], Whole{} + load<int32_t>(x + r * kRowWords));
      }
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < kVectors; v++) {
          float* out = t.out + panel * kPanel + r * t.out_stride + v * kLanes;
          store(out, load<Vec>(out) + __builtin_convertvector(sums[r][v], Vec) * block[r * kRowWords + kBlockPairs]);
        }
    }
  }
}

template <class T, int Rows = kMaxRows>
void multiply_rows(int rows, const Tile<T>& tile) {
  if (rows == Rows) return multiply<Rows>(tile);
  if constexpr (Rows > 1) multiply_rows<T, Rows - 1>(rows, tile);
}

// Lays out one of a tile's rows as `multiply` reads it: floats as [inputs, rows], and narrow inputs as [blocks, rows, pairs].
template <class T>
void pack_row(const float* x, int64_t inputs, int64_t row, int64_t rows, float* tile) {
  for (int64_t k = 0; k < inputs; k++) tile[k * rows + row] = x[k];
  if (inputs % 2) tile[inputs * rows + row] = 0;
}

#if defined(HAS_BFLOAT16_PRODUCTS)
template <>
void pack_row<BFloat16>(const float* x, int64_t inputs, int64_t row, int64_t rows, float* tile) {
  float* to = tile + row * kRowWords;
  for (int64_t first = 0; first < inputs; first += 2 * kBlockPairs, to += rows * kRowWords)
    for (int64_t k = first; k < std::min(first + 2 * kBlockPairs, inputs); k += kLanes)
      store(to + (k - first) / 2, round_to_bfloat16(widen_up_to(x + k, inputs - k)));
}
#endif

template <>
void pack_row<int8_t>(const float* x, int64_t inputs, int64_t row, int64_t rows, float* tile) {
  float* to = tile + row * kRowWords;
  for (int64_t first = 0; first < inputs; first += 2 * kBlockPairs, to += rows * kRowWords) {
    const int64_t count = std::min<int64_t>(2 * kBlockPairs, inputs - first);
    Vec top = {};
    for (int64_t k = 0; k < count; k += kLanes) top = larger_size(top, size_of(widen_up_to(x + first + k, count - k)));
    const float scale = step_for(Vec{} + reduce(top, larger_size), 32767)[0];
    for (int64_t k = 0; k < count; k += kLanes)
      store(to + k / 2, __builtin_convertvector((Bits)(widen_up_to(x + first + k, count - k) * (1 / scale) + kRound), Halves));
    to[kBlockPairs] = scale;
  }
}

// Each of the first `scaled` outputs is multiplied by its entry of `scales`.
template <class T>
void linear(const float* x, int64_t rows, int64_t inputs, const T* w, int64_t panels, const float* scales, int64_t scaled, float* out) {
  const int64_t pairs = ceil_div(inputs, 2), words = packed_words<T>(pairs), tiles = ceil_div(rows, kMaxRows);
  auto first_row = [&](int64_t tile) { return tile * rows / tiles; };

  static thread_local std::vector<float> scratch;
  if (scratch.size() < size_t(rows * words)) scratch.resize(rows * words);
  float* packed = scratch.data();
  pool().run(tiles, [&](int64_t tile) {
    const int64_t first = first_row(tile), count = first_row(tile + 1) - first;
    for (int64_t r = 0; r < count; r++) pack_row<T>(x + (first + r) * inputs, inputs, r, count, packed + first * words);
  });

  // One tile streams the weights once. Several reuse a block of them from L2.
  const int64_t block = tiles == 1 ? pairs : kBlockPairs;
  pool().run(panels / kGroup, [&](int64_t group) {
    const int64_t panel = group * kGroup;
    for (int64_t pair = 0; pair < pairs; pair += block) {
      const int64_t to_next_block = (pair + block < pairs ? block : kGroup * pairs - pair) * kLine;
      for (int tile = 0; tile < tiles; tile++) {
        const int64_t first = first_row(tile), count = first_row(tile + 1) - first;
        multiply_rows<T>(count, {.x = packed + first * words + packed_offset<T>(pair, count),
                                 .w = w + (panel * pairs + pair) * kLine,
                                 .out = out + (first * panels + panel) * kPanel,
                                 .panel_stride = pairs * kLine,
                                 .out_stride = panels * kPanel,
                                 .pairs = int(std::min(block, pairs - pair)),
                                 .accumulate = pair > 0,
                                 .index = tile,
                                 .tiles = int(tiles),
                                 .to_next_block = to_next_block});
      }
    }
    const int64_t count = std::min(kWidth, scaled - group * kWidth);
    for (int64_t r = 0; r < rows && count > 0; r++) {
      float* results = out + (r * panels + panel) * kPanel;
      map_vectors(count, results, [](Vec result, Vec scale) { return result * scale; }, results, scales + group * kWidth);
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

// There is a scale for each output, or none.
inline ffi::Error Linear(Floats x, ffi::AnyBuffer w, Floats scales, Ints live, ffi::Result<Floats> out, int32_t storage) {
  const int64_t total = x.dimensions()[0], inputs = x.dimensions()[1], panels = w.dimensions()[0];
  if (w.dimensions()[1] != ceil_div(inputs, 2) || panels % kGroup)
    return ffi::Error::InvalidArgument("linear: the input does not fit the packed weight");
  const int64_t rows = std::clamp<int64_t>(*live.typed_data(), 0, total);
  float* y = out->typed_data();
  std::fill(y + rows * panels * kPanel, y + total * panels * kPanel, 0.f);
  auto product = [&](auto* data) { linear(x.typed_data(), rows, inputs, data, panels, scales.typed_data(), scales.element_count(), y); };
  if (rows && storage == kInt8) product(static_cast<const int8_t*>(w.untyped_data()));
  else if (rows) with_storage(storage, w, product);
  return ffi::Error::Success();
}

}  // namespace
