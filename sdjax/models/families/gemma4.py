"""Gemma 4: dense, with experts beside each MLP, and the E models, which share KV and give each layer an embedding.

Its sliding and global layers differ in head size, KV heads and rope.
"""

import dataclasses
import functools
import re
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from sdjax.models.config import DecoderConfig
from sdjax.models.decoder import Decoder
from sdjax.models.family import Family, activation_of, attention, decoder_config, size_of, text_tensor, windows_of
from sdjax.models.layers.decoder_layer import DecoderLayer
from sdjax.models.layers.feed_forward import ExpertMLPs, choose_experts, router_projection
from sdjax.models.layers.weights import Linear, RMSNorm, Vector, WeightSource
from sdjax.models.loading.gguf.header import GgufForm, Header
from sdjax.models.specs import ExpertsSpec, LayerSpec, MLPSpec, NormSpec
from sdjax.models.towers.gemma4 import read_unified_vision, read_vision
from sdjax.ops.backend import Backend
from sdjax.ops.norm import Residual, rms_norm
from sdjax.ops.tokenwise import gated


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LayerSpec(LayerSpec):
    input_size: int  # The layer's own embedding of each token is this wide, or 0 if it has none.


class _Router(nnx.Module):
    def __init__(self, spec: ExpertsSpec, hidden_size: int, eps: float, source: WeightSource) -> None:
        self.spec = spec
        self.eps = eps
        self.proj = router_projection(source, "proj", hidden_size, spec.count)
        self.scale = Vector(source, "scale", hidden_size)
        self.per_expert_scale = Vector(source, "per_expert_scale", spec.count)

    def __call__(self, x: Array, live: Array | None, backend: Backend) -> tuple[Array, Array]:
        normed = rms_norm(x, self.scale() * x.shape[1] ** -0.5, self.eps, backend)
        chosen, weights = choose_experts(self.spec, self.proj.in_float32(normed, live), live, backend)
        return chosen, weights * self.per_expert_scale()[chosen]


class _Layer(DecoderLayer):
    def __init__(self, spec: _LayerSpec, hidden_size: int, source: WeightSource) -> None:
        super().__init__(dataclasses.replace(spec, experts=None), hidden_size, source)
        norm = functools.partial(RMSNorm, source, size=hidden_size, eps=spec.norm.eps)
        self.has_experts = spec.experts is not None
        if spec.experts:
            self.router = _Router(spec.experts, hidden_size, spec.norm.eps, source / "router")
            self.experts = ExpertMLPs(spec.experts, hidden_size, source)
            self.post_feedforward_layernorm_1 = norm("post_feedforward_layernorm_1")
            self.pre_feedforward_layernorm_2 = norm("pre_feedforward_layernorm_2")
            self.post_feedforward_layernorm_2 = norm("post_feedforward_layernorm_2")
        if spec.input_size:
            self.per_layer_input_gate = Linear(source, hidden_size, {"per_layer_input_gate": spec.input_size})
            self.per_layer_projection = Linear(source, spec.input_size, {"per_layer_projection": hidden_size})
            self.post_per_layer_input_norm = norm("post_per_layer_input_norm")
        self.layer_scalar = Vector(source, "layer_scalar", 1)

    def feed_forward(self, x: Array, normed: Array, live: Array | None, backend: Backend) -> Array:
        dense = super().feed_forward(x, normed, live, backend)
        if not self.has_experts:
            return dense
        sparse = self.experts(self.pre_feedforward_layernorm_2(x, backend), *self.router(x, live, backend), backend)
        dense = self.post_feedforward_layernorm_1(dense.sum(0), backend)
        return (dense + self.post_feedforward_layernorm_2(sparse, backend))[None]

    def finish(self, stream: Residual, layer_input: Array | None, live: Array | None) -> Residual:
        update = stream.update.sum(0)
        if layer_input is not None:
            assert self.spec.mlp
            gate = self.per_layer_input_gate(stream.total(), live)
            mixed = gated(self.spec.mlp.activation, gate, layer_input, stream.backend).astype(stream.x.dtype)
            update += self.post_per_layer_input_norm(self.per_layer_projection(mixed, live), stream.backend)
        scalar = self.layer_scalar()[0].astype(jnp.float32)
        return Residual.start(((stream.x + update) * scalar).astype(stream.x.dtype), stream.backend)


class _WithLayerInputs(Decoder):
    """An E model."""

    def __init__(self, config: DecoderConfig, source: WeightSource) -> None:
        super().__init__(config, source)
        first = config.layers[0]
        assert isinstance(first, _LayerSpec)
        body = source / "model"
        width = config.num_layers * first.input_size
        self.embed_tokens_per_layer = Linear(body.for_lookup(), width, {"embed_tokens_per_layer": config.vocab_size})
        self.per_layer_model_projection = Linear(body, config.hidden_size, {"per_layer_model_projection": width})
        self.per_layer_projection_norm = RMSNorm(body, "per_layer_projection_norm", first.input_size, config.norm_eps)

    def layer_inputs(self, tokens: Array, embedded: Array, live: Array | None, backend: Backend) -> list[Array | None]:
        shape = (len(tokens), self.config.num_layers, -1)
        projected = self.per_layer_model_projection(embedded, live).reshape(shape) * self.config.hidden_size**-0.5
        own = self.embed_tokens_per_layer.embed(tokens).astype(embedded.dtype).reshape(shape)
        normed = self.per_layer_projection_norm(projected, backend)
        inputs = (normed + own * self.rounded(own.shape[2] ** 0.5)) * 2**-0.5
        return list(inputs.swapaxes(0, 1))


