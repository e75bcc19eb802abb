// Finds where a request's last tokens have occurred before. matches.py describes the arguments.
#pragma once

#include "scores.h"

namespace {

// Offers each place in a text at which `recent` ends and a token follows. The text's first token has the place `first`.
void offer_matches(const int32_t* text, int64_t size, int64_t first, const int32_t* recent, int64_t longest, Ranking<int64_t>& ranking) {
  for (int64_t run = 0; run < size - 1; run += kLanes) {
    if (run + kLanes <= size && !any((Bits)(load<Whole>(text + run) == recent[0]))) continue;
    for (int64_t end = run; end < std::min(run + kLanes, size - 1); end++) {
      int64_t matched = 0;
      while (matched < std::min(longest, end + 1) && text[end - matched] == recent[matched]) matched++;
      if (matched && text[end + 1] >= 0) ranking.offer(matched << 32 | (first + end), first + end);
    }
  }
}

ffi::Error BestMatches(Ints store, ffi::Buffer<ffi::PRED> shown, Ints tokens, Ints lengths, Ints recent, ffi::Result<Ints> places) {
  const int64_t segments = store.dimensions()[0], segment_size = store.dimensions()[1], width = tokens.dimensions()[1];
  const int64_t longest = recent.dimensions()[1], count = places->dimensions()[1];
  pool().run(tokens.dimensions()[0], [&](int64_t row) {
    int32_t* found = places->typed_data() + row * count;
    std::fill_n(found, count, -1);
    const int64_t length = std::min<int64_t>(lengths.typed_data()[row], width);
    const int32_t* wanted = recent.typed_data() + row * longest;
    std::vector<int64_t> merits(count);
    Ranking<int64_t> ranking(merits.data(), found, count);
    for (int64_t segment = 0; segment < segments; segment++)
      if (shown.typed_data()[row * segments + segment])
        offer_matches(store.typed_data() + segment * segment_size, segment_size, segment * segment_size, wanted, longest, ranking);
    offer_matches(tokens.typed_data() + row * width, length, segments * segment_size, wanted, longest, ranking);
  });
  return ffi::Error::Success();
}

}  // namespace
