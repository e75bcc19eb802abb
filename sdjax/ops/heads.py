"""Queries, keys and values on their way from a layer's first product to its attention."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from sdjax.ops.backend import AXIS, WHOLE
from sdjax.ops.norm import rms_norm


class Heads(struct.PyTreeNode):
    """The product as it comes, with all that is still to be applied to it, so that one kernel can do the rest."""

    parts: tuple[Array, ...]  # Queries, keys and values, each as float32 terms: [terms, tokens, heads * size].
    biases: tuple[Array, ...]  # There is one for each part, or none.
    norms: tuple[Array, ...]  # The weights of the queries' norm and the keys', or none.
    angles: Float[Array, "2 tokens 1 half"]
    eps: float = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)  # Finished heads have this type.

    def finished(self) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each [tokens, heads, size]."""
        parts, size = tuple(part.sum(0) for part in self.parts), 2 * self.angles.shape[-1]
        if self.biases:
            parts = tuple(part + bias[None, :] for part, bias in zip(parts, self.biases, strict=True))
        q, k, v = (part.astype(self.dtype).reshape(len(part), -1, size) for part in parts)
        if self.norms:
            q, k = rms_norm(q, self.norms[0], self.eps), rms_norm(k, self.norms[1], self.eps)
        return rotate(q, self.angles), rotate(k, self.angles), v

    def partitions(self) -> "Heads":
        """How each array lies on a mesh."""
        return self.replace(
            parts=PartitionSpec(None, None, AXIS), biases=PartitionSpec(AXIS), norms=WHOLE, angles=WHOLE
        )


def rotate(x: Float[Array, "tokens heads size"], angles: Array) -> Float[Array, "tokens heads size"]:
    (cos, sin), (a, b) = angles, jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
