"""EAGLE-3 (Li et al. 2025): EAGLE's proposer, on features from three of the target's layers, and a small vocabulary."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sdjax.models import DecoderConfig
from sdjax.models.layers.attention import Attention
from sdjax.models.layers.decoder_layer import LayerContext, make_layers, run_layers
from sdjax.models.layers.feed_forward import MLP
from sdjax.models.layers.weights import Linear, RMSNorm, WeightSource
from sdjax.models.loading.tensors import Tensors
from sdjax.ops.attention import KVPool
from sdjax.ops.norm import Residual
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.eagle import Eagle, EagleHead
from sdjax.spec.proposers.features import DraftVocabulary

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


@dataclasses.dataclass(frozen=True)
class Eagle3Config:
    layers: DecoderConfig
    features: int  # how many of the target's layers it reads
    target_size: int  # and how wide each is
    outputs: int | None  # None borrows the target's projection
    vocabulary: DraftVocabulary | None = None
    embeds: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class _FirstLayer(nnx.Module):
    """A decoder layer whose attention reads the token beside the state. Only the state goes on."""

    def __init__(self, config: Eagle3Config, source: WeightSource) -> None:
        spec, size, eps = config.layers.layers[0], config.layers.hidden_size, config.layers.norm_eps
        assert spec.mlp
        self.normed_residual = config.norm_before_residual
        self.input_layernorm = RMSNorm(source, "input_layernorm", size, eps)
        self.hidden_norm = RMSNorm(source, "hidden_norm", size, eps)
        self.self_attn = Attention(spec.attention, size, eps, source / "self_attn", inputs=2 * size)
        self.post_attention_layernorm = RMSNorm(source, "post_attention_layernorm", size, eps)
        self.mlp = MLP(spec.mlp, size, source / "mlp")

    def __call__(self, embedded: Array, stream: Residual, context: LayerContext, pool: Any) -> tuple[Residual, Any]:
        live = context.live
        state, normed = self.hidden_norm.after(stream)
        _, token = self.input_layernorm.after(Residual.start(embedded, stream.backend))
        both = jnp.concatenate([token, normed], axis=1)
        attended, pool = self.self_attn(both, context.view, pool, live, stream.backend)
        kept = normed if self.normed_residual else state
        x, normed = self.post_attention_layernorm.after(Residual(kept, attended, stream.backend))
        return Residual(x, self.mlp(normed, live, stream.backend), stream.backend), pool


class Eagle3Layers(EagleHead):
    def __init__(self, config: Eagle3Config, source: WeightSource) -> None:
        layers, size, eps = config.layers, config.layers.hidden_size, config.layers.norm_eps
        super().__init__(source, size, layers.vocab_size if config.embeds else None, config.outputs, config.vocabulary)
        self.config = layers
        self.feature_size = config.features * config.target_size
        self.settings = config
        self.input_norm = RMSNorm(source, "input_norm", self.feature_size, eps) if config.norm_before_fc else None
        each = range(config.features * config.fc_norm)
        self.fc_norm = nnx.List([RMSNorm(source / "fc_norm", str(i), config.target_size, eps) for i in each])
        self.fc = Linear(source, self.feature_size, {"fc": size})
        later = make_layers(layers, source, first=1)
        self.layers = nnx.List([_FirstLayer(config, source / "layers.0"), *later])
        self.norm = RMSNorm(source, "norm", size, eps)

    def fuse(self, features: Float[Array, "n features"], live: Array | None) -> Float[Array, "n hidden"]:
        if self.input_norm:
            features = self.input_norm(features)
        if self.fc_norm:
            parts = jnp.split(features, len(self.fc_norm), axis=1)
            features = jnp.concatenate([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], axis=1)
        return self.fc(features, live)

    def __call__(
        self, embedded: Array, state: Array, contexts: Sequence[LayerContext], pools: Sequence[Any]
    ) -> tuple[Array, tuple[KVPool, ...]]:
        first, *later = self.layers
        layers = [functools.partial(first, embedded), *later]
        streams, written = run_layers(self.config, layers, Residual.start(state, self.backend), contexts, pools)
        return self.norm.after(streams[-1])[1] if self.settings.norm_output else streams[-1].total(), written

    @property
    def fusing_modules(self) -> list[Any]:
        return [self.fc]

    def readout(self, state: Array) -> Array:
        return state if self.settings.norm_output else self.norm.after(Residual.start(state, self.backend))[1]

    def own_name(self, name: str) -> str | None:
        return _rename(name)


def default_layers(target: DecoderConfig) -> list[int]:
    """Returns the layers that a checkpoint reads if it names none."""
    return [2, target.num_layers // 2, target.num_layers - 3]


def trained_layers(target: DecoderConfig) -> tuple[int, ...]:
    """Returns the layers that `sdjax train` chooses."""
    return tuple(min(max(layer, 0), target.num_layers - 1) for layer in default_layers(target))


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    fields = checkpoint.fields
    named = "eagle3" in f"{fields.get('architectures')} {fields.get('speculators_model_type')}".lower()
    if named or "draft_vocab_size" in fields:
        return True
    has_one_layer = fields.get("num_hidden_layers") == 1
    return has_one_layer and checkpoint.tensors(_rename).has("layers.0.hidden_norm.weight", False)


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    fields, target = checkpoint.fields, checkpoint.target
    if fields.get("architectures") == ["PEagleDraftModel"] or fields.get("speculators_model_type") == "peagle":
        raise ValueError("P-EAGLE, which drafts all its tokens at once, is not supported")
    checkpoint.refuse_unusual({"use_aux_hidden_state": True, "parallel_drafting": False})
    config = checkpoint.layer_config()
    stated_size = checkpoint.size("target_hidden_size", config.hidden_size)
    checkpoint.expect("target_hidden_size", stated_size, target.hidden_size)
    nested = fields["eagle_config"] if isinstance(fields.get("eagle_config"), dict) else {}
    layers = _feature_layers(checkpoint, nested.get(_LAYER_IDS))
    flags = {name: bool(fields.get(name) or nested.get(name)) for name in _FLAGS}

    def build(tensors: Tensors, source: WeightSource) -> Eagle3Layers:
        outputs, vocabulary = checkpoint.vocabulary(tensors)
        same_size = config.hidden_size == target.hidden_size
        embeds = tensors.has("embed_tokens.weight", bool(fields.get("has_embed_tokens"))) or not same_size
        projects = tensors.has("lm_head.weight", True) or vocabulary or not same_size
        sizes = len(layers), target.hidden_size, outputs if projects else None
        return Eagle3Layers(Eagle3Config(config, *sizes, vocabulary, embeds, **flags), source)

    proposer = Eagle(**checkpoint.proposer_settings(), layers=layers, logit_scale=checkpoint.logit_scale)
    return Drafter(proposer, checkpoint.loader(build, _rename))


def _feature_layers(checkpoint: DrafterCheckpoint, nested_ids: Any) -> tuple[int, ...]:
    """Returns the target's layers whose inputs it reads.

    `target_layer_ids` and the usual key under `eagle_config` count the layers' outputs, and other keys their inputs.
    Format 1 of `sdjax train` may also have nested ids that count inputs. It names its base model, which other trainers
    do not.
    """
    if ids := checkpoint.fields.get(_LAYER_IDS):
        return checkpoint.feature_layers(_LAYER_IDS, ids)
    for name, shift in (("target_layer_ids", 1), ("layer_ids", 0)):
        if ids := checkpoint.flat_fields.get(name):
            return checkpoint.feature_layers(name, ids, shift)
    if not nested_ids:
        return checkpoint.feature_layers(_LAYER_IDS, default_layers(checkpoint.target))
    is_ours = "base_model_name_or_path" in checkpoint.fields and nested_ids == list(trained_layers(checkpoint.target))
    return checkpoint.feature_layers(_LAYER_IDS, nested_ids, shift=0 if is_ours else 1)


def _rename(name: str) -> str | None:
    """Returns a tensor's name here, or None for the target's last layers, of which `speculators` may store copies."""
    return None if name.startswith("verifier_") else re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model."))
