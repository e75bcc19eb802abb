// An array of zeros that takes memory only as it is written.
#pragma once

#include "handlers.h"

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace {

ffi::Error Zeros(ffi::Result<ffi::AnyBuffer> out) {
  char* data = static_cast<char*>(out->untyped_data());
  size_t size = out->size_bytes();
#if defined(__linux__)
  // Linux gives a private page that has been dropped back as zeros. The partial pages at both ends are written.
  const size_t page = sysconf(_SC_PAGESIZE), head = -reinterpret_cast<uintptr_t>(data) % page;
  const size_t whole = size > head ? (size - head) / page * page : 0;
  if (whole && madvise(data + head, whole, MADV_DONTNEED) == 0) {
    std::memset(data + head + whole, 0, size - head - whole);
    size = head;
  }
#endif
  std::fill_n(data, size, 0);
  return ffi::Error::Success();
}

}  // namespace
