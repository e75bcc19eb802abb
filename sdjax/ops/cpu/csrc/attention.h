// Paged attention.
//
// The arguments are layout.py's Layout. A task is one tile and one KV head: it widens a block of keys
// and values once, and updates the running softmax of every query row from it.
//
// A node's ancestors lie scattered among its tree's slots, yet it has to get the very bits that plain decoding would.
// So each sum runs through the cache in order, where a hidden slot adds zero, and it is only ever rescaled by a power of
// two, which rounds nothing. It then makes no difference where the blocks begin, unless a key outscores all before it
// by so much that their weights underflow, which takes a factor of 2^120.
#pragma once

#include "handlers.h"

namespace {

constexpr int kBlock = 64;
constexpr int kChunkVectors = 4, kChunk = kChunkVectors * kLanes;  // Head sizes are padded to a chunk.
constexpr int kRowsAtOnce = kLanes == 8 ? 2 : 4;         // Their sums fit the registers.
constexpr int kEntriesAhead = 16;                        // Slots lie too far apart for the hardware to prefetch.
constexpr float kMasked = -1e30f, kLog2OfE = 1.44269504f;

struct Attention {
  const float *q, *sinks;  // The latter has a score for each head, or is null.
  const int32_t *table, *low, *base, *bits, *tiles;
  const uint8_t* exponents;  // In float8, these give the scale of each key and each value.
  float* out;
  int64_t heads, kv_heads, size, width, pages, page_size;
};

// Scores are in units of log 2. The weights are divided by 2^top, where top is a whole number.
struct Softmax {
  float top = kMasked, total = 0;
};

inline Vec nearest_whole(Vec x) { return x + kRound - kRound; }

// Returns 2^n for a whole n <= 0.
inline Vec whole_power(Vec n) { return select((Bits)(n < -120.f), Vec{}, (Vec)(((Bits)(n + kRound) + 127) << 23)); }

// Returns 2^(score - top). Its mantissa does not depend on top.
inline Vec weight_of(Vec score, float top) {
  const Vec whole = nearest_whole(score);
  return exp_near_zero(within(score - whole, 1) * (1 / kLog2OfE)) * whole_power(whole - top);
}

// A block of the cache, and the query rows that it is folded into. A head has `size` floats in each array.
struct Block {
  const float *keys, *values;  // These are [size, positions] and [positions, size].
  const float* q;
  float* sums;
  Softmax* softmax;
  const uint64_t* seen;  // Bit i of a row's word says whether it sees position i.
  int64_t size;
};

template <int Rows>
void score(const Block& b, int64_t first, int count, float (&scores)[Rows][kBlock]) {
  for (int p = 0; p < count; p += kChunk) {
    Vec dots[Rows][kChunkVectors] = {};
    for (int64_t d = 0; d < b.size; d++)
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < kChunkVectors; v++)
          dots[r][v] += b.q[(first + r) * b.size + d] * load<Vec>(b.keys + d * kBlock + p + v * kLanes);
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < kChunkVectors; v++)
        store(scores[r] + p + v * kLanes, select(lane_mask(b.seen[first + r] >> (p + v * kLanes)), dots[r][v], Vec{} + kMasked));
  }
}

// Turns a row's scores into weights, and returns the factor for its earlier sums.
inline float weigh(float* scores, int count, uint64_t seen, Softmax& row) {
  Vec best = Vec{} + kMasked;
  for (int p = 0; p < count; p += kLanes) best = maximum(best, load<Vec>(scores + p));
  const float top = maximum(Vec{} + row.top, nearest_whole(Vec{} + largest(best)))[0];
  for (int p = 0; p < count; p += kLanes) store(scores + p, select(lane_mask(seen >> p), weight_of(load<Vec>(scores + p), top), Vec{}));
  const float fall = row.top - top;
  row.top = top;
  return whole_power(Vec{} + fall)[0];
}

