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
    # A tool call ends it too. This has the marker that begins one, and what follows that up to the tool's name.
    call: tuple[bytes, bytes] | None = None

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
        if self._has_call(reasoning, vocabulary):
            return True
        if len(self.closing) == 1:
            return self.closing[0] in reasoning
        return _bytes_of(self.closing, vocabulary) in _bytes_of(reasoning, vocabulary)

    def _has_call(self, reasoning: Sequence[int], vocabulary: Vocabulary) -> bool:
        """Whether a call has begun, or may be beginning. A mere mention of its marker is none."""
        if self.call is None:
            return False
        marker, head = (b"".join(part.split()) for part in self.call)
        _, *after_markers = b"".join(_bytes_of(reasoning, vocabulary).split()).split(marker)
        return any(text.startswith(head) or head.startswith(text) for text in after_markers)


def _bytes_of(tokens: Sequence[int], vocabulary: Vocabulary) -> bytes:
    return b"".join(map(vocabulary.bytes_of, tokens))


def _ends_inside_a_character(tokens: Sequence[int], vocabulary: Vocabulary) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    decoder.decode(_bytes_of(tokens[-_LONGEST_CHARACTER:], vocabulary))
    unfinished, _ = decoder.getstate()
    return bool(unfinished)
