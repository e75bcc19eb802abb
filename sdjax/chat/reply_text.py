"""Turns a reply's tokens into the text that is parsed, and tidies the text that comes out."""

import collections
import re
from collections.abc import Mapping

import regex

from sdjax.chat.cursor import BREAK, bounded
from sdjax.outputs import CompletionOutput
from sdjax.sampling_params import SamplingParams
from sdjax.text.detokenizer import Detokenizer, Vocabulary

_LONGEST_MARKER = 64
_WITH_SPECIAL_TOKENS = SamplingParams(skip_special_tokens=False)


class ReplyText:
    """Decodes token by token. A marker that has a token, but is spelled in others, gets a `BREAK` before its end."""

    def __init__(self, vocabulary: Vocabulary, markers: Mapping[int, str]) -> None:
        self.markers = {token: text for token, text in markers.items() if text in vocabulary.markers}
        self._detokenizer = Detokenizer(vocabulary, [], _WITH_SPECIAL_TOKENS)
        self._spelled = re.compile("|".join(map(re.escape, self.markers.values())) or "(?!)")
        self._recent = ""  # This is the end of the text, in which a marker's spelling may have begun.

    def add(self, token: int) -> str:
        """Returns the text that the token completes."""
        text = self._decoded([token], last=False)
        known = len(self._recent)
        if token in self.markers:
            self._recent = (self._recent + text)[-_LONGEST_MARKER:]
            return text

        def broken(marker: re.Match[str]) -> str:
            return marker[0][:-1] + BREAK + marker[0][-1] if marker.end() > known else marker[0]

        window = self._spelled.sub(broken, self._recent + text)
        self._recent = window[-_LONGEST_MARKER:]
        return window[known:]

    def rest(self) -> str:
        """Returns the text of a last character that is not whole."""
        return self._decoded([], last=True)

    def _decoded(self, tokens: list[int], last: bool) -> str:
        self._detokenizer.add(tokens, last)
        text, self._detokenizer.text = self._detokenizer.text, ""
        return text


class OpenReasoning:
    """Holds reasoning back from where a call begins in it, since only the rest of the reply shows if that is one."""

    def __init__(self, opening: str) -> None:
        self.held = ""
        self.has_call = False
        self._opening = regex.compile(bounded(opening))

    def add(self, text: str) -> str:
        """Takes more reasoning, and returns what can be shown now."""
        self.held += text
        if self.has_call:
            return ""
        found = self._opening.search(self.held, partial=True)
        self.has_call = bool(found and not found.partial)
        end = found.start() if found else len(self.held)
        shown, self.held = self.held[:end], self.held[end:]
        return shown

    def take(self) -> str:
        """Returns what is held, and starts afresh."""
        held, self.held, self.has_call = self.held, "", False
        return held


class Trimmer:
    """Drops the blank lines around markers. The indentation of a text's first line stays."""

    def __init__(self, follows_marker: bool) -> None:
        self._follows_marker = follows_marker
        self.has_text = False
        self._held = ""

    def mark(self) -> None:
        """Notes a marker, which drops the white space that was held before it."""
        self._follows_marker = True
        self._held = ""

    def add(self, text: str) -> str:
        """Returns what can be shown now. White space at the end is held, since a marker may follow it."""
        text = self._held + text
        ready = text.rstrip()
        self._held = text[len(ready) :]
        if ready and self._follows_marker:
            blank_lines = ready[: len(ready) - len(ready.lstrip())].rfind("\n") + 1
            ready = ("\n" if self.has_text else "") + ready[blank_lines:]
            self._follows_marker = False
        self.has_text |= bool(ready)
        return ready

    def rest(self) -> str:
        """Returns the white space that is still held at the reply's end, unless it follows a marker."""
        return "" if self._follows_marker else self._held


class Uncut:
    """Holds tokens back until their text is known not to belong to a stop string."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], params: SamplingParams) -> None:
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, prompt, params)
        self._runs: collections.deque[tuple[list[int], int]] = collections.deque()  # Each has the end of its text.
        self._unfinished: list[int] = []  # These tokens hold the start of a character.
        self._settled = 0  # The output's text is this long.
        self._released = 0

    def add(self, tokens: list[int], output: CompletionOutput) -> list[int]:
        """Takes an output's new tokens, and returns those whose text the outputs have now shown."""
        for token in tokens:
            before = len(self._detokenizer.text)
            self._detokenizer.add([token], last=False)
            self._unfinished.append(token)
            if len(self._detokenizer.text) > before or token in self._vocabulary.special_ids:
                self._runs.append((self._unfinished, len(self._detokenizer.text)))
                self._unfinished = []
        self._settled += len(output.text)
        if output.finished() and not isinstance(output.stop_reason, str):
            return [token for run, _ in self._runs for token in run] + self._unfinished

        released = []
        while self._runs and self._runs[0][1] <= self._settled:
            run, self._released = self._runs.popleft()
            released += run
        if output.finished():  # The stop string began within a token.
            rest = self._detokenizer.text[self._released : self._settled]
            released += self._vocabulary.encode_within_text(rest) if rest else []
        return released