// Folds the block into `rows` query rows, from `first` on.
template <int Rows = kRowsAtOnce>
void attend(const Block& b, int64_t first, int64_t rows) {
  if constexpr (Rows > 1)
    if (rows < Rows) return attend<Rows - 1>(b, first, rows);
  uint64_t seen = 0;
  for (int r = 0; r < Rows; r++) seen |= b.seen[first + r];
  if (!seen) return;
  const int count = 64 - __builtin_clzll(seen);

  alignas(64) float weights[Rows][kBlock], decay[Rows], earlier[Rows];
  score(b, first, count, weights);
  for (int r = 0; r < Rows; r++) {
    decay[r] = weigh(weights[r], count, b.seen[first + r], b.softmax[first + r]);
    earlier[r] = b.softmax[first + r].total * decay[r];
  }
  for (int64_t d = 0; d < b.size; d += kChunk) {
    float* out = b.sums + first * b.size + d;
    Vec sums[Rows][kChunkVectors], totals[Rows];
    UNROLL for (int r = 0; r < Rows; r++) {
      totals[r] = Vec{} + earlier[r];
      UNROLL for (int v = 0; v < kChunkVectors; v++) sums[r][v] = load<Vec>(out + r * b.size + v * kLanes) * decay[r];
    }
    for (int p = 0; p < count; p++)
      UNROLL for (int r = 0; r < Rows; r++) {
        totals[r] += weights[r][p];
        UNROLL for (int v = 0; v < kChunkVectors; v++) sums[r][v] += weights[r][p] * load<Vec>(b.values + p * b.size + d + v * kLanes);
      }
    UNROLL for (int r = 0; r < Rows; r++) {
      b.softmax[first + r].total = totals[r][0];
      UNROLL for (int v = 0; v < kChunkVectors; v++) store(out + r * b.size + v * kLanes, sums[r][v]);
    }
  }
}

uint64_t bits_below(int64_t n) { return n <= 0 ? 0 : n >= 64 ? ~0ull : (1ull << n) - 1; }

// Returns which of the 64 cache indices from `start` on a token sees: those below its base, and its ancestors.
uint64_t seen_by(const Attention& a, int64_t token, int64_t start, int64_t end) {
  const uint64_t ancestors = uint32_t(a.bits[2 * token]) | uint64_t(uint32_t(a.bits[2 * token + 1])) << 32;
  const int64_t base = a.base[token] - start;
  const uint64_t in_block = std::abs(base) >= 64 ? 0 : base >= 0 ? ancestors << base : ancestors >> -base;
  return (bits_below(base) | in_block) & bits_below(end - start) & ~bits_below(a.low[token] - start);
}

// Reads one head of one request's cache, a block at a time.
template <class T>
class CacheReader {
 public:
  CacheReader(const Attention& a, const T* pool, int64_t request, int64_t head, int64_t start, int64_t end)
      : a_(a), pool_(pool), table_(a.table + request * a.width), head_(head), start_(start - kBlock), end_(end), fetched_(start) {
    locate(start);
  }

  // Widens the next block, in the layout of a `Block` whose heads have `padded` floats.
  void widen_next(int64_t padded, float* keys, float* values) {
    start_ += kBlock;
    std::copy_n(entries_ + kBlock, kBlock, entries_);
    locate(start_ + kBlock);
    const int64_t size = a_.size, count = std::min<int64_t>(kBlock, end_ - start_);
    for (int64_t first = 0; first < count; first += kLanes) {
      for (int64_t p = first; p < first + kLanes; p++) {
        fetch_until(start_ + p + kEntriesAhead);
        for (int64_t d = 0; d < size; d += kLanes) store(values + p * padded + d, widen_part(entries_[p] + size, d));
      }
      for (int64_t d = 0; d < size; d += kLanes) {
        Vec square[kLanes];
        UNROLL for (int p = 0; p < kLanes; p++) square[p] = widen_part(entries_[first + p], d);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; i++) store(keys + (d + i) * kBlock + first, square[i]);
      }
    }
  }

  // Fetches some more of the block after this one.
  void fetch(int64_t entries) { fetch_until(std::min(fetched_ + entries, start_ + 2 * kBlock)); }

 private:
  // Finds the entries of the block from `start` on. The last entry stands in for those past the end.
  void locate(int64_t start) {
    int64_t column = start / a_.page_size, offset = start % a_.page_size;
    for (int p = 0; p < kBlock && start < end_; p++) {
      const int64_t page = std::clamp<int64_t>(table_[column], 0, a_.pages - 1);
      entries_[kBlock + p] = pool_ + ((page * a_.page_size + offset) * a_.kv_heads + head_) * 2 * a_.size;
      if (start + p + 1 < end_) offset++;
      if (offset == a_.page_size) {
        column++;
        offset = 0;
      }
    }
  }

  ALWAYS_INLINE void fetch_until(int64_t index) {
    for (; fetched_ < std::min(index, end_); fetched_++)
      for (int64_t i = 0; i < 2 * a_.size; i += 64 / sizeof(T)) __builtin_prefetch(entries_[fetched_ - start_] + i, 0, 2);
  }

  // Returns a vector of a key or a value, from its dimension d on.
  ALWAYS_INLINE Vec widen_part(const T* head, int64_t d) const {
    const Vec part = widen_up_to(head + d, a_.size - d);
    if constexpr (std::is_same_v<T, Float8>) return part * power_of_two(a_.exponents[(head - pool_) / a_.size]);
    return part;
  }

  const Attention& a_;
  const T *pool_, *entries_[2 * kBlock] = {};  // These are of this block and the next.
  const int32_t* table_;
  int64_t head_, start_, end_, fetched_;
};

