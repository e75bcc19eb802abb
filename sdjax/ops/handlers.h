// What the handlers of all the CPU kernels share.
#pragma once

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

// These are native.py's storage codes.
constexpr int32_t kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2, kInt8 = 3, kFloat8 = 4;

// Calls f with a typed pointer to a buffer of 16-bit or 32-bit floats.
template <class F>
void with_storage(int32_t code, const ffi::AnyBuffer& buffer, F f) {
  const void* data = buffer.untyped_data();
  if (code == kFloat32) f(static_cast<const float*>(data));
  if (code == kBFloat16) f(static_cast<const BFloat16*>(data));
  if (code == kFloat16) f(static_cast<const Float16*>(data));
}

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace
