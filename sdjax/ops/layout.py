"""What the attention kernels are told about a flat batch of tokens."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

MASK_BITS = 64
MASKED = -1e30  # An unseen position has this score. It is finite, so that a row which sees nothing yields no NaN.


class Layout(NamedTuple):
    """Says what each token sees: its sequence's cache indices [low, base), and base + i for each set bit i.

    A prompt token has base = index + 1 and no bits. A draft node has base = the index of its tree's root, and a bit
    for itself and each ancestor. A tile is a run of consecutive tokens of one sequence; a padding tile has count 0.
    """

    table: Int[Array, "sequences pages"]
    low: Int[Array, " tokens"]
    base: Int[Array, " tokens"]
    bits: Int[Array, "tokens 2"]
    tiles: Int[Array, "tiles 4"]  # Each is a sequence, a first token, a count, and the end of the indices to read.


def pack_bits(flags: Bool[Array, "*batch nodes"]) -> Int[Array, "*batch 2"]:
    """Packs up to 64 flags into two int32 words."""
    padding = [(0, 0)] * (flags.ndim - 1) + [(0, MASK_BITS - flags.shape[-1])]
    words = jnp.pad(flags, padding).reshape(*flags.shape[:-1], 2, 32).astype(jnp.int32)
    return (words << jnp.broadcast_to(jnp.arange(32), words.shape)).sum(-1)


def unpack_bits(bits: Int[Array, "*batch 2"], width: int) -> Array:
    """Returns the first `width` flags of `pack_bits`."""
    node = jnp.arange(width)
    return (bits[..., node // 32] >> jnp.broadcast_to(node % 32, (*bits.shape[:-1], width))) & 1 == 1
