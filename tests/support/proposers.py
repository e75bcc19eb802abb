"""Proposers that exist to exercise the engine."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp

from sdjax.spec import Draft, Ngram


@dataclasses.dataclass(frozen=True)
class Bushy(Ngram):
    """An n-gram chain in which each node comes after a sibling that repeats the last token."""

    shortest: int = 1
    branches: ClassVar[bool] = True

    @property
    def nodes(self):
        return 2 * self.depth

    def propose(self, weights, state, requests):
        chain, state = super().propose(weights, state, requests)
        siblings = jnp.broadcast_to(requests.tokens_at(requests.length[:, None] - 1), chain.tokens.shape)
        tokens = jnp.stack([siblings, chain.tokens], 2).reshape(-1, self.nodes)
        parents = jnp.broadcast_to(jnp.arange(self.nodes) // 2 * 2 - 1, tokens.shape)
        return Draft(tokens, jnp.ones(tokens.shape), 2 * chain.count, parents), state
