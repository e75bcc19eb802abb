"""`LoRARequest`: which adapter a request runs under."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdjax._utils.checks import check_bool, check_int
from sdjax._utils.torch_tensors import from_torch


@dataclasses.dataclass(frozen=True, eq=False)
class LoRARequest:
    """`lora_path` is a PEFT folder, a hub id, or a mapping from PEFT's names to arrays, which are copied at once.

    LoRARequest("sql", 1, "my-adapter")
    LoRARequest("policy", 2, arrays, peft_config={"lora_alpha": 32})
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] | Mapping[str, Any] = dataclasses.field(repr=False)
    base_model_name: str | None = None  # It replaces the base that the adapter itself names.
    load_inplace: bool = False  # The files are read again, even if they look unchanged.
    peft_config: Mapping[str, Any] | None = None  # For arrays, these are the fields of adapter_config.json.

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str) or not self.lora_name:
            raise ValueError(f"lora_name must be a string that is not empty, not {self.lora_name!r}")
        check_int("lora_int_id", self.lora_int_id, 1)
        check_bool("load_inplace", self.load_inplace)
        if not isinstance(self.base_model_name, str | None):
            raise ValueError(f"base_model_name must be a string, not {self.base_model_name!r}")
        if not isinstance(self.peft_config, Mapping | None):
            raise ValueError(f"peft_config must be a dict, not {type(self.peft_config).__name__}")
        if isinstance(self.lora_path, Mapping):
            object.__setattr__(self, "lora_path", {name: _copy(name, one) for name, one in self.lora_path.items()})
            object.__setattr__(self, "peft_config", dict(self.peft_config or {}))
        elif not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            raise ValueError(f"lora_path must be a folder, a hub id or a mapping of arrays, not {self.lora_path!r}")
        elif self.peft_config is not None:
            raise ValueError("peft_config is only for arrays; a folder has its adapter_config.json")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoRARequest) and self.lora_name == other.lora_name

    def __hash__(self) -> int:
        return hash(self.lora_name)

    # vLLM has these names too.

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> Any:
        return self.lora_path


def _copy(name: Any, value: Any) -> np.ndarray:
    """A trainer may donate its arrays, or change them in place, while requests still run."""
    if not isinstance(name, str) or not hasattr(value, "shape"):
        raise ValueError(f"an adapter maps names to arrays, but {name!r} has a {type(value).__name__}")
    return np.array(from_torch(name, value), np.float32)
