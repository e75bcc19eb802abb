"""Intel's AutoRound, whose tensors are those of GPTQ or of AWQ. Single modules may have other bits."""

import re
from typing import Any

from sdjax.models.loading.formats import awq, gptq
from sdjax.models.loading.formats.scheme import Reader, Scheme

METHODS = ("auto-round", "auto_round", "intel/auto-round")


def read_scheme(config: dict[str, Any]) -> Scheme:
    """Returns the scheme. A key of `extra_config` is a module's name or a pattern, and 16 bits leave it out."""
    if rotations := [key for key in ("rotation_config", "hadamard_config", "transform_config") if config.get(key)]:
        raise ValueError(f"{rotations[0]}, which rotates the weights, is not supported")
    usual = _reader(config)
    stated = {
        name: None if changes.get("bits", 0) >= 16 else _reader(config | changes)
        for name, changes in (config.get("extra_config") or {}).items()
    }
    patterns = {re.compile(name): reader for name, reader in stated.items() if re.search(r"[*+?^$()\[\]{}|\\]", name)}

    def stated_reader(module: str) -> Reader | None:
        if module in stated:
            return stated[module]
        by_default = None if module == "lm_head" else usual
        return next((reader for pattern, reader in patterns.items() if pattern.search(module)), by_default)

    return Scheme(lambda module: stated_reader(module) or usual, lambda module: stated_reader(module) is None)


def _reader(config: dict[str, Any]) -> Reader:
    if config.get("data_type", "int") != "int":
        raise ValueError(f"data_type={config['data_type']!r} is not supported; only int is")
    packing = config.get("packing_format") or "auto_round:auto_gptq"
    sizes = {"bits": config.get("bits"), "group_size": config.get("group_size")}
    if packing == "auto_round:auto_awq":
        return awq.reader_of(sizes)
    # Only AutoGPTQ's own packing stores each zero point less one.
    versions = {"auto_round:auto_gptq": "gptq", "auto_round:gptqmodel": "gptq_v2"}
    if packing not in versions:
        raise ValueError(f"packing_format={packing!r} is not supported; only those of GPTQ and AWQ are")
    return gptq.reader_of(sizes | {"checkpoint_format": versions[packing]})
