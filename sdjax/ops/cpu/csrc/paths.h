// Moves a tree's accepted path to consecutive slots, in the pools of all layers at once.
#pragma once

#include "handlers.h"

namespace {

// The new pools are the old ones' memory. No move overwrites a slot that a later one reads.
ffi::Error MoveSlots(Ints sources, Ints destinations, ffi::RemainingArgs, ffi::RemainingRets pools) {
  for (size_t layer = 0; layer < pools.size(); layer++) {
    const ffi::AnyBuffer kv = *pools.get<ffi::AnyBuffer>(layer).value();
    char* data = static_cast<char*>(kv.untyped_data());
    const int64_t slots = kv.dimensions()[0], bytes = kv.size_bytes() / slots;
    for (size_t move = 0; move < sources.element_count(); move++) {
      const int64_t from = sources.typed_data()[move], to = destinations.typed_data()[move];
      if (std::min(from, to) >= 0 && std::max(from, to) < slots) std::memmove(data + to * bytes, data + from * bytes, bytes);
    }
  }
  return ffi::Error::Success();
}

}  // namespace
