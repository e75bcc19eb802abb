// Finishes heads.py's Heads: adds the biases, norms and turns each head, and stores the keys and values.
#pragma once

#include "tokenwise.h"

namespace {

// A float type that is narrower than float32.
struct Narrow {
  int bits, mantissa, bias;
  float largest;
};

constexpr Narrow kAsBFloat16{16, 7, 127, 0x1.FEp127f}, kAsFloat16{16, 10, 15, 65504.f}, kAsFloat8{8, 3, 7, 448.f};

// Returns the bits of the nearest value, or of the even one at a tie. What overflows or is NaN gets a NaN's bits.
inline Bits rounded_to(const Narrow& type, Vec x) {
  const int dropped = 23 - type.mantissa;
  const uint32_t nan = (1u << (type.bits - 1)) - 1, rebias = uint32_t(127 - type.bias) << 23;
  const Bits size = (Bits)x & 0x7FFFFFFF;
  const Bits normal = (size - rebias + (1u << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  // Adding a number whose last place is worth the least subnormal leaves the rounded value in the low bits.
  const Bits large = Bits{} + (rebias + (uint32_t(dropped + 1) << 23));
  const Bits subnormal = (Bits)((Vec)size + (Vec)large) - large;
  const Bits finite = (Bits)select((Bits)(size < rebias + (1u << 23)), (Vec)subnormal, (Vec)normal);
  const uint32_t most = (load<uint32_t>(&type.largest) - rebias) >> dropped;
  return (Bits)select((Bits)(finite > most), (Vec)(Bits{} + nan), (Vec)finite) | (Bits)x >> 31 << (type.bits - 1);
}

inline void store_as(float* to, Vec x, int64_t count) { store_up_to(to, x, count); }

inline void store_as(BFloat16* to, Vec x, int64_t count) {
  store_up_to(to, __builtin_convertvector(rounded_to(kAsBFloat16, x), Halves), count);
}

inline void store_as(Float16* to, Vec x, int64_t count) {
  store_up_to(to, __builtin_convertvector(rounded_to(kAsFloat16, x), Halves), count);
}

inline void store_as(Float8* to, Vec x, int64_t count) {
  store_up_to(to, __builtin_convertvector(rounded_to(kAsFloat8, x), LaneBytes), count);
}

// Scales a head so that its largest number is 128 or more, and less than 256. Returns the scale's exponent.
inline uint8_t scale_for_float8(float* head, int64_t size) {
  uint32_t largest = 0;
  for (int64_t d = 0; d < size; d++) largest = std::max(largest, load<uint32_t>(head + d) >> 23 & 0xFF);
  const uint8_t exponent = std::clamp<uint32_t>(largest, 8, 254) - 7;
  const float inverse = power_of_two(254 - exponent);
  map_vectors(size, head, [&](Vec x) { return x * inverse; }, head);
  return exponent;
}

// A weight of 0 does not hide a value that is not finite, but the mask hides any key: so the fault goes there.
// It overwrites the key and the value. Only float8 has exponents.
template <class T>
void store_entry(float* key, float* value, int64_t size, T* entry, uint8_t* exponents) {
  constexpr bool is_scaled = std::is_same_v<T, Float8>;
  const float largest = is_scaled ? 0x1.Ep127f : std::is_same_v<T, Float16> ? kAsFloat16.largest : kAsBFloat16.largest;
  for (int64_t d = 0; d < size; d += kLanes) {
    const Vec values = widen_up_to(value + d, size - d);
    const Bits is_finite = (Bits)(maximum(values, -values) <= largest);
    store_as(key + d, select(is_finite, widen_up_to(key + d, size - d), Vec{} + __builtin_nanf("")), size - d);
    store_as(value + d, select(is_finite, values, Vec{}), size - d);
  }
  if constexpr (is_scaled) {
    exponents[0] = scale_for_float8(key, size);
    exponents[1] = scale_for_float8(value, size);
  }
  for (int64_t d = 0; d < size; d += kLanes) {
    store_as(entry + d, widen_up_to(key + d, size - d), size - d);
    store_as(entry + size + d, widen_up_to(value + d, size - d), size - d);
  }
}

// Dimension i turns with i + half.
void rotate(const float* x, const float* cos, const float* sin, int64_t half, float* out) {
  map_vectors(half, out, [](Vec a, Vec b, Vec c, Vec s) { return a * c - b * s; }, x, x + half, cos, sin);
  map_vectors(half, out + half, [](Vec a, Vec b, Vec c, Vec s) { return b * c + a * s; }, x, x + half, cos, sin);
}

// A row of `parts` has the queries, the keys and the values. The biases and the norms may be empty.
// The pool is its data and, in float8, its exponents. The new one is the old one's memory.
// If it has no heads, the rows have only queries.
ffi::Error RotateAndWrite(Floats parts, Floats biases, Floats norms, Floats angles, Ints slots, ffi::RemainingArgs,
                          ffi::Result<Floats> q, ffi::RemainingRets arrays, int32_t storage, float eps,
                          float query_scale, bool value_norm) {
  if (arrays.size() != 1u + (storage == kFloat8)) return ffi::Error::InvalidArgument("rotary: only float8 has exponents");
  ffi::Result<ffi::AnyBuffer> kv = arrays.get<ffi::AnyBuffer>(0).value();
  uint8_t* exponents = storage == kFloat8 ? arrays.get<Bytes>(1).value()->typed_data() : nullptr;
  const int64_t tokens = q->dimensions()[0], heads = q->dimensions()[1], size = q->dimensions()[2], half = size / 2;
  const int64_t kv_heads = kv->dimensions()[1], width = parts.dimensions()[1];
  if (width != (heads + 2 * kv_heads) * size || int64_t(angles.element_count()) != tokens * size)
    return ffi::Error::InvalidArgument("rotary: the heads do not fit the pool or the angles");

  auto finish = [&](auto* entries, int64_t token) {
    static thread_local std::vector<float> scratch;
    scratch.resize(width + size);
    float *row = scratch.data(), *key = row + width;
    std::copy_n(parts.typed_data() + token * width, width, row);
    if (biases.element_count()) map_vectors(width, row, [](Vec a, Vec b) { return a + b; }, row, biases.typed_data());
    for (int64_t head = 0; head < heads + kv_heads && norms.element_count(); head++)
      rms_norm(row + head * size, norms.typed_data() + (head < heads ? 0 : size), size, eps, row + head * size);

    const float *cos = angles.typed_data() + token * half, *sin = cos + tokens * half;
    float* queries = q->typed_data() + token * heads * size;
    for (int64_t head = 0; head < heads; head++) rotate(row + head * size, cos, sin, half, queries + head * size);
    if (query_scale != 1) map_vectors(heads * size, queries, [&](Vec x) { return x * query_scale; }, queries);

    const int64_t slot = slots.typed_data()[token];
    if (slot < 0 || slot >= kv->dimensions()[0]) return;
    for (int64_t head = 0; head < kv_heads; head++) {
      float* value = row + (heads + kv_heads + head) * size;
      if (value_norm) rms_norm(value, nullptr, size, eps, value);
      rotate(row + (heads + head) * size, cos, sin, half, key);
      const int64_t place = (slot * kv_heads + head) * 2;
      store_entry(key, value, size, entries + place * size, exponents ? exponents + place : nullptr);
    }
  };
  with_cache_storage(storage, *kv, [&](auto* entries) {
    for_each_token(tokens, width, [&](int64_t token) { finish(entries, token); });
  });
  return ffi::Error::Success();
}

}  // namespace
