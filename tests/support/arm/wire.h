// One call of a kernel as bytes in a pipe. `relay.cc` sends it, and `runner.cc` makes it under the emulator.
//
// A call is a symbol, the arguments, the results as they stand, and the attributes. The reply is an error's text, which
// is empty on success, and then the bytes of each result.
#pragma once

#include <cstdio>
#include <string>

#include "xla/ffi/api/ffi.h"

struct Wire {
  FILE *in, *out;

  void put_bytes(const void* data, size_t size) { fwrite(data, 1, size, out); }
  void put(int64_t number) { put_bytes(&number, sizeof number); }

  void put_text(const void* data, size_t size) {
    put(size);
    put_bytes(data, size);
  }

  void get_bytes(void* data, size_t size) {
    if (fread(data, 1, size, in) != size) throw std::runtime_error("the other process has ended");
  }

  int64_t get() {
    int64_t number;
    get_bytes(&number, sizeof number);
    return number;
  }

  std::string get_text() {
    std::string text(get(), 0);
    get_bytes(text.data(), text.size());
    return text;
  }
};

inline size_t width_of(XLA_FFI_DataType type) { return xla::ffi::ByteWidth(xla::ffi::DataType(type)); }

inline size_t bytes_of(const XLA_FFI_Buffer& buffer) {
  size_t bytes = width_of(buffer.dtype);
  for (int64_t axis = 0; axis < buffer.rank; axis++) bytes *= buffer.dims[axis];
  return bytes;
}
