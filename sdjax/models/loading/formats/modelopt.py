"""NVIDIA's Model Optimizer. Its NVFP4 has four-bit floats, a float8 scale for each 16, and one for the tensor."""

import dataclasses
import fnmatch
import re
from typing import Any

import numpy as np

from sdjax.models.loading.formats.fp8 import Mxfp8, ScaledBytes
from sdjax.models.loading.formats.mxfp4 import MXFP4_GROUP, Mxfp4
from sdjax.models.loading.formats.scheme import Module, Reader, Scheme, fields_of, group_size, names_in
from sdjax.ops.quant.block_weights import Blocks, whole_row

METHODS = ("modelopt", "modelopt_fp4", "modelopt_mixed")
NVFP4_GROUP = 16


@dataclasses.dataclass(frozen=True)
class Nvfp4:
    codes_name: str
    global_name: str
    global_divides: bool

    def __call__(self, module: Module) -> Blocks:
        outputs, inputs = module.outputs, module.inputs
        codes = fields_of(module.read(self.codes_name, (outputs, -(-inputs // 2)), ("U8",)), 4)[:, :inputs]
        group, groups = module.groups(NVFP4_GROUP)
        scales = module.float8_bits("weight_scale", (outputs, groups))
        overall = float(module.scales(self.global_name, (1,))[0])
        if self.global_divides and not overall:
            raise ValueError(f"{module.name}.{self.global_name} is zero, though it divides the weights")
        # Each row gets the tensor's scale, so that projections with different ones can be fused.
        by_row = np.full((outputs, 1), 1 / overall if self.global_divides else overall, np.float32)
        return Blocks.pack("fp4", codes, group=group, scales=scales, super_group=whole_row(inputs), super_scales=by_row)


_NVFP4 = Nvfp4("weight", "weight_scale_2", global_divides=False)
_READERS: dict[str, Reader] = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), Mxfp4("weight")),
    "FP8": ScaledBytes(),
    "W8A16_FP8": ScaledBytes(),
    "FP8_PER_CHANNEL_PER_TOKEN": ScaledBytes(),
    "FP8_PB_WO": ScaledBytes(128, 128),
    "FP8_BLOCK_SCALES": ScaledBytes(128, 128),
    "MXFP8": Mxfp8(),
    "INT8_PB_WO": ScaledBytes(1, is_float=False),  # The config has its group.
}
_WRAPPED = re.compile(r"^language_model\.model\.")  # transformers has had the two parts of this in either order.
_NEVER_READ = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector)(\.|$)")


def read_scheme(config: dict[str, Any]) -> Scheme:
    config = config | (config.get("quantization") or {})  # hf_quant_config.json nests its fields.
    is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
    usual = None if is_mixed else _reader(config)
    stated = {_in_one_order(name): own for name, own in config["quantized_layers"].items()} if is_mixed else {}
    for name, own in stated.items():
        if not _NEVER_READ.search(name) and not name.startswith("mtp."):  # Only a drafter reads the latter.
            _reader(own)
    patterns = names_in(config, "exclude_modules", "ignore")

    def reader_for(module: str) -> Reader | None:
        """Returns the module's reader. One entry may stand for all the experts of a layer."""
        name = _in_one_order(module)
        own = stated.get(name) or stated.get("".join(name.partition(".experts")[:2]))
        return _reader(own) if own else usual

    return Scheme(reader_for, lambda module: any(fnmatch.fnmatchcase(module, pattern) for pattern in patterns))


def _in_one_order(name: str) -> str:
    return _WRAPPED.sub("model.language_model.", name)


def _reader(config: dict[str, Any]) -> Reader:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm not in _READERS:
        raise ValueError(f"quant_algo={algorithm!r} is not supported; only {', '.join(_READERS)} are")
    if algorithm == "INT8_PB_WO":
        if not config.get("group_size"):
            raise ValueError("INT8_PB_WO needs a group_size")
        return ScaledBytes(1, group_size(config["group_size"]), is_float=False)
    if _READERS[algorithm] is _NVFP4 and config.get("group_size") not in (None, NVFP4_GROUP):
        raise ValueError(f"NVFP4 with group_size={config['group_size']!r} is not supported; only {NVFP4_GROUP} is")
    if isinstance(_READERS[algorithm], Mxfp4) and config.get("group_size") not in (None, MXFP4_GROUP):
        raise ValueError(f"MXFP4 with group_size={config['group_size']!r} is not supported; only {MXFP4_GROUP} is")
    return _READERS[algorithm]
