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

// Calls f with a typed pointer to the buffer. The codes are native.py's.
template <class F>
void with_storage(int32_t code, const ffi::AnyBuffer& buffer, F f) {
  const void* data = buffer.untyped_data();
  if (code == 0) f(static_cast<const float*>(data));
  if (code == 1) f(static_cast<const BFloat16*>(data));
  if (code == 2) f(static_cast<const Float16*>(data));
}

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace
