"""Finds stop strings in a sequence's text, one token at a time."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from sdjax.sampling_params import SamplingParams
from sdjax.text.detokenizer import Detokenizer, Vocabulary


class Stop(NamedTuple):
    string: str
    text: str  # The whole output, cut at the string.


class _Match(NamedTuple):
    start: int
    end: int
    string: str


class StopFinder:
    """Decodes one sequence's output, and looks in it for the request's stop strings."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], params: SamplingParams) -> None:
        self._vocabulary = vocabulary
        self._params = params
        self._strings = list(params.stop or ())
        self._count = 0
        self._shown = Detokenizer(vocabulary, prompt, params)

        # A stop string that names a special token is also looked for in a text that shows those.
        self._special_strings = [string for string in self._strings if vocabulary.without_special(string) != string]
        self._unhidden = None
        if self._special_strings and params.skip_special_tokens:
            showing = dataclasses.replace(params, skip_special_tokens=False, spaces_between_special_tokens=False)
            self._unhidden = Detokenizer(vocabulary, prompt, showing)

    def add(self, token: int, last: bool) -> Stop | None:
        """Returns the earliest stop string that this token completes."""
        self._count += 1
        matches = _new_matches(self._shown, token, last, self._strings)
        if self._unhidden:
            found = {match.string for match in matches}
            for start, end, string in _new_matches(self._unhidden, token, last, self._special_strings):
                if string not in found:
                    matches.append(_Match(self._shown_place(start), self._shown_place(end), string))
        if not matches or self._count <= self._params.min_tokens:
            return None
        first = min(matches)
        end = first.end if self._params.include_stop_str_in_output else first.start
        return Stop(first.string, self._shown.text[:end])

    def _shown_place(self, place: int) -> int:
        """Converts a place in the text with special tokens to one in the shown text. Both end at the same token."""
        assert self._unhidden
        after = self._vocabulary.without_special(self._unhidden.text[place:])
        return max(0, len(self._shown.text) - len(after))


def _new_matches(detokenizer: Detokenizer, token: int, last: bool, strings: list[str]) -> list[_Match]:
    """Decodes the token, and returns the strings that end within its text."""
    before = len(detokenizer.text)
    detokenizer.add([token], last)
    starts = [(detokenizer.text.find(string, max(0, before + 1 - len(string))), string) for string in strings]
    return [_Match(start, start + len(string), string) for start, string in starts if start >= 0]
