// The CPU kernels: linear and paged attention, as XLA FFI handlers.
//
// Written on the compiler's vector extensions and built once per instruction set (native.py).
// A row's result never depends on the other rows or on the thread count: each sum is taken in one fixed order.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "simd.h"
#include "thread_pool.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;

// Calls f with a typed pointer to the buffer. The codes are native.py's.
template <class F>
void with_storage(int32_t code, const ffi::AnyBuffer& buffer, F f) {
  const void* data = buffer.untyped_data();
  if (code == 0) f(static_cast<const float*>(data));
  if (code == 1) f(static_cast<const BFloat16*>(data));
  if (code == 2) f(static_cast<const Float16*>(data));
}

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// ---------------------------------------------------------------------------------------------------- linear
//
// Weights are [panels, input pairs, 32]: a line holds two inputs of 16 outputs. bfloat16 and int8 lines are
// [output][input], so that a lane holds an output's pair; the other types are [input][output].

constexpr int kPanel = 16, kLine = 2 * kPanel;
constexpr int kGroup = 4;  // the panel count is a multiple of this
constexpr int kMaxRows = kLanes == 16 ? 12 : 6;
constexpr int kAhead = 32;       // lines between a prefetch and its use
constexpr int kBlockPairs = 256;  // keeps a tile of inputs in L1, and a sum of 8-bit by 16-bit products in 32 bits
constexpr int32_t kInt8 = 3;      // a storage code that only weights have

// As many output vectors as leave the sums in registers. More panels at once are also more memory streams.
constexpr int tile_vectors(int rows) { return kLanes == 16 ? (rows <= 6 ? 4 : 2) : kLanes == 8 ? (rows <= 2 ? 4 : 2) : 4; }

template <class T>
inline Vec load_weights(const T* line, int input, int output) {
  return widen(line + input * kPanel + output);
}

inline Vec load_weights(const BFloat16* line, int input, int output) {
  Bits both = load<Bits>(line + 2 * output);
  return (Vec)(input == 0 ? both << 16 : both & 0xFFFF0000u);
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

#if defined(__AVX512BF16__)
// Twice the rate, for inputs that are rounded to bfloat16 as on a GPU.
// Each block of inputs fills the first half of its place in x, with [pairs, rows] of two such values.
template <int Rows>
void multiply(const Tile<BFloat16>& t) {
  constexpr int kPanels = tile_vectors(Rows);
  const int64_t stride = t.panel_stride;
  const int turn = std::max(0, t.pairs - kAhead);
  for (int panel = 0; panel < t.panels; panel += kPanels) {
    const BFloat16* w = t.w + panel * stride;
    const float* x = t.x;
    float* out = t.out + panel * kPanel;
    Vec sums[Rows][kPanels];
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int p = 0; p < kPanels; p++) sums[r][p] = t.accumulate ? load<Vec>(out + r * t.out_stride + p * kPanel) : Vec{};
    for (int pair = 0; pair < t.pairs; pair++, w += kLine, x += Rows) {
      if (pair % kBlockPairs == 0) x = t.x + 2 * Rows * pair;
      const BFloat16* ahead = w + (pair < turn ? kAhead * kLine : kPanels * stride - turn * kLine);
      Bits weights[kPanels];
      UNROLL for (int p = 0; p < kPanels; p++) __builtin_prefetch(ahead + p * stride, 0, 2), weights[p] = load<Bits>(w + p * stride);
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int p = 0; p < kPanels; p++)
          sums[r][p] = _mm512_dpbf16_ps(sums[r][p], (__m512bh)weights[p], (__m512bh)(Bits{} + load<uint32_t>(x + r)));
    }
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int p = 0; p < kPanels; p++) store(out + r * t.out_stride + p * kPanel, sums[r][p]);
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

