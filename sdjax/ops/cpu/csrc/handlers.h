// What the handlers of all the CPU kernels share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "simd.h"
#include "thread_pool.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Bytes = ffi::Buffer<ffi::U8>;

// These are native.py's storage codes.
constexpr int32_t kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2, kInt8 = 3, kFloat8 = 4, kExponent = 5;

// Calls f with a typed pointer to a buffer of 16-bit or 32-bit floats.
template <class F>
void with_storage(int32_t code, const ffi::AnyBuffer& buffer, F f) {
  void* data = buffer.untyped_data();
  if (code == kFloat32) f(static_cast<float*>(data));
  if (code == kBFloat16) f(static_cast<BFloat16*>(data));
  if (code == kFloat16) f(static_cast<Float16*>(data));
}

// A KV pool may also hold float8.
template <class F>
void with_cache_storage(int32_t code, const ffi::AnyBuffer& buffer, F f) {
  if (code == kFloat8) f(static_cast<Float8*>(buffer.untyped_data()));
  else with_storage(code, buffer, f);
}

// It takes a float32's bits of the exponent.
inline float power_of_two(uint32_t exponent) {
  const uint32_t bits = exponent << 23;
  return load<float>(&bits);
}

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace
