"""Ends a sequence's reasoning when it has used its budget of tokens."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from sdjax.text.detokenizer import Vocabulary

_LONGEST_OPENING = 32  # Reasoning begins within this many tokens, or not at all.
_LONGEST_CHARACTER = 4  # A character has at most this many bytes, and so at most this many tokens.


class ThinkingBudget(NamedTuple):
    """A request's `thinking_token_budget`, with the markers that open and close its model's reasoning."""

    tokens: int  # Reasoning may take this many.
    opening: bytes  # The output begins with this if the model reasons. It is empty if the prompt has opened reasoning.
    closing: tuple[int, ...]  # These tokens end reasoning.
    call: tuple[int, ...] = ()  # These begin a tool call, which ends it too.

    def forced_token(self, output: Sequence[int], vocabulary: Vocabulary) -> int | None:
        """Returns the token of `closing` that has to follow this output, if the budget ends here."""
        start = self._start(output, vocabulary)
        if start is None:
            return None
        end = start + self.tokens
        if not end <= len(output) < end + _LONGEST_CHARACTER + len(self.closing):
            return None
        # A grammar that reads reasoning as text takes only whole characters.
        while len(self.closing) > 1 and end <= len(output) and _ends_inside_a_character(output[:end], vocabulary):
            end += 1
        if not end <= len(output) < end + len(self.closing) or self._is_closed(output[start:end], vocabulary):
            return None
        return self.closing[len(output) - end]

    def is_settled(self, output: Sequence[int], vocabulary: Vocabulary) -> bool:
        """Returns whether it is certain by now that no further token will be forced."""
        start = self._start(output, vocabulary)
        if start is None:
            return len(output) >= _LONGEST_OPENING
        is_past = len(output) >= start + self.tokens + _LONGEST_CHARACTER + len(self.closing)
        return is_past or (len(self.closing) == 1 and self.closing[0] in output)

    def _start(self, output: Sequence[int], vocabulary: Vocabulary) -> int | None:
        """Returns how many tokens come before the reasoning, or None if there is none so far."""
        if not self.opening:
            return 0
        text = b""
        for count, token in enumerate(output[:_LONGEST_OPENING], 1):
            text = (text + vocabulary.bytes_of(token)).lstrip()
            if text.startswith(self.opening):
                return count
            if not self.opening.startswith(text):
                break
        return None

    def _is_closed(self, reasoning: Sequence[int], vocabulary: Vocabulary) -> bool:
        return any(_holds(reasoning, marker, vocabulary) for marker in (self.closing, self.call) if marker)


def _holds(tokens: Sequence[int], marker: Sequence[int], vocabulary: Vocabulary) -> bool:
    """Whether the tokens have the marker. One that has no token of its own may be spelled in any way."""
    if len(marker) == 1:
        return marker[0] in tokens
    return _bytes_of(marker, vocabulary) in _bytes_of(tokens, vocabulary)


def _bytes_of(tokens: Sequence[int], vocabulary: Vocabulary) -> bytes:
    return b"".join(map(vocabulary.bytes_of, tokens))


def _ends_inside_a_character(tokens: Sequence[int], vocabulary: Vocabulary) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    decoder.decode(_bytes_of(tokens[-_LONGEST_CHARACTER:], vocabulary))
    unfinished, _ = decoder.getstate()
    return bool(unfinished)
