// Paged attention.
//
// The arguments are attention.py's Layout. A task is one tile and one KV head: it widens a block of keys
// and values once, and updates the running softmax of every query row from it.
#pragma once

#include "handlers.h"

namespace {

constexpr int kBlock = 64;
constexpr int kChunk = 4 * kLanes;  // head sizes are padded to this
constexpr float kMasked = -1e30f;

struct Attention {
  const float *q, *sinks;  // The latter has a score for each head, or is null.
  const int32_t *table, *low, *base, *bits, *tiles;
  const uint8_t* exponents;  // In float8, these give the scale of each key and each value.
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

// What a token sees, by position. A node's ancestors lie scattered among its tree's slots, but they are summed at the
// positions that they will have once they are accepted. So a node gets the very bits that plain decoding would.
struct View {
  int64_t low, base;
  uint64_t ancestors;

  View(const Attention& a, int64_t token, int64_t end) : low(a.low[token]), base(std::min<int64_t>(a.base[token], end)) {
    const uint64_t bits = uint32_t(a.bits[2 * token]) | uint64_t(uint32_t(a.bits[2 * token + 1])) << 32;
    ancestors = bits & bits_below(end - base) & ~bits_below(low - base);
    low = std::min(low, base);
  }

  int64_t end() const { return base + __builtin_popcountll(ancestors); }
  uint64_t seen_in_block(int64_t start) const { return bits_below(end() - start) & ~bits_below(low - start); }

  // Calls f(position, cache index) for each ancestor.
  template <class F>
  void for_each_ancestor(const F& f) const {
    int64_t position = base;
    for (uint64_t left = ancestors; left; left &= left - 1) f(position++, base + __builtin_ctzll(left));
  }
};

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
  if (a.sinks)  // A sink is a first key, whose value is zero.
    for (int64_t row = 0; row < rows; row++) softmax[row] = {a.sinks[head * group + row % group], 1};
  float *q = reinterpret_cast<float*>(scratch.data()), *acc = q + rows * padded;
  float *keys = acc + rows * padded, *values = keys + kBlock * padded;  // keys are [vector, position, lane]
  const float scale = 1 / __builtin_sqrtf(a.size);
  for (int64_t row = 0; row < rows; row++)
    for (int64_t d = 0, from = row_offset(row); d < a.size; d++) q[row * padded + d] = a.q[from + d] * scale;

  auto entry_at = [&](int64_t column, int64_t offset) {
    const int64_t page = std::clamp<int64_t>(a.table[fields[0] * a.width + column], 0, a.pages - 1);
    return pool + ((page * a.page_size + offset) * a.kv_heads + head) * 2 * a.size;
  };
  auto locate = [&](int64_t start, const T** entries) {
    int64_t column = start / a.page_size, offset = start % a.page_size;
    for (int p = 0; p < std::min<int64_t>(kBlock, end - start); p++) {
      entries[p] = entry_at(column, offset);
      if (++offset == a.page_size) column++, offset = 0;
    }
  };
  auto widen_entry = [&](int64_t p, const T* entry) {
    float key_scale = 1, value_scale = 1;
    if constexpr (std::is_same_v<T, Float8>) {
      const uint8_t* exponents = a.exponents + (entry - pool) / a.size;
      key_scale = power_of_two(exponents[0]);
      value_scale = power_of_two(exponents[1]);
    }
    for (int64_t d = 0; d < a.size; d += kLanes) {
      store(keys + d * kBlock + p * kLanes, widen_up_to(entry + d, a.size - d) * key_scale);
      store(values + p * padded + d, widen_up_to(entry + a.size + d, a.size - d) * value_scale);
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
      widen_entry(p, entries[p]);
    }
    for (int64_t token = 0; token < count; token++) {
      const View view(a, first + token, end);
      const uint64_t seen = view.seen_in_block(start);
      if (!seen) continue;
      uint64_t moved = 0;
      view.for_each_ancestor([&](int64_t position, int64_t index) {
        if (position == index || position < start || position >= start + kBlock) return;
        widen_entry(position - start, entry_at(index / a.page_size, index % a.page_size));
        moved |= 1ull << (position - start);
      });
      for (int64_t row = token * group; row < (token + 1) * group; row++)
        attend(q + row * padded, keys, values, padded, seen, softmax[row], acc + row * padded);
      for (; moved; moved &= moved - 1) widen_entry(__builtin_ctzll(moved), entries[__builtin_ctzll(moved)]);
    }
  }
  for (int64_t row = 0; row < rows; row++) {
    const float inverse = 1 / std::max(softmax[row].total, 1e-30f);
    for (int64_t d = 0, to = row_offset(row); d < a.size; d++) a.out[to + d] = acc[row * padded + d] * inverse;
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
