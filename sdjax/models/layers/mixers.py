"""The interface of a layer's token mixer, which is the only part of a layer that has a state."""

from typing import Any, Protocol

import numpy as np
from jax import Array

from sdjax.cache.batch import TokenBatch
from sdjax.cache.paged import KVCache, LayerState, Paging
from sdjax.models.layers.attention import Attention
from sdjax.models.layers.delta_net import DeltaNet
from sdjax.models.layers.weights import WeightSource
from sdjax.models.specs import AttentionSpec, DeltaNetSpec
from sdjax.ops.backend import Backend


class Mixer(Protocol):
    """A *view* is what it has to know of a batch's tokens. Layers with equal specs share one."""

    name: str  # A checkpoint has its tensors under this.

    def __init__(self, spec: Any, hidden_size: int, eps: float, source: WeightSource) -> None: ...

    @staticmethod
    def traced_as(spec: Any) -> Any:
        """Returns the spec without what only its view depends on. Layers that are then equal are traced once."""

    @staticmethod
    def empty_state(spec: Any, dtype: np.dtype, backend: Backend, paging: Paging) -> LayerState: ...

    @staticmethod
    def paged_view(spec: Any, cache: KVCache, state: Any, batch: TokenBatch) -> Any: ...

    @staticmethod
    def whole_view(spec: Any, positions: Array) -> Any:
        """This is for rows of whole sequences, each of which starts at a position of 0. The state starts as None."""

    def __call__(self, x: Array, view: Any, state: Any, live: Array | None, backend: Backend) -> tuple[Array, Any]:
        """Returns an update of the residual stream, and the new state."""


def mixer_for(spec: AttentionSpec | DeltaNetSpec) -> type[Mixer]:
    return Attention if isinstance(spec, AttentionSpec) else DeltaNet
