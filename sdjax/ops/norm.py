"""The residual stream and its RMS norm."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from sdjax.ops.backend import WHOLE, Backend


def rms_norm(
    x: Float[Array, "*batch size"], weight: Array | None, eps: float, bias: Array | None = None
) -> Float[Array, "*batch size"]:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    y = wide * scale if weight is None else wide * scale * jnp.broadcast_to(weight, x.shape)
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
        if self.backend.kernels != "triton":
            total = self.total()
            return total, rms_norm(total, weight, eps)
        from sdjax.ops.gpu_kernels.norm import add_and_norm

        def fused(x: Array, update: Array, weight: Array) -> list[Array]:
            return add_and_norm(x, update, weight, eps, self.backend)

        total, normed = self.backend.on_each_device(fused, WHOLE, WHOLE)(self.x, self.update, weight)
        return total, normed
