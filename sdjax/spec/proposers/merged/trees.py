"""Several drafts as one tree with no duplicates. A node is known by a hash of its path."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from sdjax.sampling.noise import mix
from sdjax.spec.draft import Draft, Tree

_SURE = 1 - 1e-3  # no node is certain, so a child always ranks below its parent
_LEAST = 1e-30


class Pool(NamedTuple):
    """The nodes of all the drafts, side by side. Of those with the same path, the first stands for the rest."""

    tokens: Int[Array, "rows n"]
    path: UInt32[Array, "rows n"]
    parent: UInt32[Array, "rows n"]  # its path; the root's is 0
    # Each draft's estimate that the target picks this node, divided by its estimate that it picks no sibling either.
    odds: Float[Array, "rows n drafts"]
    first: Int[Array, "rows n"]
    ancestry: Bool[Array, "rows n n"]


def path_steps(tokens: Int[Array, "rows n"], depths: Int[Array, "#rows n"]) -> UInt32[Array, "rows n"]:
    """A path's hash is the sum of these. Two paths that collide would only make a worse draft."""
    return mix((tokens * 64 + depths).astype(jnp.uint32) + jnp.uint32(0x9E3779B9))


def pool(drafts: Sequence[Draft]) -> Pool:
    """`odds` is zero for a draft that lacks the path, and for a node that another stands for."""
    tokens, paths, parent, odds, ancestries = zip(*map(_describe, drafts), strict=True)
    path, blocks = jnp.concatenate(paths, 1), jax.vmap(jax.scipy.linalg.block_diag)
    own = blocks(*(part[:, :, None] for part in odds))
    same = (path[:, :, None] == path[:, None, :]) & (own.sum(2) > 0)[:, None, :]
    first = same.argmax(2)
    stands = same.any(2) & (first == jnp.arange(path.shape[1])[None, :])
    gathered = jnp.where((same & stands[:, :, None])[..., None], own[:, None], 0).sum(2)
    return Pool(jnp.concatenate(tokens, 1), path, jnp.concatenate(parent, 1), gathered, first, blocks(*ancestries))


def normalize(odds: Float[Array, "rows n"], parent: Array) -> Float[Array, "rows n"]:
    """Each node's chance, given its parent. At most one of a node's children is accepted."""
    return odds / (1 + _with_siblings(odds, parent))


def path_logprobs(nodes: Pool, probs: Float[Array, "rows n"]) -> Float[Array, "rows n"]:
    """Takes each node's chance given its parent, and returns the log of its chance given only the root."""
    logprobs = jnp.take_along_axis(jnp.log(jnp.clip(probs, _LEAST, _SURE)), nodes.first, 1)
    return jnp.where(nodes.ancestry, logprobs[:, None, :], 0).sum(2)


def best(nodes: Pool, odds: Float[Array, "rows n"], size: int) -> tuple[Draft, Float[Array, "rows size"], Array]:
    """The `size` likeliest nodes, each one's chance of being accepted, and its place in the pool."""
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
    tree, present = Tree.of(draft), jnp.arange(draft.tokens.shape[1])[None, :] < draft.count[:, None]
    ancestry, steps = tree.ancestry[:, 1:, 1:], path_steps(draft.tokens, tree.depths[:, 1:])
    path = jnp.where(ancestry, steps[:, None, :], 0).sum(2, dtype=jnp.uint32)
    probs = jnp.where(present, jnp.clip(jnp.nan_to_num(draft.probs.astype(jnp.float32)), 1e-6, 1), 0)
    odds = probs / jnp.maximum(1 - _with_siblings(probs, path - steps), 1 - _SURE)
    return draft.tokens, path, path - steps, odds, ancestry


def _with_siblings(values: Array, parent: Array) -> Array:
    return jnp.where(parent[:, :, None] == parent[:, None, :], values[:, None, :], 0).sum(2)
