"""Follows an output through the text that its caller expects, and guesses how it goes on. No JAX.

The *anchor* is the place in the prediction up to which the output is known to have come. After an edit the output
has strayed from there, and there are three guesses: its last tokens match somewhere, what it wrote was inserted at
the anchor, or it replaced as many tokens. How often each kind of guess is right is learned within the request, so a
useless prediction soon costs nothing. A replacement that was made once, as in renaming, is guessed to be made again.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MEASURED = 32  # A match is measured up to this many tokens.
_MOST_MATCHES = 1024  # Of a token that is very common, only this many places around the anchor are measured.
_NEAR = 16  # A match at most this many tokens past the anchor is probably the right one.
_NEAR_WORTH = 4  # That counts for as much as this many matching tokens.
_TRUSTED = 6  # With this much evidence, the anchor moves to a match.
_LONGEST_REPLACEMENT = 4

# These are the chances of a match's next token before anything is learned, by the bit length of its evidence.
_MATCH_PRIORS = (0.0, 0.3, 0.55, 0.8, 0.93, 0.97)
_EDIT_PRIOR = 0.25
_REPEAT_PRIOR = 0.75
_PRIOR_WEIGHT = 6  # A prior counts for this many tries.

_Kind = tuple[str, int]


class Guess(NamedTuple):
    tokens: list[int]
    probs: list[float]  # Each is the chance of a token, given those before it.


class _Replacement(NamedTuple):
    old: list[int]
    new: list[int]


class Prediction:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = np.asarray(tokens)
        self._recent: collections.deque[int] = collections.deque(maxlen=_MEASURED)
        self._anchor = 0
        self._strayed = 0  # This many tokens have been written since the anchor last moved.
        self._cursor = 0  # The best match ends here.
        self._evidence = 0
        self._replacements: dict[int, _Replacement] = {}  # Each is under the first token that it replaces.
        self._hits: collections.Counter[_Kind] = collections.Counter()
        self._tries: collections.Counter[_Kind] = collections.Counter()
        self._guessed: list[tuple[list[int], list[_Kind]]] = []

    def add(self, tokens: Sequence[int]) -> None:
        """Takes the output's next tokens."""
        self._learn(tokens)
        for token in tokens:
            self._recent.append(token)
            self._strayed += 1
            goes_on = self._cursor < len(self._tokens) and self._tokens[self._cursor] == token
            if goes_on and self._evidence >= _TRUSTED:
                self._cursor += 1
                self._evidence += 1
            else:
                self._cursor, self._evidence = self._find()
            if self._evidence >= _TRUSTED:
                self._note_replacement()
                self._anchor = self._cursor
                self._strayed = 0

    def guesses(self, depth: int) -> list[Guess]:
        starts: dict[int, tuple[_Kind, int]] = {}  # Each has its kind, and the evidence that it starts with.
        if self._strayed:
            starts[self._anchor] = ("inserted", min(self._strayed, _LONGEST_REPLACEMENT)), _NEAR_WORTH
        if 0 < self._strayed <= _LONGEST_REPLACEMENT:
            starts[self._anchor + self._strayed] = ("replaced", self._strayed), _NEAR_WORTH
        if self._evidence:
            starts[self._cursor] = _match(self._evidence), self._evidence

        self._guessed = []
        for start, (kind, evidence) in starts.items():
            tokens, repeats = self._edited(start, depth)
            kinds = [kind, *(_match(evidence + ahead) for ahead in range(1, len(tokens)))]
            for place in repeats:
                kinds[place] = ("repeated", 0) if place or kind[0] == "matched" else kind
            if tokens:
                self._guessed.append((tokens, kinds))
        return [Guess(tokens, list(map(self._chance, kinds))) for tokens, kinds in self._guessed]

    def _edited(self, start: int, depth: int) -> tuple[list[int], list[int]]:
        """Returns the tokens from there with the known replacements made, and the places at which those begin."""
        rest = self._tokens[start : start + depth + _LONGEST_REPLACEMENT].tolist()
        tokens: list[int] = []
        repeats = []
        while rest and len(tokens) < depth:
            old, new = self._replacements.get(rest[0], _Replacement([], []))
            if old and rest[: len(old)] == old:
                repeats.append(len(tokens))
            else:
                old = new = rest[:1]
            tokens += new
            del rest[: len(old)]
        return tokens[:depth], repeats

    def _note_replacement(self) -> None:
        """The anchor is about to move to the cursor. What both spans end with was not edited."""
        if not 0 < self._cursor - self._anchor <= _NEAR or self._strayed > _NEAR:
            return
        old = self._tokens[self._anchor : self._cursor].tolist()
        new = list(self._recent)[-self._strayed :]
        if old == new:  # A token that has stayed is not always replaced.
            self._replacements.pop(old[0], None)
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        if 0 < len(old) <= _LONGEST_REPLACEMENT and 0 < len(new) <= _LONGEST_REPLACEMENT:
            self._replacements[old[0]] = _Replacement(old, new)

    def _find(self) -> tuple[int, int]:
        """Returns the end of the best match of the latest tokens, and the evidence for it."""
        ends = np.flatnonzero(self._tokens == self._recent[-1]) + 1
        if not len(ends):
            return self._anchor, 0
        first = max(0, int(np.searchsorted(ends, self._anchor)) - _MOST_MATCHES // 2)
        ends = ends[first : first + _MOST_MATCHES]
        ahead = ends - self._anchor
        is_near = (ahead >= 0) & (ahead <= min(self._strayed + _LONGEST_REPLACEMENT, _NEAR))
        evidence = _NEAR_WORTH * is_near
        matching = np.arange(len(ends))
        for back, token in enumerate(reversed(self._recent), 1):
            places = ends[matching] - back
            matching = matching[(places >= 0) & (self._tokens[np.maximum(places, 0)] == token)]
            if not len(matching):
                break
            evidence[matching] += 1
        # Of equal matches, the first one past the anchor wins.
        best = np.lexsort((ahead % (len(self._tokens) + 1), -evidence))[0]
        return int(ends[best]), int(evidence[best])

    def _learn(self, written: Sequence[int]) -> None:
        """A guess teaches whether or not it was verified."""
        for tokens, kinds in self._guessed:
            for guessed, kind, token in zip(tokens, kinds, written, strict=False):
                self._tries[kind] += 1
                if guessed != token:
                    break
                self._hits[kind] += 1
        self._guessed = []

    def _chance(self, kind: _Kind) -> float:
        name, level = kind
        prior = {"matched": _MATCH_PRIORS[level], "repeated": _REPEAT_PRIOR}.get(name, _EDIT_PRIOR)
        return (self._hits[kind] + _PRIOR_WEIGHT * prior) / (self._tries[kind] + _PRIOR_WEIGHT)


def _match(evidence: int) -> _Kind:
    return "matched", min(evidence.bit_length(), len(_MATCH_PRIORS) - 1)
