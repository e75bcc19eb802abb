"""Queries, keys and values on their way from a layer's first product to its attention."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from sdjax.ops.dispatch import AXIS, WHOLE
from sdjax.ops.norm import rms_norm


class Heads(struct.PyTreeNode):
    """The product as it comes, with all that is still to be applied to it, so that one kernel can do the rest."""

    parts: tuple[Array, ...]  # Queries, and keys and values if it has any, as float32 [terms, tokens, heads * size].
    biases: tuple[Array, ...]  # There is one for each part, or none.
    norms: tuple[Array, ...]  # The weights of the queries' norm and the keys', or none.
    angles: Float[Array, "2 tokens 1 half"]
    eps: float = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)  # Finished heads have this type.
    query_scale: float = struct.field(pytree_node=False, default=1.0)
    value_norm: bool = struct.field(pytree_node=False, default=False)  # That norm has no weight.

    @property
    def has_keys(self) -> bool:
        return len(self.parts) > 1

    def finished(self) -> tuple[Array, Array, Array]:
        """Returns the queries, keys and values with all applied, each as [tokens, heads, size]."""
        values = self._summed(2)
        if self.value_norm:
            values = rms_norm(values, None, self.eps)
        return self.queries(), rotate(self._normed(1), self.angles), values

    def queries(self) -> Array:
        """Returns the finished queries. Rope is linear, so its angles can carry their scale."""
        return rotate(self._normed(0), self.angles if self.query_scale == 1 else self.angles * self.query_scale)

    def partitions(self) -> "Heads":
        """Returns how each array lies on a mesh."""
        by_head = PartitionSpec(None, None, AXIS)
        return self.replace(parts=by_head, biases=PartitionSpec(AXIS), norms=WHOLE, angles=WHOLE)

    def _summed(self, index: int) -> Array:
        part = self.parts[index].sum(0)
        if self.biases:
            part += self.biases[index][None, :]
        return part.astype(self.dtype).reshape(len(part), -1, 2 * self.angles.shape[-1])

    def _normed(self, index: int) -> Array:
        part = self._summed(index)
        return rms_norm(part, self.norms[index], self.eps) if self.norms else part


def rotate(x: Float[Array, "tokens heads size"], angles: Array) -> Float[Array, "tokens heads size"]:
    """Applies rope, which turns dimension i of a head together with i + size / 2."""
    cos, sin = angles
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
