"""The files of llm-compressor: FP8, int8, packed integers, NVFP4 and MXFP4, in groups of modules."""

import dataclasses
import re
from typing import Any

from sdjax.models.loading.formats.fp8 import MX_GROUP, Mxfp8, ScaledBytes, in_tiles
from sdjax.models.loading.formats.modelopt import NVFP4_GROUP, Nvfp4
from sdjax.models.loading.formats.mxfp4 import MXFP4_GROUP, Mxfp4
from sdjax.models.loading.formats.scheme import Module, Reader, Scheme, fields_of, group_size, integer_blocks, names_in
from sdjax.ops.quant.block_weights import Blocks

METHODS = ("compressed-tensors", "compressed_tensors")
_BYTE_FORMATS = ("float-quantized", "int-quantized", "naive-quantized")


@dataclasses.dataclass(frozen=True)
class PackedIntegers:
    """Reads integer codes that are packed along the inputs, with zero points packed along the outputs."""

    bits: int
    group: int | None
    is_symmetric: bool
    has_act_order: bool = False

    def __call__(self, module: Module) -> Blocks:
        outputs, inputs, per_word = module.outputs, module.inputs, 32 // self.bits
        if module.size("weight_shape"):
            stated = tuple(module.read("weight_shape", (2,), ("I64", "I32")).tolist())
            if stated != (outputs, inputs):
                raise ValueError(f"{module.name}.weight_shape is {stated}, but config.json implies {outputs, inputs}")
        words = module.read("weight_packed", (outputs, -(-inputs // per_word)))
        group, groups = module.groups(self.group)
        scales = module.scales("weight_scale", (outputs, groups))
        zero_points = None
        if not self.is_symmetric:
            packed = module.read("weight_zero_point", (-(-outputs // per_word), groups))
            zero_points = fields_of(packed.T, self.bits).T[:outputs]
        codes = fields_of(words, self.bits)[:, :inputs]
        is_ordered = self.has_act_order or module.size("weight_g_idx")
        order = module.input_order("weight_g_idx", group) if is_ordered else None
        return integer_blocks(codes, self.bits, zero_points, order, group=group, scales=scales)


def read_scheme(config: dict[str, Any]) -> Scheme:
    if config.get("transform_config"):
        raise ValueError("transform_config, which rotates the weights, is not supported")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise ValueError(f"the sparse format {sparsity!r} is not supported")
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    targets = [
        (target, _reader(group["weights"], group.get("format") or config.get("format")))
        for group in groups
        for target in names_in(group, "targets")
    ]
    ignored = names_in(config, "ignore")
    for target in [*ignored, *dict(targets)]:
        _names(target, "")  # This refuses a bad pattern.

    def reader_for(module: str) -> Reader | None:
        """Returns the reader for the module's own name, or else for a pattern, or else for its class."""
        by_name = sorted(targets, key=lambda pair: pair[0].startswith("re:"))
        kind = "Embedding" if "embed_tokens" in module else "Linear"
        found = [reader for target, reader in by_name if _names(target, module)]
        return next(iter(found + [reader for target, reader in targets if target == kind]), None)

    return Scheme(reader_for, lambda module: any(_names(target, module) for target in ignored))


def _names(target: str, module: str) -> bool:
    return bool(re.match(target.removeprefix("re:"), module)) if target.startswith("re:") else target == module


def _reader(weights: dict[str, Any], form: str | None) -> Reader:
    has_act_order = weights.get("actorder") in (True, "group", "dynamic")  # The other kinds leave the groups whole.
    if has_act_order and form != "pack-quantized":
        raise ValueError(f"act-order by groups is supported only in the format 'pack-quantized', not {form!r}")
    is_float, bits = weights.get("type") == "float", weights.get("num_bits")
    is_symmetric, strategy = weights.get("symmetric", True), weights.get("strategy")
    group = group_size(weights.get("group_size"))
    if form == "nvfp4-pack-quantized" and group == NVFP4_GROUP:
        return Nvfp4("weight_packed", "weight_global_scale", global_divides=True)
    if form == "mxfp4-pack-quantized" and group == MXFP4_GROUP and is_symmetric:
        return Mxfp4("weight_packed")
    if form == "pack-quantized" and bits in (4, 8) and not is_float and strategy not in ("tensor", "block"):
        return PackedIntegers(bits, group, is_symmetric, has_act_order and bool(group))
    if form == "mxfp8-quantized" and group == MX_GROUP and is_symmetric:
        return Mxfp8()
    if form in _BYTE_FORMATS and (bits == 8 or not is_float) and strategy != "tensor_group":
        if strategy == "block":
            return in_tiles(weights.get("block_structure"), is_float=is_float, is_symmetric=is_symmetric)
        return ScaledBytes(None, group, is_float, is_symmetric)
    kind = f"{'float' if is_float else 'int'}{bits}"
    raise ValueError(f"the format {form!r} with {kind} weights and the strategy {strategy!r} is not supported")
