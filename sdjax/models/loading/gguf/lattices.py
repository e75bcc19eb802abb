"""GGUF's types that look their weights up in a lattice, such as IQ3_S. No kernel reads those.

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
}


@functools.cache
def _scale_table() -> np.ndarray:
    """Returns, for each number that is no larger than a scale times a code, its largest divisor that a scale can be."""
    scales = range(1, _LARGEST_SCALE + 1, 2)
    return np.array([max(scale for scale in scales if number % scale == 0) for number in range(2048)])


def decode(kind: str, fields: dict[str, np.ndarray]) -> Blocks:
    """Returns rows of this type as `Blocks`. `d` has their factors, and `q` the rest of each block's bytes."""
    import gguf

    lattice = LATTICES[kind]
    rows, blocks = fields["d"].shape
    ones = np.ones((rows, blocks, 1), np.float16).view(np.uint8)
    unscaled = np.concatenate([ones, fields["q"].reshape(rows, blocks, -1)], axis=2).reshape(rows, -1)
    multiples = gguf.dequantize(unscaled, gguf.GGMLQuantizationType[kind]) / lattice.unit
    groups = multiples.astype(np.int16).reshape(rows, -1, lattice.group)
    scales = _scale_table()[np.gcd.reduce(groups, axis=2)].astype(np.int8)
    values = (groups // scales[..., None]).reshape(rows, -1)

    factors = fields["d"].astype(np.float32) * lattice.unit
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
