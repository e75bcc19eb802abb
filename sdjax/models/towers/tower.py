"""What all towers have in common: their arguments, and how their tensors are named."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from sdjax.models.families import complete
from sdjax.models.layers.weights import WeightSource
from sdjax.models.named import NamedWeights
from sdjax.models.vision_spec import CHANNELS, VisionSpec
from sdjax.ops.backend import Backend


class Patches(NamedTuple):
    """What every layer is told about a tile."""

    positions: Int[Array, "patches 2"]  # Each is a row and a column of the image's patches. Padding has -1.
    live: Int[Array, ""]  # Patches from here on are padding.
    backend: Backend


class Tower(NamedWeights):
    """A vision encoder with its projector. `tower(**tile.arrays)` returns a tile's embeddings.

    A subclass keeps its layers in `layers`, and names all else in full.
    """

    MODULES: ClassVar[tuple[str, ...]]  # A tensor is the tower's if its name goes through one of these.
    LAYERS: ClassVar[str]  # This is the name of the list of layers.
    INNER_ARRAYS: ClassVar[int] = 2  # For its memory: this many arrays of an MLP's inner width exist at once.

    def __init__(self, spec: VisionSpec, source: WeightSource) -> None:
        super().__init__(source)
        self.spec = spec

    def __call__(
        self,
        pixels: UInt8[Array, "patches 3 area"],
        positions: Int[Array, "patches 2"],
        levels: Float[Array, "3 256"],
    ) -> Float[Array, "tokens hidden"]:
        """Returns the embeddings that take the place of the image tokens. Those of padding are zero.

        Args:
            pixels: Each patch's pixels, by channel and then row by row. A token's patches are consecutive.
            positions: Each patch's row and column, or -1 for the padding at the end.
            levels: What the processor's normalisation makes of each value of each channel.
        """
        values = jnp.asarray(levels)[jnp.arange(CHANNELS)[None, :, None], pixels]
        is_real = positions[:, 0] >= 0
        embeddings = self.encode(values, Patches(positions, is_real.sum(dtype=jnp.int32), self.backend))
        is_token = is_real[:: self.spec.patches_per_token, None]
        return jnp.where(is_token, embeddings, 0).astype(self.activation_dtype)

    @abc.abstractmethod
    def encode(self, values: Float[Array, "patches 3 area"], patches: Patches) -> Float[Array, "tokens hidden"]:
        """Returns the embeddings of normalised patches. Those of padding are undefined."""

    @classmethod
    def rename(cls, name: str) -> str | None:
        """Returns a stored tensor's name without the wrappers around the tower, or None if it is not the tower's."""
        parts = name.split(".")
        return next((".".join(parts[index:]) for index, part in enumerate(parts) if part in cls.MODULES), None)

    def own_name(self, name: str) -> str | None:
        return self.rename(name)

    def layer_sources(self, source: WeightSource) -> list[WeightSource]:
        return [source / self.LAYERS / str(index) for index in range(self.spec.num_layers)]

    def _prefix(self, path: tuple[object, ...]) -> str:
        return f"{self.LAYERS}.{path[1]}." if path[0] == "layers" else ""


def vision_config(fields: Mapping[str, Any]) -> Any:
    """Returns transformers' config object for a wrapper's tower."""
    return complete(fields["vision_config"] | {"model_type": f"{fields['model_type']}_vision"})
