"""MXFP4: four-bit floats, with a power of two for each 32. The method of that name is gpt-oss's, for its experts."""

import dataclasses
from typing import Any

import numpy as np

from sdjax.models.loading.formats.scheme import Module, Scheme
from sdjax.ops.quant.block_weights import BLOCK, Blocks

METHODS = ("mxfp4", "gpt_oss_mxfp4")
MXFP4_GROUP = BLOCK
_AT_ONCE = 2**14  # This many blocks are rearranged at a time, within the processor's caches.
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


@dataclasses.dataclass(frozen=True)
class Mxfp4:
    """Reads a linear layer, whose codes are under this name."""

    codes_name: str

    def __call__(self, module: Module) -> Blocks:
        groups = groups_in_row(module.name, module.inputs)
        pairs = module.read(self.codes_name, (module.outputs, module.inputs // 2), ("U8",))
        return mxfp4_blocks(
            f"{module.name}.weight_scale", pairs, module.exponents("weight_scale", (module.outputs, groups))
        )


def read_scheme(config: dict[str, Any]) -> Scheme:
    """Returns the scheme, which serves only where there are no tensors. Stored experts are stacked, and say it all."""
    return Scheme(lambda module: Mxfp4("weight") if ".experts." in module else None, lambda module: False)


def groups_in_row(name: str, inputs: int) -> int:
    if inputs % MXFP4_GROUP:
        raise ValueError(f"{name} has {inputs} inputs, but MXFP4 needs a multiple of {MXFP4_GROUP}")
    return inputs // MXFP4_GROUP


def mxfp4_blocks(name: str, pairs: np.ndarray, exponents: np.ndarray) -> Blocks:
    """Builds a weight from bytes that each hold two neighbouring codes, the first in the low bits.

    `name` is that of the exponents' tensor.
    """
    if exponents.max() == 0xFF:
        raise ValueError(f"{name} has values that are not finite")
    codes = _halves_together(pairs).reshape(*exponents.shape[:-1], -1)
    return Blocks("fp4", 2 * codes.shape[-1], MXFP4_GROUP, codes, exponents, has_exponents=True)


def _halves_together(pairs: np.ndarray) -> np.ndarray:
    """Returns the codes in the order of `Blocks`, where a block's byte i has its inputs i and i + 16."""
    halves = np.require(pairs, requirements="C").reshape(-1, BLOCK // 2).view(np.uint64)
    codes = np.empty(pairs.size // 2, "<u2")
    for start in range(0, len(halves), _AT_ONCE):
        first, second = halves[start : start + _AT_ONCE].T
        even = (first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4).view(np.uint8)
        odd = (first >> 4 & _LOW_NIBBLES | second & ~_LOW_NIBBLES).view(np.uint8)
        codes[8 * start : 8 * start + len(even)] = even | odd.astype(np.uint16) << 8
    return codes.view(np.uint8)
