"""Prompt lookup: find the request's last few tokens earlier in its own text, and draft what followed them there."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from sdjax.spec.draft import Draft
from sdjax.spec.proposer import Proposer
from sdjax.spec.requests import Requests


@dataclasses.dataclass(frozen=True)
class Ngram(Proposer):
    """Drafts a chain from the longest match in the request's own text, as in `Ngram(depth=4, shortest=2)`.

    Attributes:
        shortest: With a shorter match it drafts nothing.
        longest: It compares at most this many of the last tokens.
    """

    shortest: int = 5
    longest: int = 5

    def propose(self, weights: Any, state: Any, requests: Requests) -> tuple[Draft, Any]:
        tokens = requests.tokens
        last = requests.length[:, None] - 1
        width = tokens.shape[1]
        end = jnp.arange(width)[None, :]
        # matched[r, e]: how many tokens up to position e equal those up to the last position.
        matched = jnp.zeros_like(tokens)
        matching = end < last
        padded = jnp.pad(tokens, ((0, 0), (self.longest, 0)), constant_values=-1)
        for back in range(self.longest):
            matching &= padded[:, self.longest - back :][:, :width] == requests.tokens_at(last - back)
            matched += matching
        best = (matched * width + end).max(1, keepdims=True)  # the longest match, and of those the latest
        size = best // width
        period = jnp.maximum(last - best % width, 1)
        # A match near the end has few tokens after it. It is a repetition, so go round again.
        draft = requests.tokens_at(last - period + 1 + jnp.arange(self.depth)[None, :] % period)
        evidence = size + jnp.arange(self.depth)[None, :]  # each accepted token lengthens the match
        return Draft(draft, evidence / (evidence + 2), jnp.where(size[:, 0] >= self.shortest, self.depth, 0)), state
