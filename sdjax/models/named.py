"""A model's weights by the names that its checkpoint gives them."""

from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax import Array

from sdjax.models.layers.weights import TensorOwner, WeightSource


class Place(NamedTuple):
    """Where a model holds a tensor. `layer.assign(name, value, dtype)` overwrites it."""

    layer: Any  # It is a pytree, and a part of the model's.
    name: str


class NamedWeights(nnx.Module):
    """A model whose modules nest as the checkpoint's names do.

    It is a pytree: pass it to `jax.jit`, and never close over it.
    """

    def __init__(self, source: WeightSource) -> None:
        self.dtype, self.backend = source.dtype, source.backend

    @property
    def activation_dtype(self) -> np.dtype:
        return self.backend.activation_dtype(self.dtype)

    def tensors(self) -> dict[str, Array]:
        """Returns the weights by name, in the checkpoint's layout. A gradient of the model gives theirs."""
        return {prefix + name: value for prefix, layer in self.owners() for name, value in layer.tensors().items()}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of `tensors`."""
        by_owner = [(prefix, layer.tensor_shapes()) for prefix, layer in self.owners()]
        return {prefix + name: shape for prefix, shapes in by_owner for name, shape in shapes.items()}

    def integer_tensors(self) -> set[str]:
        """Returns the names of the tensors that take no floating-point values. Quantised weights do take them."""
        return set()

    def prequantized_tensors(self) -> list[str]:
        """Returns the names of the tensors in those layers that the checkpoint had quantised."""
        layers = [(prefix, layer) for prefix, layer in self.owners() if layer.is_prequantized]
        return [prefix + name for prefix, layer in layers for name in layer.tensor_shapes()]

    def own_name(self, name: str) -> str | None:
        """Returns the name in `tensors` for a checkpoint's name, or None if the model leaves that out."""
        return name

    def places(self) -> dict[str, list[Place]]:
        """Returns, for each of `tensors`, the places that an update has to write."""
        owners = self.owners()
        return {prefix + name: [Place(layer, name)] for prefix, layer in owners for name in layer.tensor_shapes()}

    def _prefix(self, path: tuple[object, ...]) -> str:
        """Returns how the names start in the layer at this path."""
        return "".join(f"{part}." for part in path[:-1])

    def owners(self) -> list[tuple[str, TensorOwner]]:
        """Returns each layer that has weights, with the start of their names."""
        layers = ((path, module) for path, module in nnx.iter_modules(self) if isinstance(module, TensorOwner))
        return [(self._prefix(path), layer) for path, layer in layers]
