"""`LoRARequest`: which adapter a request runs under."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field, SkipValidation

from sdjax._utils.fields import Dictionary, validate
from sdjax._utils.torch_tensors import from_torch
from sdjax.lora.adapter import Adapter


@dataclasses.dataclass(frozen=True, eq=False)
class LoRARequest:
    """Names the adapter that a request runs under. As in vLLM, two are equal if their names are.

    Args:
        lora_name: The adapter's name.
        lora_int_id: Its number, from 1.
        lora_path: A PEFT folder, a hub id, an adapter from `sdjax.lora.init`, or a mapping from PEFT's names to arrays.
            Arrays are copied at once.
        base_model_name: Replaces the base model that the adapter itself names.
        load_inplace: Reads the files again, even if they look unchanged.
        peft_config: For arrays, the fields of `adapter_config.json`.

    Example:
        llm.generate(prompt, lora_request=LoRARequest("sql", 1, "my-adapter"))
        llm.generate(prompt, lora_request=LoRARequest("policy", 2, arrays, peft_config={"lora_alpha": 32}))
    """

    lora_name: Annotated[str, Field(min_length=1)]
    lora_int_id: Annotated[int, Field(ge=1)]
    lora_path: SkipValidation[str | os.PathLike[str] | Adapter | Mapping[str, Any]] = dataclasses.field(repr=False)
    base_model_name: str | None = None
    load_inplace: bool = False
    peft_config: Dictionary | None = None

    def __post_init__(self) -> None:
        validate(self)
        if isinstance(adapter := self.lora_path, Adapter):
            if self.peft_config is not None:
                raise ValueError("peft_config is only for arrays; an adapter from sdjax.lora has its own")
            object.__setattr__(self, "lora_path", adapter.tensors())
            object.__setattr__(self, "peft_config", adapter.peft_config)
        if isinstance(self.lora_path, Mapping):
            object.__setattr__(self, "lora_path", {name: _copy(name, one) for name, one in self.lora_path.items()})
            object.__setattr__(self, "peft_config", dict(self.peft_config or {}))
        elif not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            kinds = "an adapter, a folder, a hub id or a mapping of arrays"
            raise ValueError(f"lora_path must be {kinds}, not {self.lora_path!r}")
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
    """Returns a float32 copy. A trainer may donate its arrays, or change them in place, while requests still run."""
    if not isinstance(name, str) or not hasattr(value, "shape"):
        raise ValueError(f"an adapter maps names to arrays, but {name!r} has a {type(value).__name__}")
    return np.array(from_torch(name, value), np.float32)
