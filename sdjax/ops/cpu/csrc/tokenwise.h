// What a layer does to each token between its products: norms, gates, and the weights and sum of its experts.
//
// XLA chooses the order of a sum, and which products to fuse with it, from the batch's shape. These have one order.
#pragma once

#include "handlers.h"

namespace {

constexpr int64_t kValuesInATask = 8192;  // Fewer are not worth handing to another thread.

// Calls work(token) for each token, of which each has about `size` values.
template <class F>
void for_each_token(int64_t tokens, int64_t size, const F& work) {
  const int64_t span = ceil_div(kValuesInATask, std::max<int64_t>(size, 1));
  pool().run(ceil_div(tokens, span), [&](int64_t task) {
    for (int64_t token = task * span; token < std::min(tokens, (task + 1) * span); token++) work(token);
  });
}

// The weight may be null.
void rms_norm(const float* x, const float* weight, int64_t size, float eps, float* out) {
  const float scale = 1 / __builtin_sqrtf(dot(x, x, size) / size + eps);
  if (weight) map_vectors(size, out, [&](Vec value, Vec factor) { return value * scale * factor; }, x, weight);
  else map_vectors(size, out, [&](Vec value) { return value * scale; }, x);
}

// An empty weight stands for none.
ffi::Error Norm(Floats x, Floats weight, ffi::Result<Floats> normed, float eps) {
  const int64_t size = x.dimensions().back();
  const float* factors = weight.element_count() ? weight.typed_data() : nullptr;
  for_each_token(x.element_count() / size, size, [&](int64_t token) {
    rms_norm(x.typed_data() + token * size, factors, size, eps, normed->typed_data() + token * size);
  });
  return ffi::Error::Success();
}

ffi::Error AddAndNorm(Floats x, Floats update, Floats weight, ffi::Result<Floats> total, ffi::Result<Floats> normed, float eps) {
  const int64_t size = x.dimensions()[1];
  for_each_token(x.dimensions()[0], size, [&](int64_t token) {
    const int64_t first = token * size;
    float* own = total->typed_data() + first;
    map_vectors(size, own, [](Vec a, Vec b) { return a + b; }, x.typed_data() + first, update.typed_data() + first);
    rms_norm(own, weight.typed_data(), size, eps, normed->typed_data() + first);
  });
  return ffi::Error::Success();
}

inline Vec sigmoid(Vec x) {
  const Vec small = exp_negative(-maximum(x, -x));
  return select((Bits)(x < 0.f), small, Vec{} + 1.f) / (1.f + small);
}

// GELU in its tanh form is x times a sigmoid, as SiLU is.
inline Vec gelu(Vec x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }
inline Vec silu(Vec x) { return x * sigmoid(x); }

// Each row of the input has the gates, and then the values that they scale.
template <class F>
ffi::Error map_gates(const Floats& both, ffi::Result<Floats>& out, const F& gated) {
  const int64_t size = out->dimensions().back();
  for_each_token(out->element_count() / size, 2 * size, [&](int64_t token) {
    const float* gates = both.typed_data() + 2 * token * size;
    map_vectors(size, out->typed_data() + token * size, gated, gates, gates + size);
  });
  return ffi::Error::Success();
}

ffi::Error Gate(Floats both, ffi::Result<Floats> out, bool is_gelu) {
  return map_gates(both, out, [&](Vec gate, Vec up) { return (is_gelu ? gelu(gate) : silu(gate)) * up; });
}

ffi::Error ClampedSwiglu(Floats both, ffi::Result<Floats> out, float limit, float alpha) {
  return map_gates(both, out, [&](Vec gate, Vec up) {
    gate = at_most(gate, limit);
    up = within(up, limit);
    return gate * sigmoid(alpha * gate) * (up + 1.f);
  });
}

ffi::Error SoftmaxOfRows(Floats logits, ffi::Result<Floats> out) {
  const int64_t size = logits.dimensions()[1];
  for_each_token(logits.dimensions()[0], size, [&](int64_t token) {
    const float* row = logits.typed_data() + token * size;
    float* weights = out->typed_data() + token * size;
    const float top = *std::max_element(row, row + size);
    map_vectors(size, weights, [&](Vec logit) { return exp_negative(logit - top); }, row);
    const float total = std::accumulate(weights, weights + size, 0.f);
    map_vectors(size, weights, [&](Vec weight) { return weight / total; }, weights);
  });
  return ffi::Error::Success();
}

// Adds up `count` rows that lie `stride` apart, each times its weight.
void weighted_sum(const float* rows, const float* weights, int64_t count, int64_t stride, int64_t size, float* out) {
  std::fill_n(out, size, 0.f);
  for (int64_t i = 0; i < count; i++) {
    const float weight = weights[i];
    map_vectors(size, out, [&](Vec total, Vec value) { return total + value * weight; }, out, rows + i * stride);
  }
}

// From [tokens, count, size] and [tokens, count] to [tokens, size].
ffi::Error WeightedSum(Floats rows, Floats weights, ffi::Result<Floats> out) {
  const int64_t count = rows.dimensions()[1], size = rows.dimensions()[2];
  for_each_token(rows.dimensions()[0], count * size, [&](int64_t token) {
    weighted_sum(rows.typed_data() + token * count * size, weights.typed_data() + token * count, count, size, size,
                 out->typed_data() + token * size);
  });
  return ffi::Error::Success();
}

}  // namespace
