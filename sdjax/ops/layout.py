"""What the attention kernels are told about a flat batch of tokens."""

from typing import NamedTuple

from jaxtyping import Array, Int

MASK_BITS = 64
MASKED = -1e30  # the score of an unseen position: finite, so that a row which sees nothing yields no NaN


class Layout(NamedTuple):
    """A token sees its sequence's cache indices [low, base), and base + i for each set bit i of its 64 bits.

    A prompt token has base = index + 1 and no bits. A draft node has base = the index of its tree's root, and a bit
    for itself and each ancestor. A tile is a run of consecutive tokens of one sequence; a padding tile has count 0.
    """

    table: Int[Array, "sequences pages"]
    low: Int[Array, " tokens"]
    base: Int[Array, " tokens"]
    bits: Int[Array, "tokens 2"]
    tiles: Int[Array, "tiles 4"]  # sequence, first token, token count, end of the indices to read