#if defined(__AVX512BF16__)
template <>
void pack<BFloat16>(const float* x, int64_t rows, int64_t inputs, float* to) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t k = 0; k < inputs; k += kLanes) {
      const __m256bh rounded = _mm512_cvtneps_pbh(widen_up_to(x + r * inputs + k, inputs - k));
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

// From [panels, 16, units] to [panels, units, 16]. Loading is mostly page faults, so the threads share those too.
template <class Unit>
void transpose(const char* from, Unit* to, int64_t panels, int64_t units) {
  pool().run(panels, [&](int64_t panel) {
    for (int64_t first = 0; first < units; first += 64)
      for (int lane = 0; lane < kPanel; lane++)
        for (int64_t k = first; k < std::min(first + 64, units); k++)
          to[(panel * units + k) * kPanel + lane] = load<Unit>(from + ((panel * kPanel + lane) * units + k) * sizeof(Unit));
  });
}

ffi::Error Linear(Floats x, ffi::AnyBuffer w, Ints live, ffi::Result<Floats> out, int32_t storage) {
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

// ------------------------------------------------------------------------------------------------- attention
//
// The arguments are attention.py's Layout. A task is one tile and one KV head: it widens a block of keys
// and values once, and updates the running softmax of every query row from it.

constexpr int kBlock = 64;
constexpr int kChunk = 4 * kLanes;  // head sizes are padded to this
constexpr float kMasked = -1e30f;

struct Attention {
  const float* q;
  const int32_t *table, *low, *base, *bits, *tiles;
  float* out;
  int64_t heads, kv_heads, size, width, pages, page_size;
};

struct Softmax {
  float top = kMasked, total = 0;
};

// Folds `count` positions into one query row. Bit i of `seen` says whether it sees position i.
void attend(const float* q, const float* keys, const float* values, int padded, uint64_t seen, Softmax& row, float* acc) {
  const int count = 64 - __builtin_clzll(seen), vectors = ceil_div(count, kLanes);
  Vec scores[kBlock / kLanes], top = Vec{} + row.top;
  Bits visible[kBlock / kLanes];
  for (int v = 0; v < vectors; v++) {
    Vec dots[kLanes] = {};
    for (int d = 0; d < padded; d += kLanes) {
      const Vec part = load<Vec>(q + d);
      UNROLL for (int p = 0; p < kLanes; p++) dots[p] += part * load<Vec>(keys + d * kBlock + (v * kLanes + p) * kLanes);
    }
    visible[v] = lane_mask(seen >> v * kLanes);
    scores[v] = select(visible[v], sum_each(dots), Vec{} + kMasked);
    top = maximum(top, scores[v]);
  }
  const float new_top = largest(top), decay = exp_negative(Vec{} + (row.top - new_top))[0];
  float weights[kBlock];
  Vec total = {};
  for (int v = 0; v < vectors; v++) {
    const Vec weight = select(visible[v], exp_negative(scores[v] - new_top), Vec{});
    store(weights + v * kLanes, weight);
    total += weight;
  }
  row = {new_top, row.total * decay + sum(total)};
  for (int d = 0; d < padded; d += kChunk) {
    Vec sums[4];
    UNROLL for (int i = 0; i < 4; i++) sums[i] = load<Vec>(acc + d + i * kLanes) * decay;
    for (int p = 0; p < count; p++)
      UNROLL for (int i = 0; i < 4; i++) sums[i] += weights[p] * load<Vec>(values + p * padded + d + i * kLanes);
    UNROLL for (int i = 0; i < 4; i++) store(acc + d + i * kLanes, sums[i]);
  }
}

uint64_t bits_below(int64_t n) { return n <= 0 ? 0 : n >= 64 ? ~0ull : (1ull << n) - 1; }

uint64_t seen_in_block(const Attention& a, int64_t token, int64_t start, int64_t end) {
  const int64_t base = a.base[token] - start;
  const uint64_t ancestors = uint32_t(a.bits[2 * token]) | uint64_t(uint32_t(a.bits[2 * token + 1])) << 32;
  const uint64_t shifted = base >= 64 || base <= -64 ? 0 : base >= 0 ? ancestors << base : ancestors >> -base;
  return (bits_below(base) | shifted) & ~bits_below(a.low[token] - start) & bits_below(end - start);
}

template <class T>
void attend_tile(const Attention& a, const T* pool, int64_t tile, int64_t head) {
  const int32_t* fields = a.tiles + 4 * tile;
  const int64_t first = fields[1], count = fields[2], end = std::min<int64_t>(fields[3], a.width * a.page_size);
  const int64_t group = a.heads / a.kv_heads, rows = count * group, padded = ceil_div(a.size, kChunk) * kChunk;
  auto row_offset = [&](int64_t row) { return ((first + row / group) * a.heads + head * group + row % group) * a.size; };

  static thread_local std::vector<Vec> scratch;
  static thread_local std::vector<Softmax> softmax;
  scratch.assign(2 * (rows + kBlock) * padded / kLanes, Vec{});
  softmax.assign(rows, Softmax{});
  float *q = reinterpret_cast<float*>(scratch.data()), *acc = q + rows * padded;
  float *keys = acc + rows * padded, *values = keys + kBlock * padded;  // keys are [vector, position, lane]
  const float scale = 1 / __builtin_sqrtf(a.size);
  for (int64_t row = 0; row < rows; row++)
    for (int64_t d = 0, from = row_offset(row); d < a.size; d++) q[row * padded + d] = a.q[from + d] * scale;

  auto locate = [&](int64_t start, const T** entries) {
    int64_t index = start / a.page_size, offset = start % a.page_size;
    for (int p = 0; p < std::min<int64_t>(kBlock, end - start); p++) {
      const int64_t page = std::clamp<int64_t>(a.table[fields[0] * a.width + index], 0, a.pages - 1);
      entries[p] = pool + ((page * a.page_size + offset) * a.kv_heads + head) * 2 * a.size;
      if (++offset == a.page_size) index++, offset = 0;
    }
  };
  const int64_t low = std::max(0, *std::min_element(a.low + first, a.low + first + count));
  const T* entries[kBlock + kBlock];
  locate(low / kBlock * kBlock, entries + kBlock);
  for (int64_t start = low / kBlock * kBlock; start < end; start += kBlock) {
    std::copy_n(entries + kBlock, kBlock, entries);
    locate(start + kBlock, entries + kBlock);
    for (int p = 0; p < std::min<int64_t>(kBlock, end - start); p++) {
      if (start + p + 16 < end)  // slots lie too far apart for the hardware to prefetch
        for (int64_t i = 0; i < 2 * a.size; i += 64 / sizeof(T)) __builtin_prefetch(entries[p + 16] + i, 0, 2);
      for (int64_t d = 0; d < a.size; d += kLanes) {
        store(keys + d * kBlock + p * kLanes, widen_up_to(entries[p] + d, a.size - d));
        store(values + p * padded + d, widen_up_to(entries[p] + a.size + d, a.size - d));
      }
    }
    for (int64_t token = 0; token < count; token++)
      if (const uint64_t seen = seen_in_block(a, first + token, start, end))
        for (int64_t row = token * group; row < (token + 1) * group; row++)
          attend(q + row * padded, keys, values, padded, seen, softmax[row], acc + row * padded);
  }
  for (int64_t row = 0; row < rows; row++) {
    const float inverse = 1 / std::max(softmax[row].total, 1e-30f);
    for (int64_t d = 0, to = row_offset(row); d < a.size; d++) a.out[to + d] = acc[row * padded + d] * inverse;
  }
}

ffi::Error PagedAttention(Floats q, ffi::AnyBuffer kv, Ints table, Ints low, Ints base, Ints bits, Ints tiles,
                          ffi::Result<Floats> out, int32_t storage, int32_t page_size) {
  const Attention a{q.typed_data(), table.typed_data(), low.typed_data(), base.typed_data(), bits.typed_data(),
                    tiles.typed_data(), out->typed_data(), q.dimensions()[1], kv.dimensions()[1], q.dimensions()[2],
                    table.dimensions()[1], kv.dimensions()[0] / page_size, page_size};
  std::vector<int64_t> live;
  for (int64_t tile = 0; tile < tiles.dimensions()[0]; tile++) {
    const int32_t* t = a.tiles + 4 * tile;
    if (t[2] <= 0) continue;
    if (t[0] < 0 || t[0] >= table.dimensions()[0] || t[1] < 0 || int64_t(t[1]) + t[2] > q.dimensions()[0])
      return ffi::Error::InvalidArgument("attention: a tile lies outside the batch");
    live.push_back(tile);
  }
  std::fill_n(a.out, q.element_count(), 0.f);
  const int64_t count = live.size();
  with_storage(storage, kv, [&](auto* data) {
    pool().run(count * a.kv_heads, [&](int64_t task) { attend_tile(a, data, live[task % count], task / count); });
  });
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" void sdjax_start(int threads) { pool().start(threads); }

extern "C" void sdjax_transpose(const char* from, void* to, int64_t panels, int64_t units, int64_t unit_bytes) {
  if (unit_bytes == 2) transpose(from, static_cast<uint16_t*>(to), panels, units);
  else transpose(from, static_cast<uint32_t*>(to), panels, units);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_linear, Linear,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>()
                                  .Attr<int32_t>("storage"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_attention, PagedAttention,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                                  .Arg<Ints>().Arg<Ints>().Ret<Floats>().Attr<int32_t>("storage").Attr<int32_t>("page_size"));

#pragma GCC visibility pop
