"""The token at a position is the argmax of the processed logits plus that position's Gumbel noise.

The target and its drafter both call `draw`, so they tend to pick the same token.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

from sdjax.sampling import filters, noise


class Sampling(struct.PyTreeNode):
    """Each row's sampling values."""

    key: UInt32[Array, "rows 2"]
    temperature: Float[Array, " rows"]  # 0 is greedy
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    filtered: bool = struct.field(pytree_node=False, default=True)  # False leaves top-k and top-p out of the program

    def take(self, rows: Int[Array, " n"]) -> "Sampling":
        return jax.tree.map(lambda values: values[rows], self)


def process(logits: Float[Array, "rows vocab"], sampling: Sampling) -> Float[Array, "rows vocab"]:
    """The logits of the distribution that is sampled from, with the largest at 0. Greedy rows keep their scale."""
    temperature = jnp.where(sampling.temperature > 0, sampling.temperature, 1)
    logits = (logits - logits.max(1, keepdims=True)) / temperature[:, None]  # shifted first, so nothing overflows
    if sampling.filtered:
        logits = filters.top_p(filters.top_k(logits, sampling.top_k), sampling.top_p)
    return logits


def perturb(processed: Float[Array, "rows vocab"], sampling: Sampling, positions: Int[Array, " rows"]) -> Array:
    """Scores whose argmax is the sample. A drafter ranks a node's children by them."""
    gumbel = noise.gumbel(sampling.key, positions, jnp.arange(processed.shape[1]))
    return processed + jnp.where(sampling.temperature[:, None] > 0, gumbel, 0)


def draw(
    processed: Float[Array, "rows vocab"], sampling: Sampling, positions: Int[Array, " rows"]
) -> Int[Array, " rows"]:
    return jnp.argmax(perturb(processed, sampling, positions), axis=1).astype(jnp.int32)
