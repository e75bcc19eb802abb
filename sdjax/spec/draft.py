"""A draft is a tree of tokens under the last committed token, its root. A chain is the tree with no branches."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.ops.layout import MASK_BITS, pack_bits, unpack_bits
from sdjax.platform.control import short_loop

MAX_NODES = MASK_BITS - 1  # the root takes one bit of the attention mask
# Row i has only bit i set. It is a constant, so that no kernel has to make it.
_OWN_BITS = np.packbits(np.eye(MASK_BITS, dtype=bool), axis=1, bitorder="little").view("<i4")


class Draft(struct.PyTreeNode):
    """The tokens that a proposer guesses for each request, as in `Draft(tokens, probs, count)` for chains.

    Parents come before their children, so the first n nodes are a tree for any n: put the likeliest first.
    """

    tokens: Int[Array, "rows nodes"]
    probs: Float[Array, "rows nodes"]  # the estimated chance that a node is accepted, given that its parent is
    count: Int[Array, " rows"]  # how many of the nodes are proposed
    parents: Int[Array, "rows nodes"] | None = None  # -1 is the root. None is a chain, whose cache needs no tidying.
    # For the standard rejection sampler: what each token was drawn from, with noise independent of the target's.
    distributions: Float[Array, "rows nodes vocab"] | None = None
    # For block verification: that noise is also independent of earlier drafts' at the same positions.
    has_fresh_noise: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def empty(cls, rows: int, nodes: int, branches: bool) -> "Draft":
        zeros = jnp.zeros((rows, nodes), jnp.int32)
        return cls(zeros, zeros.astype(jnp.float32), jnp.zeros(rows, jnp.int32), zeros if branches else None)


class Tree(struct.PyTreeNode):
    """A draft's shape. The root has logits too, so here it is node 0, and draft token i is node i + 1.

    In shapes, `nodes` counts a draft's tokens, and `tree` is one more.
    """

    parents: Int[Array, "rows tree"]  # the root is its own parent
    bits: Int[Array, "rows tree 2"]  # bit j: node j is this node or an ancestor of it

    @classmethod
    def of(cls, draft: Draft) -> "Tree":
        rows, size = len(draft.tokens), draft.tokens.shape[1] + 1
        node = jnp.broadcast_to(jnp.arange(size), (rows, size))
        before = jnp.maximum(node - 1, 0)
        if draft.parents is None:
            return cls(before, jnp.broadcast_to(_OWN_BITS[:size].cumsum(0, dtype=np.int32), (rows, size, 2)))
        parents = jnp.clip(jnp.pad(draft.parents + 1, ((0, 0), (1, 0))), 0, before)

        # Each round adds the ancestors of the farthest known ancestor, which doubles how far up a node's bits reach.
        def double_reach(_: Array, reach: tuple[Array, Array]) -> tuple[Array, Array]:
            bits, far = reach
            return bits | _along_nodes(bits, far[..., None]), _along_nodes(far, far)

        own = jnp.broadcast_to(_OWN_BITS[:size], (rows, size, 2))
        bits, _ = short_loop(0, (size - 1).bit_length(), double_reach, (own, parents))
        return cls(parents, bits)

    @property
    def depths(self) -> Int[Array, "rows tree"]:
        return jax.lax.population_count(self.bits).sum(-1) - 1

    @property
    def ancestry(self) -> Bool[Array, "rows tree tree"]:
        """Entry [r, i, j] says that node j is node i or an ancestor of it."""
        return unpack_bits(self.bits, self.parents.shape[1])

    def holds_from_root(self, flags: Bool[Array, "rows tree"]) -> Bool[Array, "rows tree"]:
        """Returns whether a node and all its ancestors have their flag set."""
        unflagged_on_path = self.bits & ~pack_bits(flags)[:, None]
        return (unflagged_on_path == 0).all(-1)

    def paths(self, row: Int[Array, " n"], end: Int[Array, " n"]) -> Int[Array, "n tree"]:
        """Returns the path from the root to each `end`: its node at each depth, then zeros."""
        size = self.parents.shape[1]
        is_on_path = unpack_bits(self.bits.at[row, end].get(mode="clip"), size)
        depth = jnp.where(is_on_path, self.depths[row], size)
        node = jnp.arange(size)
        return jnp.where(depth[:, None, :] == node[None, :, None], node[None, None, :], 0).sum(2)


def _along_nodes(values: Array, nodes: Array) -> Array:
    return jnp.take_along_axis(values, nodes, 1, mode="promise_in_bounds")