template <class T>
void attend_tile(const Attention& a, const T* pool, int64_t tile, int64_t head) {
  const int32_t* fields = a.tiles + 4 * tile;
  const int64_t first = fields[1], count = fields[2], end = std::min<int64_t>(fields[3], a.width * a.page_size);
  const int64_t group = a.heads / a.kv_heads, rows = count * group, padded = ceil_div(a.size, kChunk) * kChunk;
  auto row_offset = [&](int64_t row) { return ((first + row / group) * a.heads + head * group + row % group) * a.size; };

  static thread_local std::vector<Vec> scratch;
  static thread_local std::vector<Softmax> softmax;
  static thread_local std::vector<uint64_t> seen;
  scratch.assign(2 * (rows + kBlock) * padded / kLanes, Vec{});
  softmax.assign(rows, Softmax{});
  seen.resize(rows);
  float *q = reinterpret_cast<float*>(scratch.data()), *sums = q + rows * padded;
  float *keys = sums + rows * padded, *values = keys + kBlock * padded;
  const Block block{keys, values, q, sums, softmax.data(), seen.data(), padded};

  const float scale = kLog2OfE / __builtin_sqrtf(a.size);
  for (int64_t row = 0; row < rows; row++) {
    map_vectors(a.size, q + row * padded, [&](Vec x) { return x * scale; }, a.q + row_offset(row));
    if (!a.sinks) continue;
    // A sink is a first key, whose value is zero.
    float score[kLanes] = {std::max(a.sinks[head * group + row % group] * kLog2OfE, kMasked)};
    std::fill_n(score + 1, kLanes - 1, kMasked);
    weigh(score, 1, 1, softmax[row]);
    softmax[row].total = score[0];
  }

  const int64_t low = std::max(0, *std::min_element(a.low + first, a.low + first + count));
  CacheReader<T> reader(a, pool, fields[0], head, low, end);
  for (int64_t start = low; start < end; start += kBlock) {
    reader.widen_next(padded, keys, values);
    for (int64_t token = 0; token < count; token++) std::fill_n(&seen[token * group], group, seen_by(a, first + token, start, end));
    for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
      reader.fetch(4 * std::min<int64_t>(rows - row, kRowsAtOnce));
      attend(block, row, rows - row);
    }
  }
  for (int64_t row = 0; row < rows; row++) {
    const float inverse = 1 / std::max(softmax[row].total, 1e-30f);
    map_vectors(a.size, a.out + row_offset(row), [&](Vec sum) { return sum * inverse; }, sums + row * padded);
  }
}

// Empty sinks stand for none. The last arguments are the pool's data and, in float8, its exponents.
ffi::Error PagedAttention(Floats q, Floats sinks, Ints table, Ints low, Ints base, Ints bits, Ints tiles,
                          ffi::RemainingArgs arrays, ffi::Result<Floats> out, int32_t storage, int32_t page_size) {
  const bool has_sinks = sinks.element_count();
  if (has_sinks && int64_t(sinks.element_count()) != q.dimensions()[1])
    return ffi::Error::InvalidArgument("attention: each head needs one sink");
  if (arrays.size() != 1u + (storage == kFloat8)) return ffi::Error::InvalidArgument("attention: only float8 has exponents");
  const ffi::AnyBuffer kv = arrays.get<ffi::AnyBuffer>(0).value();
  const uint8_t* exponents = storage == kFloat8 ? arrays.get<Bytes>(1).value().typed_data() : nullptr;
  const Attention a{q.typed_data(), has_sinks ? sinks.typed_data() : nullptr,
                    table.typed_data(), low.typed_data(), base.typed_data(), bits.typed_data(),
                    tiles.typed_data(), exponents, out->typed_data(), q.dimensions()[1], kv.dimensions()[1],
                    q.dimensions()[2], table.dimensions()[1], kv.dimensions()[0] / page_size, page_size};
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
  with_cache_storage(storage, kv, [&](auto* data) {
    pool().run(count * a.kv_heads, [&](int64_t task) { attend_tile(a, data, live[task % count], task / count); });
  });
  return ffi::Error::Success();
}

}  // namespace
