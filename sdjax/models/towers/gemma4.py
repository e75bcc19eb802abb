"""Gemma 4's towers: a transformer whose squares of patches are averaged, and the unified models', with no layers."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from sdjax.image_sizes import DEFAULT_SOFT_TOKENS, stated_soft_tokens
from sdjax.models.families import complete, text_fields
from sdjax.models.family import activation_of, size_of
from sdjax.models.layers.weights import Linear, RMSNorm, Vector, WeightSource
from sdjax.models.towers.attention import attend
from sdjax.models.towers.layers import LayerNorm, axial_angles, reshaping
from sdjax.models.towers.tower import Patches, Tower, vision_config
from sdjax.models.vision_spec import CHANNELS, VisionSpec
from sdjax.ops.heads import rotate
from sdjax.ops.norm import rms_norm
from sdjax.ops.tokenwise import gated

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_LAYER_NORM_EPS = 1e-5  # The unified tower's layer norms have torch's default.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Spec(VisionSpec):
    num_positions: int  # Each axis has this many learned positions.
    rope_theta: float = 0.0
    clips: bool = False  # Each projection clips its inputs and outputs to stored bounds.
    standardizes: bool = False

    def with_processor_kwargs(self, mm_processor_kwargs: Mapping[str, Any] | None) -> VisionSpec:
        tokens = stated_soft_tokens(mm_processor_kwargs or {}) or self.max_image_tokens
        return dataclasses.replace(self, max_image_tokens=tokens, max_tile_tokens=tokens)


class _ClippedLinear(nnx.Module):
    def __init__(self, spec: _Spec, source: WeightSource, name: str, inputs: int, outputs: int) -> None:
        self.linear = Linear(source, inputs, {f"{name}.linear": outputs})
        self.bounds = nnx.List([Vector(source, f"{name}.{bound}") for bound in _BOUNDS if spec.clips])

    def __call__(self, x: Array, live: Array) -> Array:
        """Returns the product in float32."""
        if not self.bounds:
            return self.linear.in_float32(x, live)
        input_min, input_max, output_min, output_max = (bound()[0] for bound in self.bounds)
        y = self.linear.in_float32(jnp.clip(x, input_min, input_max), live)
        return jnp.clip(y, output_min, output_max)


class _Layer(nnx.Module):
    def __init__(self, spec: _Spec, source: WeightSource) -> None:
        size, inner = spec.hidden_size, spec.intermediate_size
        linear = functools.partial(_ClippedLinear, spec, source)
        norm = functools.partial(RMSNorm, source, eps=spec.norm_eps)
        self.spec = spec
        self.input_layernorm = norm("input_layernorm", size)
        self.q_proj = linear("self_attn.q_proj", size, spec.heads * spec.head_size)
        self.k_proj = linear("self_attn.k_proj", size, spec.kv_heads * spec.head_size)
        self.v_proj = linear("self_attn.v_proj", size, spec.kv_heads * spec.head_size)
        self.o_proj = linear("self_attn.o_proj", spec.heads * spec.head_size, size)
        self.q_norm = norm("self_attn.q_norm", spec.head_size)
        self.k_norm = norm("self_attn.k_norm", spec.head_size)
        self.post_attention_layernorm = norm("post_attention_layernorm", size)
        self.pre_feedforward_layernorm = norm("pre_feedforward_layernorm", size)
        self.gate_proj = linear("mlp.gate_proj", size, inner)
        self.up_proj = linear("mlp.up_proj", size, inner)
        self.down_proj = linear("mlp.down_proj", inner, size)
        self.post_feedforward_layernorm = norm("post_feedforward_layernorm", size)

    def __call__(self, x: Array, patches: Patches, angles: Array, dtype: Any) -> Array:
        live, backend = patches.live, patches.backend
        attended = self._attention(self.input_layernorm(x, backend).astype(dtype), patches, angles)
        x += self.post_attention_layernorm(attended, backend)
        normed = self.pre_feedforward_layernorm(x, backend).astype(dtype)
        inner = gated(self.spec.activation, self.gate_proj(normed, live), self.up_proj(normed, live), backend)
        return x + self.post_feedforward_layernorm(self.down_proj(inner.astype(dtype), live), backend)

    def _attention(self, x: Array, patches: Patches, angles: Array) -> Array:
        live, backend, size = patches.live, patches.backend, self.spec.head_size
        q, k, v = (part(x, live).reshape(len(x), -1, size) for part in (self.q_proj, self.k_proj, self.v_proj))
        q = _rotate_halves(self.q_norm(q, backend), angles) * size**0.5  # Gemma does not scale its scores down.
        k = _rotate_halves(self.k_norm(k, backend), angles)
        v = rms_norm(v, None, self.spec.norm_eps, backend)
        return self.o_proj(attend(q.astype(x.dtype), k.astype(x.dtype), v.astype(x.dtype), live, backend), live)


def _rotate_halves(x: Array, angles: Array) -> Array:
    """Turns the first half of each head by the patch's column, and the second by its row."""
    by_column, by_row = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([rotate(by_column, angles[:, :, 1:]), rotate(by_row, angles[:, :, :1])], axis=-1)


