// The CPU kernels for quantised weights. Only a model that needs them loads them.

#include "block_linear.h"

#pragma GCC visibility push(default)

// The threads are those of kernels.cc's library.
extern "C" void sdjax_share_pool(void* started) { shared_pool = static_cast<ThreadPool*>(started); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_block_linear, BlockLinear,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Bytes>().Arg<Ints>().Ret<Floats>()
                                  .Attr<Numbers>("format").Attr<bool>("exact"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_block_experts, BlockExperts,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Bytes>().Arg<Ints>().Ret<Floats>()
                                  .Attr<Numbers>("format").Attr<bool>("exact"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_block_rows, BlockRows,
                              ffi::Ffi::Bind().Arg<Bytes>().Arg<Ints>().Ret<Floats>().Attr<Numbers>("format"));

#pragma GCC visibility pop
