"""An output projection whose logits are scaled or capped."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sdjax.ops.linear import Matrix


class Unembedding(struct.PyTreeNode, Matrix):
    """A matrix whose rows are scaled, and whose product is then capped."""

    matrix: Matrix
    scale: float = struct.field(pytree_node=False)
    cap: float | None = struct.field(pytree_node=False)

    @classmethod
    def of(cls, matrix: Matrix, scale: float, cap: float | None) -> Matrix:
        """Returns the matrix with this scale and cap, which replace any that it has."""
        if isinstance(matrix, Unembedding):
            matrix = matrix.matrix
        return cls(matrix, scale, cap) if scale != 1 or cap else matrix

    def apply(self, x: Array, live: Array | None = None) -> Array:
        return capped(self.matrix.apply(x, live) * self.scale, self.cap)

    def take(self, rows: Array) -> Array:
        return self.matrix.take(rows).astype(jnp.float32) * self.scale

    def dense(self) -> Array:
        return self.matrix.dense().astype(jnp.float32) * self.scale


def capped(logits: Array, cap: float | None) -> Array:
    """Returns cap * tanh(logits / cap), or with no cap the logits."""
    return cap * jnp.tanh(logits / cap) if cap else logits
