"""AutoAWQ's files. Their tensors are [inputs, outputs], with eight outputs to a word."""

import dataclasses
from typing import Any

import numpy as np

from sdjax.models.loading.formats.scheme import (
    Module,
    Scheme,
    fields_of,
    group_size,
    head_or_any_in,
    integer_blocks,
)
from sdjax.ops.quant.block_weights import Blocks

METHODS = ("awq",)
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # These hold a word's eight outputs.


@dataclasses.dataclass(frozen=True)
class Awq:
    group: int | None

    def __call__(self, module: Module) -> Blocks:
        def by_output(part: str, rows: int) -> np.ndarray:
            words = module.read(part, (rows, -(-module.outputs // 8)))
            nibbles = fields_of(words.T, 4).reshape(-1, rows, 8)
            return nibbles.transpose(0, 2, 1)[:, _NIBBLES].reshape(-1, rows)[: module.outputs]

        group, groups = module.groups(self.group)
        scales = module.scales("scales", (groups, module.outputs)).T
        codes, zero_points = by_output("qweight", module.inputs), by_output("qzeros", groups)
        return integer_blocks(codes, 4, zero_points, group=group, scales=scales)


def read_scheme(config: dict[str, Any]) -> Scheme:
    reader = reader_of(config)
    return Scheme(lambda _: reader, head_or_any_in(config, "modules_to_not_convert"))


def reader_of(config: dict[str, Any]) -> Awq:
    """Returns the reader. AutoRound says `zero_point=false` of symmetric weights, and still stores zero points."""
    bits = config.get("bits", config.get("w_bit"))
    if bits != 4:
        raise ValueError(f"bits={bits!r} is not supported; only 4 is")
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm":
        raise ValueError(f"version={version!r} is not supported; only gemm is")
    return Awq(group_size(config.get("group_size", config.get("q_group_size"))))
