"""An output projection whose logits are scaled or capped, or which has adapters or a shortlist for drafters."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sdjax.ops.linear import Matrix
from sdjax.ops.low_rank import LowRank
from sdjax.ops.shortlist import Shortlist


class Unembedding(struct.PyTreeNode, Matrix):
    """A matrix whose rows are scaled, and whose product is then capped."""

    matrix: Matrix
    scale: float = struct.field(pytree_node=False)
    cap: float | None = struct.field(pytree_node=False)
    shortlist: Shortlist | None = None  # Its rows are those of `matrix`, before the scale.
    adapters: LowRank | None = None  # Their slots are those of the requests, until `for_rows` gives each row its own.

    @classmethod
    def of(cls, matrix: Matrix, scale: float, cap: float | None, shortlist: Shortlist | None = None) -> Matrix:
        """Returns the matrix with this scale, cap and shortlist, which replace any that it has."""
        if isinstance(matrix, Unembedding):
            matrix = matrix.matrix
        return cls(matrix, scale, cap, shortlist) if scale != 1 or cap or shortlist else matrix

    def apply(self, x: Array, live: Array | None = None) -> Array:
        logits = self.matrix.apply(x, live)
        if self.adapters:
            logits += self.adapters.terms(x, [logits.shape[1]])[0]
        return capped(logits * self.scale, self.cap)

    def take(self, rows: Array) -> Array:
        return self.matrix.take(rows).astype(jnp.float32) * self.scale

    def dense(self) -> Array:
        return self.matrix.dense().astype(jnp.float32) * self.scale


def with_adapters(head: Matrix, adapters: LowRank) -> Matrix:
    """Returns the head under these adapters, which have a slot for each request. Only `for_rows` can use it."""
    return (head if isinstance(head, Unembedding) else Unembedding(head, 1, None)).replace(adapters=adapters)


def for_rows(head: Matrix, request: Array) -> Matrix:
    """Returns the head for hidden states that belong to these requests."""
    if not isinstance(head, Unembedding) or head.adapters is None:
        return head
    return head.replace(adapters=head.adapters.replace(slot=head.adapters.slot[request]))


def capped(logits: Array, cap: float | None) -> Array:
    """Returns cap * tanh(logits / cap), or with no cap the logits."""
    return cap * jnp.tanh(logits / cap) if cap else logits
