"""LoRA's term, for a batch in which each token has an adapter of its own, or none."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.ops.dispatch import Backend, operation, precision


class LowRank(struct.PyTreeNode):
    """The adapters of one fused projection.

    In XLA each token goes through every slot, and keeps its own. At LoRA's ranks that makes two small dense products,
    with no gather and no sort. The CPU's kernel reads only the token's own slot.
    """

    down: Float[Array, "parts slots rank inputs"]
    up: Float[Array, "slots rank outputs"]  # It holds each adapter's scale.
    slot: Int[Array, " tokens"]  # The base model is -1. In the reference, a single slot stands for all tokens.
    backend: Backend = struct.field(pytree_node=False)

    def terms(self, x: Float[Array, "tokens inputs"], widths: Sequence[int]) -> list[Array]:
        return low_rank_terms(self, x, widths, self.backend)


@operation
def low_rank_terms(adapters: LowRank, x: Array, widths: Sequence[int], backend: Backend) -> list[Array]:
    """Returns what is added to each part, in float32. For a token of the base model that is exactly zero."""
    dtype = adapters.down.dtype
    settings = {"precision": precision(dtype), "preferred_element_type": jnp.float32}
    low = jnp.einsum("ti,psri->tpsr", x.astype(dtype), adapters.down, **settings)
    is_own = adapters.slot[:, None] == jnp.arange(len(adapters.up))[None, :]
    low = jnp.where(is_own[:, None, :, None], low, 0).astype(dtype)
    ups = jnp.split(adapters.up, np.cumsum(widths)[:-1], axis=2)
    return [jnp.einsum("tsr,sro->to", low[:, part], up, **settings) for part, up in enumerate(ups)]
