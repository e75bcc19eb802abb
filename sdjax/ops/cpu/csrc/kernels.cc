// The CPU kernels: each operation has a header, and is exported here as an XLA FFI handler.
//
// Written on the compiler's vector extensions and built once per instruction set (CMakeLists.txt).
// A row's result never depends on the other rows or on the thread count: each sum is taken in one fixed order.

#include "attention.h"
#include "cut_off.h"
#include "experts.h"
#include "linear.h"
#include "low_rank.h"
#include "matches.h"
#include "paths.h"
#include "recurrence.h"
#include "rotary.h"
#include "scores.h"
#include "tokenwise.h"
#include "zeros.h"

#pragma GCC visibility push(default)

extern "C" void* sdjax_start(int threads) {
  if (!shared_pool) shared_pool = new ThreadPool;
  pool().start(threads);
  return shared_pool;
}

extern "C" void sdjax_transpose(const char* from, void* to, int64_t panels, int64_t units, int64_t unit_bytes, int64_t stride) {
  if (unit_bytes == 1) transpose(from, static_cast<uint8_t*>(to), panels, units, stride);
  if (unit_bytes == 2) transpose(from, static_cast<uint16_t*>(to), panels, units, stride);
  if (unit_bytes == 4) transpose(from, static_cast<uint32_t*>(to), panels, units, stride);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_linear, Linear,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Ints>().Ret<Floats>()
                                  .Attr<int32_t>("storage"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_attention, PagedAttention,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                                  .Arg<Ints>().RemainingArgs().Ret<Floats>().Attr<int32_t>("storage")
                                  .Attr<int32_t>("page_size"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_experts, Experts,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>()
                                  .Attr<int32_t>("storage"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_advance, Advance,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Arg<Floats>().Arg<Ints>().Ret<Floats>().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_score_nodes, ScoreNodes,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Arg<Floats>().Arg<Ints>().Arg<Ints>().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_norm, Norm, ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<float>("eps"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_add_and_norm, AddAndNorm,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<Floats>()
                                  .Attr<float>("eps"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_gate, Gate, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Attr<bool>("is_gelu"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_clamped_swiglu, ClampedSwiglu,
                              ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Attr<float>("limit").Attr<float>("alpha"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_softmax, SoftmaxOfRows, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_weighted_sum, WeightedSum, ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_low_rank, LowRank,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Ret<Floats>()
                                  .Attr<ffi::Span<const int64_t>>("widths"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_rotate_and_write, RotateAndWrite,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>()
                                  .RemainingArgs().Ret<Floats>().RemainingRets().Attr<int32_t>("storage")
                                  .Attr<float>("eps").Attr<float>("query_scale").Attr<bool>("value_norm"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_move_slots, MoveSlots, ffi::Ffi::Bind().Arg<Ints>().Arg<Ints>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_top_k, TopK, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Ret<Ints>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_sum_of_exponentials, SumOfExponentials, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_cut_off, CutOff, ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_best_matches, BestMatches,
                              ffi::Ffi::Bind().Arg<Ints>().Arg<ffi::Buffer<ffi::PRED>>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                                  .Ret<Ints>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sdjax_zeros, Zeros, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());

#pragma GCC visibility pop
