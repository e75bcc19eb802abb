"""LoRA's term, for a batch in which each token has an adapter of its own, or none."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.ops.backend import Backend, precision
from sdjax.ops.cpu import native


class LowRank(struct.PyTreeNode):
    """The adapters of one fused projection.

    In XLA each token goes through every slot, and keeps its own. At LoRA's ranks that makes two small dense products,
    with no gather and no sort. The CPU's kernel reads only the token's own slot.
    """

    down: Float[Array, "parts slots rank inputs"]
    up: Float[Array, "slots rank outputs"]  # It holds each adapter's scale.
    slot: Int[Array, " tokens"]  # The base model is -1.
    backend: Backend = struct.field(pytree_node=False)

    def terms(self, x: Float[Array, "tokens inputs"], widths: Sequence[int]) -> list[Array]:
        """Returns what is added to each part, in float32. For a token of the base model that is exactly zero."""
        cuts = np.cumsum(widths)[:-1]
        if self.backend.fixes_order:
            kernel = native.kernel("low_rank", self.backend.kernels, (len(x), sum(widths)))
            return jnp.split(kernel(x, self.down, self.up, self.slot, widths=np.array(widths, np.int64)), cuts, axis=1)
        dtype = self.down.dtype
        settings = {"precision": precision(dtype), "preferred_element_type": jnp.float32}
        low = jnp.einsum("ti,psri->tpsr", x.astype(dtype), self.down, **settings)
        is_own = self.slot[:, None] == jnp.arange(len(self.up))[None, :]
        low = jnp.where(is_own[:, None, :, None], low, 0).astype(dtype)
        ups = jnp.split(self.up, cuts, axis=2)
        return [jnp.einsum("tsr,sro->to", low[:, part], up, **settings) for part, up in enumerate(ups)]
