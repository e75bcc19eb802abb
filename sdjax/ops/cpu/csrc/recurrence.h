// The gated delta rule. recurrence.py has its maths, and says what a span is.
//
// A task is one span and one value head. A state's columns are independent, so it takes a few vectors of them at a time.
#pragma once

#include <cmath>

#include "handlers.h"

namespace {

constexpr int kMostNodes = 64;

struct Delta {
  const float *q, *k, *v, *g, *beta;
  int64_t key_heads, heads, key_size, value_size;

  int64_t key_at(int64_t token, int64_t head) const { return (token * key_heads + head / (heads / key_heads)) * key_size; }
  int64_t value_at(int64_t token, int64_t head) const { return (token * heads + head) * value_size; }
};

struct Span {
  int32_t row, first, count, is_new;
};

// Calls f(V{}, count, column) for runs of `count` values of type V, which cover the columns between them.
template <class F>
void for_columns(int64_t size, F f) {
  int64_t column = 0;
  for (; column + 4 * kLanes <= size; column += 4 * kLanes) f(Vec{}, std::integral_constant<int, 4>{}, column);
  for (; column < size; column++) f(0.f, std::integral_constant<int, 1>{}, column);
}

// Sets by_k to S'k and by_q to S'q, for some columns of S.
template <class V, int Count>
inline void read_state(const Delta& d, const float* state, const float* k, const float* q, V* by_k, V* by_q) {
  UNROLL for (int c = 0; c < Count; c++) by_k[c] = by_q[c] = V{};
  for (int64_t i = 0; i < d.key_size; i++)
    UNROLL for (int c = 0; c < Count; c++) {
      const V entry = load<V>(state + i * d.value_size + c * (sizeof(V) / 4));
      by_k[c] += entry * k[i];
      by_q[c] += entry * q[i];
    }
}

void advance_head(const Delta& d, const Span& span, int64_t head, float* state, float* out) {
  if (span.is_new) std::fill_n(state, d.key_size * d.value_size, 0.f);
  for (int64_t token = span.first; token < span.first + span.count; token++) {
    const float *q = d.q + d.key_at(token, head), *k = d.k + d.key_at(token, head);
    const float decay = std::exp(d.g[token * d.heads + head]), beta = d.beta[token * d.heads + head];
    const float overlap = dot(q, k, d.key_size);
    for_columns(d.value_size, [&](auto zero, auto count, int64_t column) {
      using V = decltype(zero);
      constexpr int kCount = decltype(count)::value, kWidth = sizeof(V) / 4;
      const int64_t at = d.value_at(token, head) + column;
      V by_k[kCount], by_q[kCount], u[kCount];
      read_state<V, kCount>(d, state + column, k, q, by_k, by_q);
      UNROLL for (int c = 0; c < kCount; c++) {
        u[c] = (load<V>(d.v + at + c * kWidth) - by_k[c] * decay) * beta;
        const V result = by_q[c] * decay + u[c] * overlap;
        std::memcpy(out + at + c * kWidth, &result, sizeof(V));
      }
      for (int64_t i = 0; i < d.key_size; i++)
        UNROLL for (int c = 0; c < kCount; c++) {
          float* entry = state + i * d.value_size + column + c * kWidth;
          const V updated = load<V>(entry) * decay + u[c] * k[i];
          std::memcpy(entry, &updated, sizeof(V));
        }
    });
  }
}

void score_head(const Delta& d, const Span& span, int64_t head, const int32_t* bits, const float* state, float* out) {
  static thread_local std::vector<float> us;
  us.resize(kMostNodes * d.value_size);
  float totals[kMostNodes];
  for (int node = 0; node < span.count; node++) {
    const int64_t token = span.first + node;
    const float *q = d.q + d.key_at(token, head), *k = d.k + d.key_at(token, head);
    const uint64_t path = uint32_t(bits[2 * token]) | uint64_t(uint32_t(bits[2 * token + 1])) << 32;
    int ancestors[kMostNodes], depth = 0;
    for (int other = 0; other < node; other++)
      if (path >> other & 1) ancestors[depth++] = other;
    totals[node] = d.g[token * d.heads + head] + (depth ? totals[ancestors[depth - 1]] : 0.f);
    float with_k[kMostNodes], with_q[kMostNodes];
    for (int a = 0; a < depth; a++) {
      const float* other = d.k + d.key_at(span.first + ancestors[a], head);
      const float decay = std::exp(totals[node] - totals[ancestors[a]]);
      with_k[a] = decay * dot(k, other, d.key_size);
      with_q[a] = decay * dot(q, other, d.key_size);
    }
    const float from_root = std::exp(totals[node]), beta = d.beta[token * d.heads + head], overlap = dot(q, k, d.key_size);
    for_columns(d.value_size, [&](auto zero, auto count, int64_t column) {
      using V = decltype(zero);
      constexpr int kCount = decltype(count)::value, kWidth = sizeof(V) / 4;
      V by_k[kCount], by_q[kCount];
      read_state<V, kCount>(d, state + column, k, q, by_k, by_q);
      UNROLL for (int c = 0; c < kCount; c++) {
        const int64_t own = column + c * kWidth, at = d.value_at(token, head) + own;
        V predicted = by_k[c] * from_root, result = by_q[c] * from_root;
        for (int a = 0; a < depth; a++) {
          const V u = load<V>(us.data() + ancestors[a] * d.value_size + own);
          predicted += u * with_k[a];
          result += u * with_q[a];
        }
        const V u = (load<V>(d.v + at) - predicted) * beta;
        result += u * overlap;
        std::memcpy(us.data() + node * d.value_size + own, &u, sizeof(V));
        std::memcpy(out + at, &result, sizeof(V));
      }
    });
  }
}

// Calls f(inputs, span, head, the offset of that head's state) for each head of each span that is not empty.
template <class F>
ffi::Error for_heads(Floats states, Floats q, Floats k, Floats v, Floats g, Floats beta, Ints spans, int64_t longest, F f) {
  const Delta d{q.typed_data(), k.typed_data(), v.typed_data(), g.typed_data(), beta.typed_data(),
                k.dimensions()[1], v.dimensions()[1], k.dimensions()[2], v.dimensions()[2]};
  std::vector<Span> live;
  for (int64_t index = 0; index < spans.dimensions()[0]; index++) {
    const Span span = load<Span>(spans.typed_data() + 4 * index);
    if (span.count <= 0) continue;
    const bool has_inputs = span.first >= 0 && span.count <= longest && int64_t(span.first) + span.count <= v.dimensions()[0];
    if (!has_inputs || span.row < 0 || span.row >= states.dimensions()[0])
      return ffi::Error::InvalidArgument("recurrence: a span lies outside the batch");
    live.push_back(span);
  }
  pool().run(live.size() * d.heads, [&](int64_t task) {
    const Span& span = live[task % live.size()];
    const int64_t head = task / live.size();
    f(d, span, head, (span.row * d.heads + head) * d.key_size * d.value_size);
  });
  return ffi::Error::Success();
}

// `updated` is the same memory as `states`.
ffi::Error Advance(Floats states, Floats q, Floats k, Floats v, Floats g, Floats beta, Ints spans, ffi::Result<Floats> out,
                   ffi::Result<Floats> updated) {
  std::fill_n(out->typed_data(), out->element_count(), 0.f);
  return for_heads(states, q, k, v, g, beta, spans, v.dimensions()[0], [&](auto& d, auto& span, int64_t head, int64_t at) {
    advance_head(d, span, head, updated->typed_data() + at, out->typed_data());
  });
}

ffi::Error ScoreNodes(Floats states, Floats q, Floats k, Floats v, Floats g, Floats beta, Ints spans, Ints bits,
                      ffi::Result<Floats> out) {
  return for_heads(states, q, k, v, g, beta, spans, kMostNodes, [&](auto& d, auto& span, int64_t head, int64_t at) {
    score_head(d, span, head, bits.typed_data(), states.typed_data() + at, out->typed_data());
  });
}

}  // namespace
