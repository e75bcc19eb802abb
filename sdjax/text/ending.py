"""Puts off the end of a text that follows a grammar, but only while the grammar has another way to go on.

`min_tokens` and `ignore_eos` ask for a longer text, and so does an `allowed_token_ids` that lacks EOS. If they simply
masked EOS, a grammar that is complete would be left with no token at all.
"""

import functools
from collections.abc import Collection

import numpy as np

from sdjax.sampling_params import SamplingParams


class Ending:
    """The tokens that end one sequence, and until when it should avoid them."""

    def __init__(self, params: SamplingParams, eos_ids: frozenset[int], stop_ids: frozenset[int]) -> None:
        self._min_tokens = params.min_tokens
        self._allowed = frozenset(params.allowed_token_ids or ())
        unlisted = eos_ids - self._allowed if self._allowed else frozenset()
        self._avoided = eos_ids if params.ignore_eos else unlisted
        self._avoided_at_first = eos_ids | stop_ids
        self._mask_of = functools.cache(_mask_of)

    def put_off(self, mask: np.ndarray, length: int) -> None:
        """Clears the tokens that would end an output of this length too early, unless the mask allows no others."""
        avoided = self._avoided_at_first if length < self._min_tokens else self._avoided
        if not avoided:
            return
        others = mask & ~self._mask_of(avoided, len(mask))
        if self._allowed:
            others &= self._mask_of(self._allowed, len(mask))
        if others.any():
            mask[...] = others


def _mask_of(tokens: Collection[int], words: int) -> np.ndarray:
    """Returns the bit mask that allows these tokens."""
    bits = np.zeros(32 * words, bool)
    bits[[token for token in tokens if token < len(bits)]] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)
