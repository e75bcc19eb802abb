"""Suffix matching: find the request's last tokens in its own text and in its scope's outputs, and draft what followed.

Outputs are stored as they grow, in a ring of short segments.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from sdjax.cache.batch import NO_ROW
from sdjax.cache.paged import Paging
from sdjax.ops.matches import best_matches
from sdjax.platform.control import map_rows
from sdjax.sampling.sampler import given_noise
from sdjax.spec.batch import Accepted
from sdjax.spec.draft import Draft
from sdjax.spec.proposer import Proposer
from sdjax.spec.proposers.merged import trees
from sdjax.spec.requests import Requests

_SEGMENT = 192  # tokens
_OVERLAP = 16  # that a segment repeats from the text before it
_SEARCHED = 8  # tokens that the search compares; the best matches are then measured
_MEASURED = 64
_MATCH_WEIGHTS = (1.0, 0.5, 0.35)  # how much each of the best counts, since they often come from the same passage
_STORED_WEIGHT = 0.6  # how much a match in another text counts


class State(struct.PyTreeNode):
    store: Int[Array, "segments tokens"]  # -1 where there is none
    scopes: Int[Array, " segments"]  # whose each is, or -1
    writers: Int[Array, " segments"]  # the row of the request that wrote each, until another takes that row; then -1
    segments: Int[Array, ""]  # how many have been begun
    own: Int[Array, "rows 2"]  # each request's segment, or -1, and the position at which that starts


@dataclasses.dataclass(frozen=True)
class Suffix(Proposer):
    """Drafts from the request's own text and from earlier outputs, as in `Suffix(depth=8, tree_nodes=15)`.

    Attributes:
        tree_nodes: The size of its trees. None drafts a chain, from the best match alone.
        store_tokens: The room for earlier outputs, of all scopes together. With 0 it stores nothing.
    """

    tree_nodes: int | None = None
    store_tokens: int = 3 * 2**15

    @property
    def nodes(self) -> int:
        return self.tree_nodes or self.depth

    @property
    def branches(self) -> bool:
        return self.tree_nodes is not None

    def init(self, weights: Any, paging: Paging) -> State:
        store = jnp.full((self.store_tokens // _SEGMENT, _SEGMENT), -1, jnp.int32)
        scopes, writers = jnp.full((2, len(store)), -1, jnp.int32)
        return State(store, scopes, writers, segments=jnp.int32(0), own=jnp.full((paging.rows, 2), -1, jnp.int32))

    def reset(self, state: State, row: Array, cached: Array) -> State:
        writers = jnp.where(state.writers == row, -1, state.writers)
        return state.replace(writers=writers, own=state.own.at[row].set(-1, mode="drop"))

    def begin_scope(self, state: State, initial: State, scope: Array) -> State:
        return state.replace(scopes=jnp.where(state.scopes == scope, -1, state.scopes))

    def forget(self, state: State) -> State:
        return state.replace(store=jnp.full_like(state.store, -1))

    def observe(self, state: State, requests: Requests, accepted: Accepted, logits: Array) -> State:
        if not len(state.store):
            return state
        segment, start = requests.rows_of(state.own).T
        active = accepted.count > 0
        begins = active & ((segment < 0) | (requests.length - start >= _SEGMENT))  # the last slot stays empty
        segment = jnp.where(begins, (state.segments + begins.cumsum() - 1) % len(state.store), segment)
        start = jnp.where(begins, jnp.maximum(accepted.step.start + accepted.step.known - _OVERLAP, 0), start)
        positions = start[:, None] + jnp.arange(_SEGMENT)[None, :]
        text = jnp.where(positions < requests.length[:, None], requests.tokens_at(positions), -1)
        written = jnp.where(active, segment, NO_ROW)
        # Once the ring has gone round, two requests can have one segment. Only the first writes, text and scope alike.
        written = jnp.where(jnp.tril(written[:, None] == written[None, :], k=-1).any(1), NO_ROW, written)
        return State(
            state.store.at[written].set(text, mode="drop"),
            state.scopes.at[written].set(requests.scope, mode="drop"),
            state.writers.at[written].set(requests.row, mode="drop"),
            (state.segments + begins.sum()) % len(state.store),
            state.own.at[requests.row].set(jnp.column_stack([segment, start]), mode="drop"),
        )

    def propose(self, weights: Any, state: State, requests: Requests) -> tuple[Draft, State]:
        count = len(_MATCH_WEIGHTS) if self.branches else 1
        tokens, matched, weight = _search(state, requests, count, self.depth)
        evidence = matched[:, :, None] + jnp.arange(self.depth)[None, None, :]  # each accepted token adds to the match
        odds = _odds_after(evidence) * jnp.where(evidence == matched[:, :, None], weight[:, :, None], 1)
        row = jnp.repeat(jnp.arange(requests.num_rows), count * self.depth)
        position = requests.length[row] + jnp.arange(len(row)) % self.depth
        claims = tokens.reshape(-1, 1), (odds / (1 + odds)).reshape(-1, 1)
        probs = given_noise(*claims, requests.sampling.take(row), position).reshape(tokens.shape)
        lengths = jnp.minimum((tokens >= 0).cumprod(2).sum(2), _longest_draft(matched))
        chains = [Draft(jnp.maximum(tokens[:, i], 0), probs[:, i], lengths[:, i]) for i in range(count)]
        if not self.branches:
            return chains[0], state
        nodes = trees.pool(chains)
        return trees.best(nodes, (nodes.odds * jnp.array([[_MATCH_WEIGHTS]])).sum(2), self.nodes)[0], state


def _odds_after(matched: Array) -> Array:
    """Returns the odds that a match of so many tokens goes on for one more. They are even at about four."""
    return matched**1.2 / 5


def _longest_draft(matched: Array) -> Array:
    """Returns how far a match of so many tokens is followed."""
    return jnp.where(matched > 0, 2 + 2 * matched, 0)


def _search(state: State, requests: Requests, count: int, depth: int) -> tuple[Array, Array, Array]:
    """Finds each request's best matches. Returns what follows each, how long it is, and how much it counts."""
    store = state.store
    behind = requests.length[:, None] - 1 - jnp.arange(_MEASURED)[None, :]
    recent = jnp.where(behind >= 0, requests.tokens_at(behind), -2)
    is_own_text = state.writers[None, :] == requests.row[:, None]  # That is searched apart, and must not count twice.
    shown = (state.scopes[None, :] == requests.scope[:, None]) & ~is_own_text

    def search(shown: Array, tokens: Array, length: Array, recent: Array) -> Array:
        return best_matches(store, shown, tokens, length, recent, count, requests.sampling.backend)

    live = (~requests.done).sum()
    end = map_rows(search, live, shown, requests.tokens, requests.length, recent[:, :_SEARCHED])[:, :, None]
    is_own = end >= store.size

    def text_at(offset: Array) -> Array:
        """Returns the tokens at these distances from each match's end, or -1 outside its text."""
        position = end + offset - store.size
        own = jnp.take_along_axis(requests.tokens[:, None, :], position, axis=2, mode="clip")
        own = jnp.where(position >= 0, own, -1)
        if not store.size:
            return own
        column = end % _SEGMENT + offset
        stored = store.at[end // _SEGMENT, column].get(mode="clip")
        return jnp.where(is_own, own, jnp.where((column >= 0) & (column < _SEGMENT), stored, -1))

    # A match near the end of the request's own text is a repetition, so go round again.
    period = jnp.maximum(store.size + requests.length[:, None, None] - 1 - end, 1)
    ahead = jnp.arange(depth)[None, None, :]
    following = text_at(1 + jnp.where(is_own, ahead % period, ahead))
    measured = (text_at(-jnp.arange(_MEASURED)[None, None, :]) == recent[:, None, :]).cumprod(2).sum(2)
    return following, jnp.where(end[:, :, 0] >= 0, measured, 0), jnp.where(is_own[:, :, 0], 1, _STORED_WEIGHT)
