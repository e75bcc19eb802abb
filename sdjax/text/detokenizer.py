"""Turns a request's tokens into text as they arrive."""

import codecs
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

from sdjax.sampling_params import SamplingParams

SPELLING_CONTEXT = 32  # At most this many tokens in a row can hand their text on to the next.
_CONTEXT = 12  # This many earlier tokens are decoded along, since a token's spelling can depend on them.
_INCOMPLETE = "\ufffd"
_MAX_INCOMPLETE = 3  # An unfinished character has at most this many bytes.


class Vocabulary:
    """Decodes as a tokenizer does, without the tens of microseconds that transformers adds to each call."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._added = {token: added.content for token, added in tokenizer.added_tokens_decoder.items()}
        self.special_ids = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        backend = getattr(tokenizer, "backend_tokenizer", None)
        slow = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._decode = functools.partial(backend.decode if backend else slow, skip_special_tokens=False)
        self.anchor = tokenizer.encode("a", add_special_tokens=False)  # A token after these is not a text's first.
        self._spellings: dict[int, str] = {}

    def decode(self, tokens: list[int], spaces_between_added: bool = True) -> str:
        """Returns the text of the tokens, special ones included."""
        text = self._decode(tokens)
        if not spaces_between_added:
            for left, right in itertools.pairwise(map(self._added.get, tokens)):
                if left and right:
                    text = text.replace(f"{left} {right}", left + right)
        return text

    def spell(self, token: int) -> str:
        """Returns the token as it reads inside a text: some tokenizers drop the first token's leading space."""
        if token not in self._spellings:
            self._spellings[token] = self._decode([*self.anchor, token]).removeprefix(self._decode(self.anchor))
        return self._spellings[token]

    def spell_after(self, token: int, before: Sequence[int]) -> str:
        """Returns the text that the token completes, given the last `SPELLING_CONTEXT` tokens before it.

        A token that ends inside a character completes none. Its text goes to the next token that ends on one.
        """
        spelling = self.spell(token)
        if _INCOMPLETE not in spelling:
            return spelling
        if self._ends_inside_character([*before[-_MAX_INCOMPLETE:], token]):
            return ""
        start = len(before)
        while self._ends_inside_character(before[:start]):
            start -= 1
        return b"".join(map(self.bytes_of, [*before[start:], token])).decode(errors="ignore")

    def _ends_inside_character(self, tokens: Sequence[int]) -> bool:
        last_bytes = b"".join(map(self.bytes_of, tokens[-_MAX_INCOMPLETE:]))
        _, decoded_bytes = codecs.utf_8_decode(last_bytes, "ignore", False)
        return decoded_bytes < len(last_bytes)

    def bytes_of(self, token: int) -> bytes:
        """Returns the token's bytes. Unlike `spell`, it is exact for a token that holds only part of a character."""
        spelling = self.spell(token)
        if _INCOMPLETE not in spelling:
            return spelling.encode()
        piece = self.tokenizer.convert_ids_to_tokens(token)
        if fallback := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):
            return bytes.fromhex(fallback[1])
        if _INCOMPLETE in piece:  # The token is that very character.
            return spelling.encode()
        return bytes(_byte_level_alphabet()[character] for character in piece)

    def encode_within_text(self, text: str) -> list[int]:
        """Returns the tokens that the text has in the middle of a longer one.

        SentencePiece puts a space before a text, so there it is encoded after a line break.
        """
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
        alone = encode(text)
        if b"".join(map(self.bytes_of, alone)) != b" " + text.encode():
            return alone
        before = encode("\n")
        whole = encode("\n" + text)
        return whole[len(before) :] if whole[: len(before)] == before else alone

    @functools.cached_property
    def markers(self) -> dict[str, int]:
        """The added tokens that can be a chat format's markers, by their text. Others, such as spaces, are text."""
        return {text: token for token, text in self._added.items() if re.fullmatch(r"<.+>|\[.+\]", text)}

    def without_special(self, text: str) -> str:
        """Returns the text with every special token removed."""
        return self._special.sub("", text)

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        longest_first = sorted((self._added[token] for token in self.special_ids), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)))


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}


