"""Proposers that exist to exercise the engine."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp

from sdjax.spec import Draft, HostProposer, Ngram, Proposer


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


@dataclasses.dataclass(frozen=True)
class Bigram(Proposer):
    """A user's own, as in the manual. It learns from every request that it is shown, and knows nothing of scopes."""

    vocab_size: int

    def init(self, weights, paging):
        return jnp.full(self.vocab_size, -1)

    def observe(self, table, requests, accepted, logits):
        last = accepted.step.start + accepted.step.known - 1
        offset = jnp.arange(accepted.tokens.shape[1])[None, :]
        before = requests.tokens_at(last[:, None] + offset)
        is_new = (offset < accepted.count[:, None]) & (last[:, None] + offset + 1 < requests.length[:, None])
        return table.at[jnp.where(is_new, before, self.vocab_size)].set(accepted.tokens, mode="drop")

    def propose(self, weights, table, requests):
        chain = [requests.tokens_at(requests.length[:, None] - 1)]
        for _ in range(self.depth):
            chain.append(table[chain[-1]])
        tokens = jnp.hstack(chain[1:])
        return Draft(tokens, jnp.full(tokens.shape, 0.5), count=(tokens >= 0).cumprod(1).sum(1)), table


class Lookup(HostProposer):
    """Drafts what followed the last token where it stood before. With `ways` above 1, a tree of so many places."""

    def __init__(self, ways=1):
        self.ways = ways

    def propose(self, tokens):
        places = [place for place in reversed(range(len(tokens) - 1)) if tokens[place] == tokens[-1]]
        chains = [tokens[place + 1 : place + 5] for place in places[: self.ways]]
        return chains[0] if self.ways == 1 and chains else chains
