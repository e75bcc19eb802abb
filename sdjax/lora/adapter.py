"""A LoRA adapter as plain data. `training.py` makes it a pytree."""

import dataclasses
import json
from typing import Any, NamedTuple

from sdjax.lora.peft_format import scale_of, tensor_name


class Factors(NamedTuple):
    """A layer's two matrices, in PEFT's layout. The layer's weight grows by scale * b @ a."""

    a: Any  # [rank, inputs]
    b: Any  # [outputs, rank]


class Target(NamedTuple):
    """A layer of a model that can be adapted."""

    name: str  # This is its name in transformers' model.
    outputs: int
    inputs: int
    is_usual: bool  # The head and the routers of experts are adapted only if they are named.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    """An adapter that can be trained, from `sdjax.lora.init` or `load`. It is a pytree whose leaves are its factors.

    Attributes:
        factors: For each adapted layer, by its name in transformers' model, the matrices `a` and `b`.
        settings: The text of PEFT's `adapter_config.json`. It is static under `jax.jit`.
    """

    factors: dict[str, Factors]
    settings: str

    @property
    def peft_config(self) -> dict[str, Any]:
        return json.loads(self.settings)

    def scales(self) -> dict[str, float]:
        """Returns what each layer's product is multiplied by."""
        config = self.peft_config
        return {module: scale_of(module, len(factors.a), config) for module, factors in self.factors.items()}

    def tensors(self) -> dict[str, Any]:
        """Returns the factors by the names that they have in PEFT's file."""
        return {
            tensor_name(module, half): matrix
            for module, factors in self.factors.items()
            for half, matrix in zip("AB", factors, strict=True)
        }

    def __repr__(self) -> str:
        config = self.peft_config
        return f"Adapter({len(self.factors)} layers, r={config.get('r')}, lora_alpha={config.get('lora_alpha')})"
