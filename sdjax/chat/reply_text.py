"""Turns a reply's tokens into the text that is parsed, and tidies the text that comes out."""

import collections
import re
from collections.abc import Mapping

from sdjax.chat.cursor import BREAK
from sdjax.outputs import CompletionOutput
from sdjax.sampling_params import SamplingParams
from sdjax.text.detokenizer import Detokenizer, Vocabulary

_LONGEST_MARKER = 64


class ReplyText:
    """Decodes token by token. A marker that has a token, but is spelled in others, gets a `BREAK` before its end."""

    def __init__(self, vocabulary: Vocabulary, markers: Mapping[int, str]) -> None:
        from tokenizers.decoders import DecodeStream

        self._vocabulary = vocabulary
        self.markers = {token: text for token, text in markers.items() if text in vocabulary.markers}
        self._stream = DecodeStream(skip_special_tokens=False)
        self._spelled = re.compile("|".join(map(re.escape, self.markers.values())) or "(?!)")
        self.recent = ""  # This is the end of the text, in which a marker's spelling may have begun.
        self._unfinished: list[int] = []  # These tokens hold the start of a character.

    def add(self, token: int) -> str:
        """Returns the text that the token completes."""
        text = self._stream.step(self._vocabulary.tokenizer.backend_tokenizer, token) or ""
        self._unfinished = [] if text else [*self._unfinished, token]
        known = len(self.recent)
        if token in self.markers:
            self.recent = (self.recent + text)[-_LONGEST_MARKER:]
            return text

        def broken(marker: re.Match[str]) -> str:
            return marker[0][:-1] + BREAK + marker[0][-1] if marker.end() > known else marker[0]

        window = self._spelled.sub(broken, self.recent + text)
        self.recent = window[-_LONGEST_MARKER:]
        return window[known:]

    def rest(self) -> str:
        """Returns the text of a last character that is not whole."""
        return self._vocabulary.decode(self._unfinished)


class Trimmer:
    """Drops the blank lines around markers. The indentation of a text's first line stays."""

    def __init__(self, follows_marker: bool) -> None:
        self._follows_marker = follows_marker
        self._has_text = False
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
            ready = ("\n" if self._has_text else "") + ready[blank_lines:]
            self._follows_marker = False
        self._has_text |= bool(ready)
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
