"""Finds the tokens that would complete a bad word, however the word is split over them. It works on bytes."""

import bisect
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sdjax.text.detokenizer import Vocabulary


class BadWords(NamedTuple):
    """A request's bad words, as plain data that can be sent to a replica."""

    words: tuple[bytes, ...]  # In sorted order.
    holders: np.ndarray  # The tokens that each contain a whole word.
    unseen: frozenset[int]  # The tokens that add nothing to the text.

    @classmethod
    def of(cls, words: Iterable[str], vocabulary: Vocabulary, unseen: Collection[int]) -> "BadWords":
        """Encodes the words, without their leading spaces, and finds the tokens that contain one."""
        encoded = tuple(sorted({(word.lstrip() or word).encode() for word in words}))
        spellings = _spellings_of(vocabulary)
        holders = {token for word in encoded for token in spellings.holding(word)}
        return cls(encoded, np.array(sorted(holders.difference(unseen)), np.int32), frozenset(unseen))


class WordFilter:
    """Says which tokens may follow a text. It keeps no text itself, so callers pass the text's `tail`."""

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
        """Returns the bytes that the token adds to the text."""
        by_token = self._spellings.by_token
        return by_token[token] if 0 <= token < len(by_token) and token not in self._unseen else b""

    def is_spoiled(self, text: bytes) -> bool:
        """Returns whether the text contains a bad word."""
        return any(word in text for word in self._words)

    def allowed_after(self, tail: bytes, size: int) -> np.ndarray:
        """Returns, for each of `size` token ids, whether it can follow the tail without completing a bad word."""
        allowed = np.ones(max(size, len(self._spellings.by_token)), bool)
        for start in range(len(tail)):
            begun = tail[start:]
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
        self._concatenated = b"\xff".join(by_token)  # No word has this byte, which UTF-8 lacks.
        self._ends = list(itertools.accumulate(len(spelling) + 1 for spelling in by_token))

    def beginning_with(self, prefix: bytes) -> np.ndarray:
        """Returns the tokens that begin with these bytes."""
        return self._order[_beginning_with(self._sorted, prefix)]

    def holding(self, word: bytes) -> Iterator[int]:
        """Yields the tokens that contain the word."""
        place = self._concatenated.find(word)
        while place >= 0:
            token = bisect.bisect_right(self._ends, place)
            yield token
            place = self._concatenated.find(word, self._ends[token])


_SPELLINGS: weakref.WeakKeyDictionary[Vocabulary, _Spellings] = weakref.WeakKeyDictionary()


def _spellings_of(vocabulary: Vocabulary) -> _Spellings:
    if vocabulary not in _SPELLINGS:
        by_token = [vocabulary.bytes_of(token) for token in range(len(vocabulary.tokenizer))]
        _SPELLINGS[vocabulary] = _Spellings(by_token)
    return _SPELLINGS[vocabulary]


def _beginning_with(ordered: Sequence[bytes], prefix: bytes) -> slice:
    """Returns the slice of a sorted list whose items begin with the prefix."""
    first = bisect.bisect_left(ordered, prefix)
    return slice(first, bisect.bisect_right(ordered, prefix, first, key=lambda one: one[: len(prefix)]))
