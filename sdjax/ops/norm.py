"""The residual stream and its RMS norm."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from sdjax.ops.backend import WHOLE, Backend
from sdjax.ops.cpu import native


def rms_norm(
    x: Float[Array, "*batch size"],
    weight: Array | None,
    eps: float,
    backend: Backend | None = None,
    bias: Array | None = None,
) -> Float[Array, "*batch size"]:
    """A target's layers give their backend. Without one, the rounding may depend on the batch."""
    wide = x.astype(jnp.float32)
    if backend and backend.fixes_order:
        factors = jnp.zeros(0) if weight is None else weight
        y = native.kernel("norm", backend.kernels, x.shape)(wide, factors, eps=np.float32(eps))
    else:
        y = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
        y = y if weight is None else y * jnp.broadcast_to(weight, x.shape)
    return (y if bias is None else y + jnp.broadcast_to(bias, x.shape)).astype(x.dtype)


class Residual(struct.PyTreeNode):
    """The residual stream, with its last update not yet added: the next norm adds it, in the same kernel."""

    x: Float[Array, "tokens size"]
    update: Float[Array, "terms tokens size"]  # It is the sum of these, which are in float32 as a product leaves them.
    backend: Backend = struct.field(pytree_node=False)

    @classmethod
    def start(cls, x: Float[Array, "tokens size"], backend: Backend) -> "Residual":
        return cls(x, jnp.zeros((1, *x.shape), jnp.float32), backend)

    def total(self) -> Float[Array, "tokens size"]:
        return self.x + self.update.sum(0).astype(self.x.dtype)

    def total_and_norm(self, weight: Array, eps: float) -> tuple[Array, Array]:
        if self.backend.fixes_order:
            kernel = native.kernel("add_and_norm", self.backend.kernels, self.x.shape, self.x.shape)
            total, normed = kernel(self.x, self.update.sum(0), weight, eps=np.float32(eps))
            return total, normed
        if self.backend.kernels != "triton":
            total = self.total()
            return total, rms_norm(total, weight, eps)
        from sdjax.ops.triton.norm import add_and_norm

        def fused(x: Array, update: Array, weight: Array) -> list[Array]:
            return add_and_norm(x, update, weight, eps, self.backend)

        total, normed = self.backend.on_each_device(fused, WHOLE, WHOLE)(self.x, self.update, weight)
        return total, normed
