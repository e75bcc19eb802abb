// LoRA's term. The arguments are low_rank.py's LowRank, and each token goes through its own slot alone.
#pragma once

#include "tokenwise.h"

namespace {

ffi::Error LowRank(Floats x, Floats down, Floats up, Ints slot, ffi::Result<Floats> out, ffi::Span<const int64_t> widths) {
  const int64_t inputs = x.dimensions()[1], slots = up.dimensions()[0], rank = up.dimensions()[1], outputs = up.dimensions()[2];
  for_each_token(x.dimensions()[0], rank * (inputs + outputs), [&](int64_t token) {
    const int64_t own = slot.typed_data()[token];
    float* terms = out->typed_data() + token * outputs;
    if (own < 0 || own >= slots) {
      std::fill_n(terms, outputs, 0.f);
      return;
    }
    static thread_local std::vector<float> low;
    low.resize(rank);
    for (int64_t part = 0, first = 0; part < int64_t(widths.size()); first += widths[part++]) {
      const float* rows = down.typed_data() + (part * slots + own) * rank * inputs;
      for (int64_t r = 0; r < rank; r++) low[r] = dot(x.typed_data() + token * inputs, rows + r * inputs, inputs);
      weighted_sum(up.typed_data() + own * rank * outputs + first, low.data(), rank, outputs, widths[part], terms + first);
    }
  });
  return ffi::Error::Success();
}

}  // namespace