class Detokenizer:
    """Decodes the tokens that follow a prompt, over a sliding window. Its `text` only ever grows.

    SentencePiece decoders turn every byte of a run into U+FFFD while any character in it is incomplete.

    `tokenizers.decoders.DecodeStream` cannot take its place. That holds back whole characters along with an
    unfinished one, so a stop string is seen late, and it takes quadratic time on a run of invalid bytes.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], params: SamplingParams) -> None:
        self.text = ""
        self._vocabulary = vocabulary
        self._params = params
        self._window = self._shown(prompt[-4 * _CONTEXT :])  # These are the last tokens that have been decoded.
        if params.structured_outputs and not self._window:  # The grammar counts a leading space, so it has to stay.
            self._window = list(vocabulary.anchor)
        self._seen = self._shorten_window()  # This much of the window's text is the prompt's, or is in `text`.

    def add(self, tokens: Sequence[int], last: bool) -> None:
        """Appends the tokens' text. An unfinished character is held back until it is whole, or the call is `last`."""
        self._window += self._shown(tokens)
        whole = self._decode(self._window)
        if whole.endswith(_INCOMPLETE):
            ends = range(max(0, len(self._window) - _MAX_INCOMPLETE), len(self._window) + 1)
            ready = max((self._decode(self._window[:end]).rstrip(_INCOMPLETE) for end in ends), key=len)
            if ready.startswith(self._seen):
                self.text += ready[len(self._seen) :]
                self._seen = ready
            if not last:
                if len(self._window) > 4 * _CONTEXT:
                    self._shorten_unfinished_window(whole)
                return
        # What was seen can have changed. Either the prompt ended inside a character, which is now whole and counts as
        # new, or a bad byte has spoilt characters that were handed out, and they stand.
        same = len(self._seen)
        while not whole.startswith(self._seen[:same]):
            same -= 1
        spoilt_bytes = len(self._seen[same:].rstrip(_INCOMPLETE).encode())  # Each now reads as one U+FFFD.
        self.text += whole[same + spoilt_bytes :]
        self._seen = self._shorten_window() if len(self._window) > 2 * _CONTEXT else whole

    def _shorten_unfinished_window(self, whole: str) -> None:
        """Cuts a window that ends inside a character, and whose text is `whole`.

        A stream may never end on a character. Without this, each token would be decoded with all before it.
        """
        held = whole[len(self._seen) :]
        if len(held) <= _CONTEXT and whole.startswith(self._seen):  # Its characters come, but tokens straddle them.
            window = self._window[-3 * _CONTEXT :]
            text = self._decode(window)
            if text.endswith(whole[-len(held) - 2 :]):
                self._window, self._seen = window, text[: len(text) - len(held)]
            return
        # These are invalid bytes. Some from the middle are given out, if the rest is then as invalid as it was.
        window = self._window[: -2 * _CONTEXT] + self._window[-_CONTEXT:]
        ends = range(len(window) - _MAX_INCOMPLETE, len(window) + 1)
        texts = [self._decode(window[:end]) for end in ends]
        valid = whole.rstrip(_INCOMPLETE)
        shortest = max(len(valid), len(self._seen.encode())) + 1
        if all(text.rstrip(_INCOMPLETE) == valid and len(text) >= shortest for text in texts):
            self.text += _INCOMPLETE * (len(whole) - len(texts[-1]))
            self._window = window

    def _shorten_window(self) -> str:
        """Cuts the window so that it starts on a character. Returns its text."""
        windows = [self._window[-size:] for size in range(_CONTEXT, _CONTEXT + _MAX_INCOMPLETE + 1)]
        decoded = [(window, self._decode(window)) for window in windows]
        self._window, text = min(decoded, key=lambda pair: pair[1].count(_INCOMPLETE))
        return text

    def _shown(self, tokens: Sequence[int]) -> list[int]:
        """Returns the tokens that appear in the text."""
        skipped = self._vocabulary.special_ids if self._params.skip_special_tokens else ()
        return [token for token in tokens if token not in skipped]

    def _decode(self, tokens: list[int]) -> str:
        spaces = self._params.skip_special_tokens or self._params.spaces_between_special_tokens
        return self._vocabulary.decode(tokens, spaces)
