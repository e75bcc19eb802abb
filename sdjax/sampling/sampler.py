"""The token at a position is the argmax of the processed logits plus that position's Gumbel noise.

The target and its drafter both call `sample`, so they tend to pick the same token.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

from sdjax.ops.control import argmax, map_rows, only_if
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
        logits = only_if((sampling.top_k > 0).any(), lambda x: filters.top_k(x, sampling.top_k), logits)
        logits = only_if((sampling.top_p < 1).any(), lambda x: filters.top_p(x, sampling.top_p), logits)
    return logits


def perturb(processed: Float[Array, "rows vocab"], sampling: Sampling, positions: Int[Array, " rows"]) -> Array:
    """Scores whose argmax is the sample. A drafter that branches ranks a node's children by them."""
    random = sampling.temperature[:, None] > 0

    def add_noise(scores: Array) -> Array:
        return scores + jnp.where(random, noise.gumbel(sampling.key, positions, jnp.arange(scores.shape[1])), 0)

    return only_if(random.any(), add_noise, processed)


def sample(
    logits: Float[Array, "rows vocab"], sampling: Sampling, positions: Int[Array, " rows"], live: Int[Array, ""]
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """Each row's token, and its probability: NaN if the logits were not finite. Rows from `live` on are padding."""

    def pick(logits: Array, sampling: Sampling, positions: Array) -> tuple[Array, Array]:
        processed = process(logits, sampling)
        token = argmax(perturb(processed, sampling, positions))
        chosen = jnp.take_along_axis(processed, token[:, None], 1)[:, 0]
        return token, jnp.exp(chosen) / jnp.exp(processed).sum(1)

    return map_rows(pick, live, logits, sampling, positions)
