"""The residual stream and its RMS norm."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from sdjax.ops.dispatch import Backend, operation

_NO_KERNELS = Backend("cpu", "reference")


def rms_norm(
    x: Float[Array, "*batch size"],
    weight: Array | None,
    eps: float,
    backend: Backend | None = None,
    bias: Array | None = None,
) -> Float[Array, "*batch size"]:
    """Returns the RMS norm of x, in its own type.

    A target's layers give their backend. Without one, the rounding may depend on the batch.
    """
    y = normalize(x.astype(jnp.float32), weight, eps, backend or _NO_KERNELS)
    return (y if bias is None else y + jnp.broadcast_to(bias, x.shape)).astype(x.dtype)


def with_offset(weight: Array, offset: float) -> Array:
    """Returns a norm's factors. Some families store them less 1."""
    return weight.astype(jnp.float32) + offset if offset else weight


@operation
def normalize(x: Array, weight: Array | None, eps: float, backend: Backend) -> Array:
    """Divides each row of float32 by its root mean square, and multiplies it by the weight."""
    y = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
    return y if weight is None else y * jnp.broadcast_to(weight, x.shape)


@operation
def add_and_norm(
    x: Array, update: Array, weight: Array, offset: float, eps: float, backend: Backend
) -> Sequence[Array]:
    """Returns x plus the terms of `update`, and the RMS norm of that sum."""
    total = Residual(x, update, backend).total()
    return total, rms_norm(total, with_offset(weight, offset), eps)


class Residual(struct.PyTreeNode):
    """The residual stream, with its last update not yet added: the next norm adds it, in the same kernel."""

    x: Float[Array, "tokens size"]
    update: Float[Array, "terms tokens size"]  # It is the sum of these, which are in float32 as a product leaves them.
    backend: Backend = struct.field(pytree_node=False)

    @classmethod
    def start(cls, x: Float[Array, "tokens size"], backend: Backend) -> "Residual":
        """Returns a stream with no update pending."""
        return cls(x, jnp.zeros((1, *x.shape), jnp.float32), backend)

    def total(self) -> Float[Array, "tokens size"]:
        """Returns the stream with its update added."""
        return self.x + self.update.sum(0).astype(self.x.dtype)

    def total_and_norm(self, weight: Array, eps: float, offset: float = 0.0) -> tuple[Array, Array]:
        """Returns `total`, and the RMS norm of that."""
        total, normed = add_and_norm(self.x, self.update, weight, offset, eps, self.backend)
        return total, normed
