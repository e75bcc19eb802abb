"""Checks a LoRA adapter in PEFT's layout against the target, and makes a core's `Adapter` of it."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sdjax.core.messages import Adapter
from sdjax.lora.peft_format import BASE_COPY, FACTOR, check_is_plain, scale_of
from sdjax.models.loading.stored import FLOATS, Entry, list_tensors
from sdjax.models.loading.tensor_names import usual_name

_COMPARED_AT_ONCE = 1024
_HUB_ID = re.compile(r"\w[\w.-]*/(?P<name>[\w.-]+)(?::\w+)?")
_LARGEST = float(np.finfo(np.float16).max)  # One infinite factor would spoil the requests of every adapter.


@dataclasses.dataclass(frozen=True)
class PeftReader:
    """Reads adapters for one target. Its errors speak of "it", and the caller names the adapter."""

    base: str
    modules: Mapping[str, tuple[int, int]]  # The outputs and inputs of each module that can be adapted.
    rename: Callable[[str], str | None]
    max_rank: int
    base_floats: Callable[[str, tuple[int, ...]], np.ndarray | None]  # It reads a tensor of the base, if it can.

    def read_file(self, config: Mapping[str, Any], file: Path) -> Adapter:
        return self._read(config, list_tensors(file))

    def read_arrays(self, config: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Adapter:
        return self._read(config, {name: Entry(array.shape, "F32", array.view) for name, array in arrays.items()})

    def _read(self, config: Mapping[str, Any], entries: Mapping[str, Entry]) -> Adapter:
        check_is_plain(config)
        stated = config.get("base_model_name_or_path")
        self._check_base(stated)
        halves: dict[str, dict[str, Entry]] = {}
        for name, entry in entries.items():
            if copy := BASE_COPY.fullmatch(name):
                self._check_copy(copy["module"], entry)
                continue
            found = FACTOR.fullmatch(name)
            if not found:
                raise ValueError(f"its tensor {name} is no lora_A or lora_B of a linear layer")
            if entry.kind not in FLOATS or len(entry.shape) != 2:
                raise ValueError(f"its tensor {name} must be a matrix of floats, not {entry.kind} {entry.shape}")
            halves.setdefault(found["module"], {})[found["half"]] = entry

        origin = f"; it was made for {stated}" if stated and stated != self.base else ""
        factors = {}
        for module, pair in sorted(halves.items()):
            if own := self.rename(
                usual_name(f"{module}.weight")
            ):  # Otherwise it is of a part that never runs, such as a tower.
                own = own.removesuffix(".weight")
                self._check_shapes(module, own, pair, origin)
                factors[own] = _scaled(module, pair, config)
        if not factors:
            raise ValueError(f"it adapts no layer of the language model {self.base}{origin}")
        lacking = [module for module in self._promised(config) if module not in factors]
        if lacking:
            raise ValueError(f"it lacks {lacking[0]}, which its target_modules call for in {self.base}{origin}")

        digest = hashlib.sha256()
        for module, (down, up) in factors.items():
            for part in (f"{module} {len(down)}".encode(), down.data, up.data):
                digest.update(part)
        return Adapter(digest.digest(), factors)

    def _check_base(self, stated: Any) -> None:
        """Refuses an adapter that states another hub model as its base, since unrelated models can share shapes.

        A folder's name says nothing, so it passes. An export's name is longer than its base's, so a part may match.
        """
        names = []
        for name in (stated, self.base):
            found = _HUB_ID.fullmatch(name) if isinstance(name, str) and not os.path.exists(name) else None
            if not found:
                return
            names.append(re.sub("[^a-z0-9]", "", found["name"].lower()))
        shorter, longer = sorted(names, key=len)
        if shorter not in longer:
            raise ValueError(
                f"it was made for the base {stated}, not {self.base}; "
                f"if those are one model, give base_model_name={self.base!r}"
            )

    def _check_copy(self, module: str, entry: Entry) -> None:
        """Refuses a head or an embedding that is not the base's. PEFT would load it in place of that."""
        advice = "merge the adapter into its base"
        if entry.kind not in FLOATS or entry.shape != self.modules["lm_head"]:
            raise ValueError(f"its {module} is {entry.shape}, but {self.modules['lm_head']} in {self.base}; {advice}")
        name = "lm_head.weight" if module.endswith("lm_head") else "model.embed_tokens.weight"
        if (ours := self.base_floats(name, entry.shape)) is None:
            return
        theirs = entry.load()
        for start in range(0, len(ours), _COMPARED_AT_ONCE):
            first, second = (one[start : start + _COMPARED_AT_ONCE].astype(np.float32) for one in (ours, theirs))
            if not np.allclose(first, second, rtol=2**-7, atol=1e-6):  # Either may have been rounded to 16 bits.
                raise ValueError(f"it holds other weights for {module} than {self.base} has; {advice}")

    def _check_shapes(self, module: str, own: str, pair: Mapping[str, Entry], origin: str) -> None:
        if own not in self.modules:
            raise ValueError(
                f"its target {module} is no layer of {self.base} that can be adapted, "
                f"as embeddings and experts cannot{origin}"
            )
        if len(pair) < 2:
            raise ValueError(f"its {module} has lora_{min(pair)} alone")
        rank, inputs = pair["A"].shape
        outputs, other_rank = pair["B"].shape
        if rank != other_rank or not rank:
            raise ValueError(f"its {module} has rank {rank} in lora_A and {other_rank} in lora_B")
        if (outputs, inputs) != self.modules[own]:
            raise ValueError(f"its {module} is {(outputs, inputs)}, but {self.modules[own]} in {self.base}{origin}")
        if rank > self.max_rank:
            raise ValueError(f"its {module} has rank {rank}, more than max_lora_rank={self.max_rank}; raise that")

    def _promised(self, config: Mapping[str, Any]) -> list[str]:
        """Returns the modules that `target_modules` calls for, or none if the config does not settle that.

        An adapter for a shallower model would fit in every other way.
        """
        endings = config.get("target_modules")
        is_partial = config.get("exclude_modules") or config.get("layers_to_transform") is not None
        if is_partial or not isinstance(endings, list):
            return []
        return [module for module in self.modules if module.endswith(tuple(f".{ending}" for ending in endings))]


def _scaled(module: str, pair: Mapping[str, Entry], config: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns a module's A, and its B times the scale, in float32."""
    down, up = (np.array(pair[half].load(), np.float32, order="C") for half in "AB")
    up *= scale_of(module, len(down), config)
    if not all(np.abs(factor).max() <= _LARGEST for factor in (down, up)):
        raise ValueError(f"its {module} has values that are not finite, or beyond {_LARGEST:.0f}")
    return down, up
