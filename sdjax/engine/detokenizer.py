"""Turns a request's tokens into text as they arrive."""

import itertools
from collections.abc import Sequence
from typing import Any

from sdjax.params import SamplingParams

_CONTEXT = 6  # prompt tokens decoded along, since a token's spelling can depend on those before it
_INCOMPLETE = "\ufffd"


class Detokenizer:
    def __init__(self, tokenizer: Any, prompt: Sequence[int], params: SamplingParams) -> None:
        self.text = ""
        self._tokenizer, self._params = tokenizer, params
        self._window = list(prompt[-_CONTEXT:])  # tokens whose text is known, then those held back
        self._known = len(self._window)

    def add(self, tokens: Sequence[int], last: bool = False) -> None:
        """A character that is split over tokens is held back until it is whole, or until the last call."""
        self._window += tokens
        before, after = self._decode(self._window[: self._known]), self._decode(self._window)
        if not after.startswith(before):  # the prompt ends inside a character
            before = before.rstrip(_INCOMPLETE)
        if len(after) > len(before) and (last or not after.endswith(_INCOMPLETE)):
            self.text += after[len(before) :]
            self._window = self._window[self._known :]
            self._known = len(self._window)

    def _decode(self, tokens: list[int]) -> str:
        skip = self._params.skip_special_tokens
        text = self._tokenizer.decode(tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
        if not skip and not self._params.spaces_between_special_tokens:
            added = self._tokenizer.added_tokens_decoder
            for a, b in itertools.pairwise(tokens):
                if a in added and b in added:
                    text = text.replace(f"{added[a]} {added[b]}", f"{added[a]}{added[b]}")
        return text
