"""The weights that a user passes beside a proposer of their own: any pytree of arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.models.named import NamedWeights, Place
from sdjax.spec.proposer import Proposer
from sdjax.spec.proposers.checkpoint import Drafter
from sdjax.spec.proposers.features import BoundHead


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class GivenWeights:
    """Names each array by its path, as in "layers.0.kernel", so that `update_weights` can replace it."""

    tree: Any
    dtype = np.dtype(np.float32)  # New values have to be finite in this.

    def own_name(self, name: str) -> str:
        return name

    def prequantized_tensors(self) -> list[str]:
        return []

    def integer_tensors(self) -> set[str]:
        leaves = jax.tree.leaves_with_path(self.tree)
        return {_name(path) for path, leaf in leaves if not jnp.issubdtype(leaf.dtype, jnp.floating)}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {_name(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(self.tree)}

    def places(self) -> dict[str, list[Place]]:
        return {name: [Place(self, name)] for name in self.tensor_shapes()}

    def assign(self, name: str, value: Any, dtype: np.dtype) -> None:
        """Replaces the named array. It keeps its own type, whatever `dtype` is."""

        def replaced(path: Any, old: jax.Array) -> jax.Array:
            return jax.device_put(np.array(value, old.dtype), old.sharding) if _name(path) == name else old

        self.tree = jax.tree.map_with_path(replaced, self.tree)


def with_weights(proposer: Proposer, weights: Any) -> Drafter:
    """Returns a drafter that loads from a copy on the host, as from a checkpoint. The user's arrays are left alone."""
    if weights is None:
        return Drafter(proposer)
    for path, leaf in jax.tree.leaves_with_path(weights):
        if not isinstance(leaf, jax.Array | np.ndarray):
            raise ValueError(
                f"speculative_config key 'weights' must hold only arrays, but {_name(path)} is a {type(leaf).__name__}"
            )
    if isinstance(weights, BoundHead):  # `load_drafter` bound it to another copy of the target.
        weights = weights.own
    on_host = jax.tree.map(np.array, weights if isinstance(weights, NamedWeights) else GivenWeights(weights))
    return Drafter(proposer, lambda dtype, backend: jax.tree.map(jnp.array, on_host))


def unwrapped(weights: Any) -> Any:
    """Returns what a proposer's `bind` takes."""
    return weights.tree if isinstance(weights, GivenWeights) else weights


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "weights"
