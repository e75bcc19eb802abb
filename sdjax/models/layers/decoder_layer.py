"""A decoder layer, and running a stack of them. Modules nest as Hugging Face's do."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from sdjax.cache.batch import TokenBatch
from sdjax.cache.paged import KVCache, LayerState, Paging
from sdjax.models.config import DecoderConfig
from sdjax.models.layers.feed_forward import MLP, MixtureOfExperts
from sdjax.models.layers.mixers import mixer_for
from sdjax.models.layers.weights import RMSNorm, WeightSource
from sdjax.models.specs import LayerSpec, NormSpec
from sdjax.ops.attention import KVPool
from sdjax.ops.backend import Backend
from sdjax.ops.norm import Residual


class LayerContext(NamedTuple):
    """What a layer is told of the batch's tokens, beside their states."""

    view: Any  # This is its mixer's.
    live: Array | None  # Tokens from this one on are padding.
    layer_input: Array | None = None  # A few families give each layer an embedding of its own.


class DecoderLayer(nnx.Module):
    """A mixer and a feed-forward part, with their norms. A family's subclass overrides `feed_forward` or `finish`."""

    def __init__(self, spec: LayerSpec, hidden_size: int, source: WeightSource, input_norm: bool = True) -> None:
        def norm(name: str, kind: NormSpec) -> RMSNorm:
            return RMSNorm(source, name, hidden_size, kind.eps, offset=kind.offset)

        mixer = mixer_for(spec.mixer)
        self.spec = dataclasses.replace(spec, mixer=spec.mixer.without_view())
        self.input_layernorm = norm("input_layernorm", spec.norm) if input_norm else None
        self.mixer_name = mixer.name
        setattr(self, mixer.name, mixer(self.spec.mixer, hidden_size, spec.norm.eps, source / mixer.name))

        # With post-norms, the name post_attention_layernorm means what it says. Otherwise it comes before the MLP.
        post_norm = spec.post_norm
        self.after_attention = norm("post_attention_layernorm", post_norm) if post_norm else None
        self.before_mlp = norm("pre_feedforward_layernorm" if post_norm else "post_attention_layernorm", spec.norm)
        self.after_mlp = norm("post_feedforward_layernorm", post_norm) if post_norm else None

        self.mlp_name = spec.experts.module if spec.experts else "mlp"
        if spec.experts:
            setattr(self, self.mlp_name, MixtureOfExperts(spec.experts, hidden_size, source / self.mlp_name))
        elif spec.mlp:
            self.mlp = MLP(spec.mlp, hidden_size, source / "mlp")

    @property
    def mixer(self) -> Any:
        return getattr(self, self.mixer_name)

    @jax.jit  # A model's layers are thus traced once between them.
    def __call__(self, stream: Residual, context: LayerContext, state: Any) -> tuple[Residual, Any]:
        backend, live = stream.backend, context.live
        x, normed = self.input_layernorm.after(stream) if self.input_layernorm else (stream.total(),) * 2
        update, state = self.mixer(normed, context.view, state, live, backend)
        stream = Residual(x, self._adjusted(update, self.after_attention, backend), backend)
        x, normed = self.before_mlp.after(stream)
        update = self.feed_forward(x, normed, live, backend)
        stream = Residual(x, self._adjusted(update, self.after_mlp, backend), backend)
        return self.finish(stream, context.layer_input, live), state if self.spec.mixer.kv_from is None else None

    def feed_forward(self, x: Array, normed: Array, live: Array | None, backend: Backend) -> Array:
        """Returns an update of the residual stream `x`."""
        return getattr(self, self.mlp_name)(normed, live, backend)

    def finish(self, stream: Residual, layer_input: Array | None, live: Array | None) -> Residual:
        """Returns the layer's output, given the stream after its feed-forward part."""
        return stream

    def _adjusted(self, update: Array, norm: RMSNorm | None, backend: Backend) -> Array:
        if norm:
            update = norm(update.sum(0), backend)[None]
        return update if self.spec.residual_scale == 1 else update * self.spec.residual_scale


def make_layers(config: DecoderConfig, source: WeightSource, first: int = 0) -> list[DecoderLayer]:
    """Returns the layers from `first` on. `source` is that of the module which has `layers`."""
    config.check_shards(source.backend.shards)
    specs = list(enumerate(config.layers))[first:]
    return [
        (spec.layer_class or DecoderLayer)(spec, config.hidden_size, source / f"layers.{index}")
        for index, spec in specs
    ]


def empty_cache(config: DecoderConfig, dtype: np.dtype, backend: Backend, paging: Paging) -> KVCache:
    """Returns a cache with each layer's empty state."""
    states = tuple(mixer_for(layer.mixer).empty_state(layer.mixer, dtype, backend, paging) for layer in config.layers)
    for state in states:
        if not isinstance(state, LayerState):  # The engine would leave rejected drafts in it.
            raise TypeError(f"a mixer's state must be a KVPool or a RecurrentState, not {type(state).__name__}")
    slides = any(isinstance(state, KVPool) and state.slides for state in states)
    return KVCache(states, jnp.zeros(paging.num_pages, jnp.int32) if slides else None)


def paged_contexts(config: DecoderConfig, cache: KVCache, batch: TokenBatch) -> list[LayerContext]:
    """Returns each layer's context for a batch that goes through the cache."""
    mixers = [layer.mixer for layer in config.layers]
    holders = {mixer: index if mixer.kv_from is None else mixer.kv_from for index, mixer in enumerate(mixers)}
    views = {mixer: mixer_for(mixer).paged_view(mixer, cache, cache.layers[at], batch) for mixer, at in holders.items()}
    live = batch.runs.total
    return [LayerContext(views[mixer], live) for mixer in mixers]


def whole_contexts(config: DecoderConfig, positions: Array) -> list[LayerContext]:
    """Returns each layer's context for whole sequences with no cache."""
    mixers = [layer.mixer for layer in config.layers]
    views = {mixer: mixer_for(mixer).whole_view(mixer, positions) for mixer in dict.fromkeys(mixers)}
    return [LayerContext(views[mixer], None) for mixer in mixers]


def run_layers(
    config: DecoderConfig,
    layers: Iterable[Any],
    stream: Residual,
    contexts: Sequence[LayerContext],
    states: Sequence[Any],
) -> tuple[list[Residual], tuple[Any, ...]]:
    """Returns the input and each layer's output, and the states as the layers leave them."""
    streams = [stream]
    new_states: list[Any] = []
    for spec, layer, context, state in zip(config.layers, layers, contexts, states, strict=True):
        if spec.mixer.kv_from is not None:
            state = new_states[spec.mixer.kv_from]
        stream, state = layer(stream, context, state)
        streams.append(stream)
        new_states.append(state)
    return streams, tuple(new_states)
