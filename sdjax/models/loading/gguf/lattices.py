"""GGUF's types that look their weights up in a lattice, such as IQ3_S, and its ternary ones. No kernel reads those.

The `gguf` package decodes them. Each weight is then a block's factor, times its group's odd scale, times a small
integer. So plain integer codes hold them exactly, in more bits than the file has.
"""

import functools
from typing import NamedTuple

import numpy as np

from sdjax.ops.quant.block_weights import BITS, Blocks

_BLOCK = 256
_LARGEST_SCALE = 31


class Lattice(NamedTuple):
    """How the weights of one type are held."""

    encoding: str
    group: int
    unit: float  # Each weight is a whole multiple of its block's factor times this.
    is_odd: bool = False  # All its integers are odd, which saves a bit.


LATTICES = {
    "IQ3_S": Lattice("int4", 32, 1, is_odd=True),
    "IQ3_XXS": Lattice("int6", 32, 1 / 2),
    "IQ2_S": Lattice("int8", 16, 1 / 8),
    "IQ2_XS": Lattice("int8", 16, 1 / 8),
    "IQ2_XXS": Lattice("int8", 32, 1 / 8),
    "IQ1_S": Lattice("int4", 32, 1 / 8, is_odd=True),
    "IQ1_M": Lattice("int4", 16, 1 / 8, is_odd=True),
}


@functools.cache
def _scale_table() -> np.ndarray:
    """Returns, for each number that is no larger than a scale times a code, its largest divisor that a scale can be."""
    scales = range(1, _LARGEST_SCALE + 1, 2)
    return np.array([max(scale for scale in scales if number % scale == 0) for number in range(2048)])


def decode(kind: str, fields: dict[str, np.ndarray]) -> Blocks:
    """Returns rows of this type as `Blocks`. `d` has their factors, and `q` the rest of each block's bytes."""
    return _as_blocks(kind, [_ones(fields["d"]), fields["q"]], fields["d"])


def decode_iq1_m(fields: dict[str, np.ndarray]) -> Blocks:
    """Returns rows of IQ1_M, whose factor lies in the highest four bits of each of the four words `s`."""
    words = fields["s"].view(np.uint16).reshape(len(fields["s"]), -1, 4)
    shifts = np.arange(0, 16, 4, dtype=np.uint16)
    factors = np.bitwise_or.reduce(words >> 12 << shifts, axis=2).view(np.float16)
    with_ones = words & 0x0FFF | np.float16(1).view(np.uint16) >> shifts << 12
    return _as_blocks("IQ1_M", [fields["q"], with_ones.view(np.uint8)], factors)


def decode_ternary(kind: str, fields: dict[str, np.ndarray]) -> Blocks:
    """Returns rows of TQ1_0 or TQ2_0, whose weights are a block's factor times -1, 0 or 1."""
    values = _decoded(kind, [fields["q"], _ones(fields["d"])], fields["d"].shape)
    return Blocks.pack("int4", (values + 1).astype(np.uint8), group=_BLOCK, scales=fields["d"], zero=1)


def _ones(factors: np.ndarray) -> np.ndarray:
    return np.ones_like(factors).view(np.uint8)


def _decoded(kind: str, fields: list[np.ndarray], blocks: tuple[int, ...]) -> np.ndarray:
    """Has the package decode [rows, blocks] of them, given the bytes of their fields in order."""
    import gguf

    data = np.concatenate([field.reshape(*blocks, -1) for field in fields], axis=2)
    return gguf.dequantize(data.reshape(blocks[0], -1), gguf.GGMLQuantizationType[kind])


def _as_blocks(kind: str, unscaled: list[np.ndarray], block_factors: np.ndarray) -> Blocks:
    """Builds the weight from the fields of blocks in which each factor is 1, and the real factors."""
    lattice, rows = LATTICES[kind], len(block_factors)
    multiples = _decoded(kind, unscaled, block_factors.shape) / lattice.unit
    groups = multiples.astype(np.int16).reshape(rows, -1, lattice.group)
    scales = _scale_table()[np.gcd.reduce(groups, axis=2)].astype(np.int8)
    values = (groups // scales[..., None]).reshape(rows, -1)

    factors = block_factors.astype(np.float32) * lattice.unit
    common = {"group": lattice.group, "scales": scales, "super_group": _BLOCK}
    largest = 2 ** BITS[lattice.encoding] - 1
    if lattice.is_odd:
        codes = ((values + largest) // 2).astype(np.uint8)
        return Blocks.pack(
            lattice.encoding, codes, super_scales=2 * factors, mins=scales, super_mins=largest * factors, **common
        )
    middle = (largest + 1) // 2
    return Blocks.pack(
        lattice.encoding, (values + middle).astype(np.uint8), zero=middle, super_scales=factors, **common
    )