class _Tower(Tower):
    MODULES = ("vision_tower", "embed_vision")
    LAYERS = "vision_tower.encoder.layers"
    INNER_ARRAYS = 5
    spec: _Spec

    def __init__(self, spec: _Spec, source: WeightSource) -> None:
        super().__init__(spec, source)
        size, embedder = spec.hidden_size, "vision_tower.patch_embedder"
        self.input_proj = Linear(source, CHANNELS * spec.patch_size**2, {f"{embedder}.input_proj": size})
        table = reshaping(source, (2, spec.num_positions, size), ending="")
        self.position_table = Linear(table, size, {f"{embedder}.position_embedding_table": 2 * spec.num_positions})
        self.layers = nnx.List([_Layer(spec, own) for own in self.layer_sources(source)])
        if spec.standardizes:
            self.std_bias = Vector(source, "vision_tower.std_bias", size, wide=True)
            self.std_scale = Vector(source, "vision_tower.std_scale", size, wide=True)
        self.projection = Linear(source, size, {"embed_vision.embedding_projection": spec.output_size})

    def encode(self, values: Array, patches: Patches) -> Array:
        spec = self.spec
        rows, columns = patches.positions.T
        channels_last = values.swapaxes(1, 2).reshape(len(values), -1)
        x = self.input_proj.in_float32((2 * channels_last - 1).astype(self.activation_dtype), patches.live)
        x += self.position_table.embed(columns)
        x += self.position_table.embed(spec.num_positions + rows)
        angles = axial_angles(patches.positions, spec.head_size, spec.rope_theta)
        for layer in self.layers:
            x = layer(x, patches, angles, self.activation_dtype)
        pooled = x.reshape(-1, spec.patches_per_token, spec.hidden_size).mean(1) * spec.hidden_size**0.5
        if spec.standardizes:
            pooled = (pooled - self.std_bias()[None, :]) * self.std_scale()[None, :]
        return self.projection(rms_norm(pooled, None, spec.norm_eps, patches.backend).astype(self.activation_dtype))


class _UnifiedTower(Tower):
    """Projects each token's pixels, and leaves all else to the text model."""

    MODULES = ("vision_embedder", "embed_vision")
    spec: _Spec

    def __init__(self, spec: _Spec, source: WeightSource) -> None:
        super().__init__(spec, source)
        size, inputs = spec.hidden_size, spec.patches_per_token * CHANNELS * spec.patch_size**2
        self.patch_ln1 = LayerNorm(source, "patch_ln1", inputs, _LAYER_NORM_EPS)
        self.patch_dense = Linear(source, inputs, {"patch_dense": size}, bias=True)
        self.patch_ln2 = LayerNorm(source, "patch_ln2", size, _LAYER_NORM_EPS)
        table = reshaping(source, (spec.num_positions, 2, size), ending="")
        self.position_table = Linear(table, size, {"pos_embedding": 2 * spec.num_positions})
        self.pos_norm = LayerNorm(source, "pos_norm", size, _LAYER_NORM_EPS)
        self.projection = Linear(source, size, {"embedding_projection": spec.output_size})

    @classmethod
    def rename(cls, name: str) -> str | None:
        """Keeps only the layer's own name, since transformers nests these in other modules than the files do."""
        own = super().rename(name)
        return own and own.partition(".")[2].removeprefix("multimodal_embedder.")

    def encode(self, values: Array, patches: Patches) -> Array:
        spec, backend = self.spec, patches.backend
        squares = values.reshape(-1, spec.merge_size, spec.merge_size, CHANNELS, spec.patch_size, spec.patch_size)
        row_by_row = squares.transpose(0, 1, 4, 2, 5, 3).reshape(len(squares), -1)
        x = self.patch_dense.in_float32(self.patch_ln1(row_by_row, backend), None)
        x = self.patch_ln2(x, backend).astype(jnp.float32)
        rows, columns = patches.positions[:: spec.patches_per_token].T // spec.merge_size
        x += self.position_table.embed(2 * columns)
        x += self.position_table.embed(2 * rows + 1)
        return self.projection(rms_norm(self.pos_norm(x, backend), None, spec.norm_eps, backend))


def read_vision(fields: Mapping[str, Any]) -> VisionSpec:
    hf = vision_config(fields)
    if size_of(hf, "head_dim") % 4 or size_of(hf, "num_attention_heads") % size_of(hf, "num_key_value_heads"):
        raise ValueError("head_dim must be a multiple of 4, and num_attention_heads of num_key_value_heads")
    return _Spec(
        **_common_fields(fields, hf),
        tower=_Tower,
        hidden_size=size_of(hf, "hidden_size"),
        num_layers=size_of(hf, "num_hidden_layers"),
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_size=hf.head_dim,
        intermediate_size=size_of(hf, "intermediate_size"),
        activation=activation_of(hf, "hidden_activation"),
        num_positions=size_of(hf, "position_embedding_size"),
        rope_theta=float(hf.rope_parameters["rope_theta"]),
        clips=hf.use_clipped_linears,
        standardizes=hf.standardize,
    )


def read_unified_vision(fields: Mapping[str, Any]) -> VisionSpec:
    hf = vision_config(fields)
    no_layers: dict[str, Any] = dict.fromkeys(("num_layers", "heads", "kv_heads", "head_size", "intermediate_size"), 0)
    return _Spec(
        **_common_fields(fields, hf),
        **no_layers,
        tower=_UnifiedTower,
        hidden_size=size_of(hf, "mm_embed_dim"),
        num_positions=size_of(hf, "mm_posemb_size"),
    )


def _common_fields(fields: Mapping[str, Any], hf: Any) -> dict[str, Any]:
    text = complete(text_fields(fields) | {"model_type": f"{fields['model_type']}_text"})
    tokens = fields.get("vision_soft_tokens_per_image") or DEFAULT_SOFT_TOKENS
    return {
        "image_token_id": fields.get("image_token_id", 258880),
        "max_image_tokens": tokens,
        "max_tile_tokens": tokens,
        "bidirectional": text.use_bidirectional_attention == "vision",
        "patch_size": size_of(hf, "patch_size"),
        "merge_size": size_of(hf, "pooling_kernel_size"),
        "output_size": text.hidden_size,
        "norm_eps": hf.rms_norm_eps,
    }
