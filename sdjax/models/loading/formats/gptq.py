"""GPTQ's files. Their tensors are [inputs, outputs]. Codes are packed along the inputs, and zero points across them."""

import dataclasses
import re
from typing import Any

from sdjax.models.loading.formats.scheme import Module, Reader, Scheme, fields_of, group_size, integer_blocks
from sdjax.ops.quant.block_weights import Blocks

METHODS = ("gptq",)


@dataclasses.dataclass(frozen=True)
class Gptq:
    bits: int
    group: int | None
    zero_offset: int  # The first version of the format stores each zero point less one.
    has_act_order: bool = False

    def __call__(self, module: Module) -> Blocks:
        outputs, inputs, per_word = module.outputs, module.inputs, 32 // self.bits
        group, groups = module.groups(self.group)
        order = module.input_order("g_idx", group) if self.has_act_order or module.size("g_idx") else None
        codes = fields_of(module.read("qweight", (-(-inputs // per_word), outputs)).T, self.bits)[:, :inputs]
        stored = fields_of(module.read("qzeros", (groups, -(-outputs // per_word))), self.bits)[:, :outputs]
        zero_points = (stored.T + self.zero_offset) & 2**self.bits - 1
        scales = module.scales("scales", (groups, outputs)).T
        return integer_blocks(codes, self.bits, zero_points, order, group=group, scales=scales)


def read_scheme(config: dict[str, Any]) -> Scheme:
    """Returns the scheme.

    The first pattern of `dynamic` that fits a module changes its fields, or after "-:" leaves it out.
    """
    usual = reader_of(config)
    rules = [
        (re.compile(re.sub("^[-+]:", "", pattern)), None if pattern.startswith("-:") else reader_of(config | changes))
        for pattern, changes in (config.get("dynamic") or {}).items()
    ]

    def stated_reader(module: str) -> Reader | None:
        return next((reader for pattern, reader in rules if pattern.match(module)), usual)

    def leaves_out(module: str) -> bool:
        return stated_reader(module) is None or (module == "lm_head" and not config.get("lm_head"))

    return Scheme(lambda module: stated_reader(module) or usual, leaves_out)


def reader_of(config: dict[str, Any]) -> Gptq:
    """Returns the reader for a module with these settings."""
    if config.get("bits") not in (4, 8):
        raise ValueError(f"bits={config.get('bits')!r} is not supported; only 4 and 8 are")
    group = group_size(config.get("group_size"))
    has_act_order = bool(config.get("desc_act") and group and not config.get("static_groups"))
    version = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    if version not in (None, "gptq", "gptq_v2"):
        raise ValueError(f"checkpoint_format={version!r} is not supported; only gptq and gptq_v2 are")
    return Gptq(config["bits"], group, zero_offset=int(version != "gptq_v2"), has_act_order=has_act_order)
