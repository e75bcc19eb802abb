"""One byte for each weight, with a scale for the tensor, for each row or for each tile. Qwen publishes FP8 so."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from sdjax._utils.checks import check_int
from sdjax.models.loading.formats.scheme import Module, Reader, Scheme, group_size, head_or_any_in, integer_blocks
from sdjax.ops.quant.block_weights import Blocks

METHODS = ("fp8", "fbgemm_fp8", "mxfp8")
MX_GROUP = 32


@dataclasses.dataclass(frozen=True)
class ScaledBytes:
    """Reads bytes with a scale for each tile of so many rows and inputs.

    With None for its rows, the count of scales says whether a tile has one row or all.
    """

    tile_rows: int | None = None
    group: int | None = None
    is_float: bool = True
    is_symmetric: bool = True

    def __call__(self, module: Module) -> Blocks:
        whole = (module.outputs, module.inputs)
        values = module.float8_bits("weight", whole) if self.is_float else module.read("weight", whole, ("I8",))
        # In spite of its name, weight_scale_inv multiplies the weight too.
        scales_name = "weight_scale_inv" if module.size("weight_scale_inv") else "weight_scale"
        tile_rows = self.tile_rows or (module.outputs if module.size(scales_name) == 1 else 1)
        group, groups = module.groups(self.group)
        shape = (-(-module.outputs // tile_rows), groups)
        tile_of_row = np.arange(module.outputs) // tile_rows
        scales = module.scales(scales_name, shape)[tile_of_row]
        if self.is_float:
            return Blocks.pack("fp8", values, group=group, scales=scales)
        zero_points = None
        if not self.is_symmetric:
            zero_points = _unsigned(module.read("weight_zero_point", shape, ("I8",)))[tile_of_row]
        return integer_blocks(_unsigned(values), 8, zero_points, group=group, scales=scales)


@dataclasses.dataclass(frozen=True)
class Mxfp8:
    """Reads e4m3 with a power of two for each 32 inputs. The file has its exponent, which is that of a bfloat16."""

    def __call__(self, module: Module) -> Blocks:
        values = module.float8_bits("weight", (module.outputs, module.inputs))
        name = "weight_scale_inv" if module.size("weight_scale_inv") else "weight_scale"
        exponents = module.read(name, (module.outputs, module.groups(MX_GROUP)[1]), ("U8",))
        if exponents.max() == 0xFF:
            raise ValueError(f"{module.name}.{name} has values that are not finite")
        scales = (exponents.astype(np.uint16) << 7).view(jnp.bfloat16)
        return Blocks.pack("fp8", values, group=MX_GROUP, scales=scales)


def in_tiles(tile: Any, **settings: bool) -> ScaledBytes:
    if not isinstance(tile, list) or len(tile) != 2:
        raise ValueError(f"a block of weights must be given as [rows, columns], not {tile!r}")
    return ScaledBytes(check_int("the rows of a block", tile[0], 1), group_size(tile[1]), **settings)


def read_scheme(config: dict[str, Any]) -> Scheme:
    if config.get("fmt", "e4m3") != "e4m3":
        raise ValueError(f"fmt={config['fmt']!r} is not supported; only e4m3 is")
    tile = config.get("weight_block_size")
    reader: Reader = in_tiles(tile) if tile else ScaledBytes()
    if str(config.get("quant_method")).lower() == "mxfp8":
        reader = Mxfp8()
    return Scheme(lambda _: reader, head_or_any_in(config, "modules_to_not_convert", "ignored_layers"))


def _unsigned(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint8) ^ 128
