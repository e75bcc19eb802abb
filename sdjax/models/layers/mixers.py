"""The interface of a token mixer, which is the only part of a layer that has a state, and the kinds of mixer."""

from typing import Any, Protocol

import numpy as np
from jax import Array

from sdjax.cache.batch import TokenBatch
from sdjax.cache.paged import KVCache, LayerState, Paging
from sdjax.models.layers.attention import Attention
from sdjax.models.layers.delta_net import DeltaNet
from sdjax.models.layers.weights import WeightSource
from sdjax.models.specs import AttentionSpec, DeltaNetSpec, MixerSpec
from sdjax.ops.backend import Backend


class Mixer(Protocol):
    """An NNX module that mixes each token with those before it.

    A *view* is what it has to know of a batch's tokens. Layers with equal specs share one.
    """

    name: str  # A checkpoint has its tensors under this.

    def __init__(self, spec: Any, hidden_size: int, eps: float, source: WeightSource) -> None:
        """Reads the weights from `source`. `eps` is that of the layer's norms."""

    @staticmethod
    def empty_state(spec: Any, dtype: np.dtype, backend: Backend, paging: Paging) -> LayerState:
        """Returns one layer's state for all requests. That of a new kind is a subclass of `RecurrentState`."""

    @staticmethod
    def paged_view(spec: Any, cache: KVCache, state: Any, batch: TokenBatch) -> Any:
        """Returns the view of a step's batch. That of a recurrent kind is usually `Places.of(batch, state.history)`."""

    @staticmethod
    def whole_view(spec: Any, positions: Array) -> Any:
        """Returns the view of rows of whole sequences, each from a position of 0 on. The state then starts as None.

        Only a pass without a cache needs it, as in training.
        """

    def __call__(self, x: Array, view: Any, state: Any, live: Array | None, backend: Backend) -> tuple[Array, Any]:
        """Mixes [tokens, hidden], of which those from `live` on are padding.

        Returns an update of the residual stream, which is [terms, tokens, hidden] as `Linear.update` gives it, and the
        new state.
        """


_MIXERS: dict[type[MixerSpec], type[Mixer]] = {AttentionSpec: Attention, DeltaNetSpec: DeltaNet}


def register_mixer(kind: type[MixerSpec], module: type[Mixer]) -> None:
    """Has each layer with a spec of this class built from this module: `register_mixer(MambaSpec, Mamba)`."""
    if _MIXERS.setdefault(kind, module) is not module:
        raise ValueError(f"{kind.__name__} has the mixer {_MIXERS[kind].__name__} already; subclass the spec")


def mixer_for(spec: MixerSpec) -> type[Mixer]:
    """Returns the module of the spec's class, or else of its nearest base."""
    for kind in type(spec).__mro__:
        if kind in _MIXERS:
            return _MIXERS[kind]
    raise ValueError(f"{type(spec).__name__} has no mixer; name its module with register_mixer")
