"""The tokens that a grammar allows after each node of a draft. The host works them out."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from sdjax.platform.control import only_if


class Masks(NamedTuple):
    bits: UInt32[Array, "masks words"]  # a bit for each token
    first: Int[Array, " rows"]  # the mask of each request's root, which those of its nodes follow; -1 if it has none

    def apply(self, logits: Float[Array, "n vocab"], row: Int[Array, " n"], node: Int[Array, " n"]) -> Array:
        """Returns the logits after each row's node, with -inf for the tokens that its mask rules out."""

        def masked(logits: Array) -> Array:
            first = self.first[row]
            words = self.bits.at[first + node].get(mode="clip")
            allowed = (words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[None, None, :]) & 1 == 1
            free = (first < 0)[:, None]
            return jnp.where(free | allowed.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)

        return only_if((self.first >= 0).any(), masked, logits)
