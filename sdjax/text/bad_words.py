"""Which tokens would put a bad word into a text, however the word is split over them. It works on bytes."""

import bisect
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sdjax.text.detokenizer import Vocabulary


class BadWords(NamedTuple):
    """A request's words. It is plain data, which can go to a replica."""

    words: tuple[bytes, ...]  # They are sorted.
    holders: np.ndarray  # These tokens each hold a whole word.
    unseen: frozenset[int]  # These tokens add nothing to the text.

    @classmethod
    def of(cls, words: Iterable[str], vocabulary: Vocabulary, unseen: Collection[int]) -> "BadWords":
        """Spaces before a word are no part of it."""
        encoded = tuple(sorted({(word.lstrip() or word).encode() for word in words}))
        spellings = _spellings_of(vocabulary)
        holders = {token for word in encoded for token in spellings.holding(word)}
        return cls(encoded, np.array(sorted(holders.difference(unseen)), np.int32), frozenset(unseen))


class WordFilter:
    """Follows no text by itself: each method takes the `tail` of one."""

    def __init__(self, bad_words: BadWords, vocabulary: Vocabulary) -> None:
        self._words, self._holders, self._unseen = bad_words
        self._spellings = _spellings_of(vocabulary)
        self._longest = max(map(len, self._words))
        self._unseen_ids = np.array(sorted(self._unseen), np.int32)

    def tail(self, output: Sequence[int], path: Sequence[int]) -> bytes:
        """Returns the last bytes of the text, as far back as an unfinished word can have begun."""
        text = b""
        for token in itertools.chain(reversed(path), reversed(output)):
            if len(text) >= self._longest:
                break
            text = self.spelling(token) + text
        return text[max(0, len(text) + 1 - self._longest) :]

    def spelling(self, token: int) -> bytes:
        by_token = self._spellings.by_token
        return by_token[token] if 0 <= token < len(by_token) and token not in self._unseen else b""

    def is_spoiled(self, text: bytes) -> bool:
        return any(word in text for word in self._words)

    def allowed_after(self, tail: bytes, size: int) -> np.ndarray:
        """Returns a flag for each of `size` token ids."""
        allowed = np.ones(max(size, len(self._spellings.by_token)), bool)
        for begun in (tail[start:] for start in range(len(tail))):
            for word in self._words[_beginning_with(self._words, begun)]:
                allowed[self._spellings.beginning_with(word[len(begun) :])] = False
        allowed[self._holders] = False
        allowed[self._unseen_ids[self._unseen_ids < len(allowed)]] = True
        return allowed[:size]


class _Spellings:
    """Every token's bytes, arranged for searching."""

    def __init__(self, by_token: list[bytes]) -> None:
        self.by_token = by_token
        self._order = np.array(sorted(range(len(by_token)), key=by_token.__getitem__), np.int32)
        self._sorted = [by_token[token] for token in self._order]
        self._joined = b"\xff".join(by_token)  # No word has this byte, which UTF-8 lacks.
        self._ends = list(itertools.accumulate(len(spelling) + 1 for spelling in by_token))

    def beginning_with(self, prefix: bytes) -> np.ndarray:
        return self._order[_beginning_with(self._sorted, prefix)]

    def holding(self, word: bytes) -> Iterator[int]:
        place = self._joined.find(word)
        while place >= 0:
            token = bisect.bisect_right(self._ends, place)
            yield token
            place = self._joined.find(word, self._ends[token])


_known: weakref.WeakKeyDictionary[Vocabulary, _Spellings] = weakref.WeakKeyDictionary()


def _spellings_of(vocabulary: Vocabulary) -> _Spellings:
    if vocabulary not in _known:
        _known[vocabulary] = _Spellings([vocabulary.bytes_of(token) for token in range(len(vocabulary.tokenizer))])
    return _known[vocabulary]


def _beginning_with(ordered: Sequence[bytes], prefix: bytes) -> slice:
    first = bisect.bisect_left(ordered, prefix)
    return slice(first, bisect.bisect_right(ordered, prefix, first, key=lambda one: one[: len(prefix)]))