@dataclasses.dataclass(frozen=True)
class _Rename:
    """Leaves out the keys' and values' weights of the layers that share them, which a checkpoint may still hold."""

    first_sharing: int

    def __call__(self, name: str) -> str | None:
        found = re.search(r"layers\.(\d+)\.self_attn\.[kv]_", name)
        return None if found and int(found[1]) >= self.first_sharing else text_tensor(name)


def _gemma4(hf: Any) -> DecoderConfig:
    if hf.use_bidirectional_attention == "all":
        raise ValueError("use_bidirectional_attention='all' is not supported, since that model is not causal")
    input_size = getattr(hf, "hidden_size_per_layer_input", 0) or 0
    if input_size and hf.vocab_size_per_layer_input != hf.vocab_size:
        raise ValueError(f"vocab_size_per_layer_input={hf.vocab_size_per_layer_input} must equal vocab_size")
    first_sharing = size_of(hf, "num_hidden_layers") - hf.num_kv_shared_layers
    last_of_type = {kind: index for index, kind in enumerate(hf.layer_types[: max(first_sharing, 0)])}
    layers = []
    for index, kind in enumerate(hf.layer_types):
        if index >= first_sharing and kind not in last_of_type:
            raise ValueError(f"num_kv_shared_layers={hf.num_kv_shared_layers} leaves no {kind} layer to share KV")
        layers.append(gemma4_layer(hf, index, last_of_type[kind] if index >= first_sharing else None))
    return decoder_config(
        hf,
        layers,
        embedding_scale=hf.hidden_size**0.5,
        embedding_holds_scale=True,
        overflows_float16=True,
        pad_token_id=hf.pad_token_id or 0,
        logit_cap=hf.final_logit_softcapping,
        decoder=_WithLayerInputs if input_size else None,
        rename=_Rename(first_sharing),
    )


def gemma4_layer(hf: Any, index: int, kv_from: int | None) -> LayerSpec:
    """Returns the spec of one layer. Gemma's assistant is made of these too."""
    window = windows_of(hf)[index]
    mixer = attention(
        hf.per_layer_config[index],
        hf.rope_parameters[hf.layer_types[index]],
        window=window,
        scale=1.0,
        qk_norm="weighted",
        value_norm=True,
        keys_as_values=hf.attention_k_eq_v and window is None,
        kv_from=kv_from,
    )
    activation = activation_of(hf, "hidden_activation")
    widening = 2 if hf.use_double_wide_mlp and kv_from is not None else 1
    experts = None
    if getattr(hf, "enable_moe_block", False):
        experts = ExpertsSpec(
            count=size_of(hf, "num_experts"),
            chosen=size_of(hf, "top_k_experts"),
            size=size_of(hf, "moe_intermediate_size"),
            activation=activation,
        )
    return _LayerSpec(
        mixer=mixer,
        mlp=MLPSpec(widening * size_of(hf, "intermediate_size"), activation),
        experts=experts,
        norm=NormSpec(hf.rms_norm_eps),
        post_norm=NormSpec(hf.rms_norm_eps),
        layer_class=_Layer,
        input_size=getattr(hf, "hidden_size_per_layer_input", 0) or 0,
    )


def _from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    """Returns the family's own fields.

    Sizes that differ between layers are lists. Pairs that do not turn have their frequency divided by 1e30.
    """
    kinds = header.layer_types()
    sliding, full = kinds.index("sliding_attention"), kinds.index("full_attention")
    sizes, kv_heads = (common[name] for name in ("intermediate_size", "num_key_value_heads"))
    sizes, kv_heads = (one if isinstance(one, list) else [one] * len(kinds) for one in (sizes, kv_heads))
    turning_share = float((header.floats("rope_freqs.weight") == 1).mean())
    turning = {"rope_type": "proportional", "partial_rotary_factor": turning_share}
    has_values = any(f"blk.{full}.{name}.weight" in header.tensors for name in ("attn_v", "attn_qkv"))
    return {
        "layer_types": kinds,
        "sliding_window": header["attention.sliding_window"],
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "head_dim": header["attention.key_length_swa"],
        "global_head_dim": header["attention.key_length"],
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": header.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": header.get("final_logit_softcapping"),
        "enable_moe_block": bool(header.get("expert_count")),
        "num_experts": header.get("expert_count"),
        "top_k_experts": header.get("expert_used_count"),
        "moe_intermediate_size": header.get("expert_feed_forward_length"),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", 10000.0)},
            "full_attention": common["rope_parameters"] | turning,
        },
    }


FAMILIES = (
    Family(
        "gemma4_text",
        ("Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"),
        _gemma4,
        "gemma4",
        GgufForm("gemma4", _from_gguf),
        read_vision,
    ),
    Family(
        "gemma4_unified_text",
        ("Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedForCausalLM"),
        _gemma4,
        "gemma4_unified",
        read_vision=read_unified_vision,
    ),
)
