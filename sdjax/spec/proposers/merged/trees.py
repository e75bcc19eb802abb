"""Merges several drafts into one tree with no duplicates. A node is known by a hash of its path."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from sdjax.sampling.noise import mix
from sdjax.spec.draft import Draft, Tree

_MAX_PROB = 1 - 1e-3  # No node is certain, so a child always ranks below its parent.
_MIN_PROB = 1e-30


class Pool(NamedTuple):
    """The nodes of all the drafts, side by side. Of those with the same path, the first stands for the rest."""

    tokens: Int[Array, "rows n"]
    path: UInt32[Array, "rows n"]
    parent: UInt32[Array, "rows n"]  # This is the parent's path. The root's is 0.
    # Each draft's estimate that the target picks this node, divided by its estimate that it picks no sibling either.
    odds: Float[Array, "rows n drafts"]
    first: Int[Array, "rows n"]  # The node at this place stands for it.
    ancestry: Bool[Array, "rows n n"]  # Entry [r, i, j] says that j is i, or an ancestor of it in its own draft.


def path_steps(tokens: Int[Array, "rows n"], depths: Int[Array, "#rows n"]) -> UInt32[Array, "rows n"]:
    """Returns each node's term in the sum that is a path's hash. Paths that collide only make a worse draft."""
    return mix((tokens * 64 + depths).astype(jnp.uint32) + jnp.uint32(0x9E3779B9))


def pool(drafts: Sequence[Draft]) -> Pool:
    """Lays drafts side by side. `odds` is zero for a draft that lacks the path, and for a duplicate node."""
    tokens, paths, parents, odds, ancestries = zip(*map(_describe, drafts), strict=True)
    path = jnp.concatenate(paths, 1)
    diagonal = jax.vmap(jax.scipy.linalg.block_diag)
    own_odds = diagonal(*(part[:, :, None] for part in odds))
    same = (path[:, :, None] == path[:, None, :]) & (own_odds.sum(2) > 0)[:, None, :]
    first = same.argmax(2)
    is_first = same.any(2) & (first == jnp.arange(path.shape[1])[None, :])
    gathered = jnp.where((same & is_first[:, :, None])[..., None], own_odds[:, None], 0).sum(2)
    return Pool(jnp.concatenate(tokens, 1), path, jnp.concatenate(parents, 1), gathered, first, diagonal(*ancestries))


def sum_over_siblings(values: Float[Array, "rows n"], parent: Array) -> Float[Array, "rows n"]:
    """Returns, for each node, the sum of the values of all its parent's children."""
    return jnp.where(parent[:, :, None] == parent[:, None, :], values[:, None, :], 0).sum(2)


def normalize(odds: Float[Array, "rows n"], parent: Array) -> Float[Array, "rows n"]:
    """Turns odds into each node's chance given its parent. At most one of a node's children is accepted."""
    return odds / (1 + sum_over_siblings(odds, parent))


def odds_of(probs: Float[Array, "rows n"], parent: Array) -> Float[Array, "rows n"]:
    """Undoes `normalize`."""
    return probs / jnp.maximum(1 - sum_over_siblings(probs, parent), 1 - _MAX_PROB)


def path_logprobs(nodes: Pool, probs: Float[Array, "rows n"]) -> Float[Array, "rows n"]:
    """Takes each node's chance given its parent, and returns the log of its chance given only the root."""
    logprobs = jnp.take_along_axis(jnp.log(jnp.clip(probs, _MIN_PROB, _MAX_PROB)), nodes.first, 1)
    return jnp.where(nodes.ancestry, logprobs[:, None, :], 0).sum(2)


def likeliest_chain(nodes: Pool, probs: Float[Array, "rows n"]) -> Bool[Array, "rows n"]:
    """Returns which nodes lie on the path that always takes the likeliest child."""
    are_siblings = nodes.parent[:, :, None] == nodes.parent[:, None, :]
    likeliest_sibling = jnp.where(are_siblings, probs[:, None, :], 0).argmax(2)
    is_likeliest = likeliest_sibling == nodes.first
    return (is_likeliest[:, None, :] | ~nodes.ancestry).all(2)


def best(nodes: Pool, odds: Float[Array, "rows n"], size: int) -> tuple[Draft, Float[Array, "rows size"], Array]:
    """Returns the `size` likeliest nodes, each one's acceptance probability, and its place in the pool."""
    probs = normalize(odds, nodes.parent)
    scores = jnp.where(odds > 0, path_logprobs(nodes, probs), -jnp.inf)
    scores = jnp.pad(scores, ((0, 0), (0, max(0, size - scores.shape[1]))), constant_values=-jnp.inf)
    score, place = jax.lax.top_k(scores, size)
    tokens, path, parent, probs = (
        jnp.take_along_axis(field, place, 1, mode="clip") for field in (nodes.tokens, nodes.path, nodes.parent, probs)
    )
    parents = jnp.where(parent == 0, -1, (parent[:, :, None] == path[:, None, :]).argmax(2))
    return Draft(tokens, probs, (score > -jnp.inf).sum(1), parents), jnp.exp(score), place


def _describe(draft: Draft) -> tuple[Array, ...]:
    """Returns one draft's tokens, paths, parents' paths, odds and ancestry."""
    tree = Tree.of(draft)
    present = jnp.arange(draft.tokens.shape[1])[None, :] < draft.count[:, None]
    ancestry = tree.ancestry[:, 1:, 1:]
    steps = path_steps(draft.tokens, tree.depths[:, 1:])
    path = jnp.where(ancestry, steps[:, None, :], 0).sum(2, dtype=jnp.uint32)
    probs = jnp.where(present, jnp.clip(jnp.nan_to_num(draft.probs.astype(jnp.float32)), 1e-6, 1), 0)
    return draft.tokens, path, path - steps, odds_of(probs, path - steps), ancestry
