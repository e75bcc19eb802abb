"""Qwen3.5's tower: a transformer over a whole image at its own size, and an MLP over each square of patches."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from sdjax.image_sizes import padded_tokens, pixel_limit
from sdjax.models.family import activation_of, size_of
from sdjax.models.layers.weights import Linear, WeightSource
from sdjax.models.towers.layers import EncoderLayer, LayerNames, LayerNorm, ReshapedLinear, axial_angles
from sdjax.models.towers.tower import Patches, Tower, vision_config
from sdjax.models.vision_spec import CHANNELS, VisionSpec

_NAMES = LayerNames("norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Spec(VisionSpec):
    frames: int  # A patch spans this many frames of a video, so an image is repeated.
    num_positions: int  # The learned positions are a square grid of this many, which is stretched over the image.
    rope_theta: float

    def with_processor_kwargs(self, mm_processor_kwargs: Mapping[str, Any] | None) -> VisionSpec:
        token_pixels = (self.patch_size * self.merge_size) ** 2
        tokens = max(1, pixel_limit(mm_processor_kwargs or {}, token_pixels) // token_pixels)
        return dataclasses.replace(self, max_image_tokens=tokens, max_tile_tokens=padded_tokens(tokens))


class _Tower(Tower):
    MODULES = ("visual",)
    LAYERS = "visual.blocks"
    spec: _Spec

    def __init__(self, spec: _Spec, source: WeightSource) -> None:
        super().__init__(spec, source)
        size, merged = spec.hidden_size, spec.patches_per_token * spec.hidden_size
        kernel = (CHANNELS, spec.frames, spec.patch_size, spec.patch_size)
        self.patch_embed = ReshapedLinear(source, "visual.patch_embed.proj", (size, *kernel), bias=True)
        self.pos_embed = Linear(source, size, {"visual.pos_embed": spec.num_positions})
        self.layers = nnx.List([EncoderLayer(spec, _NAMES, own) for own in self.layer_sources(source)])
        self.norm = LayerNorm(source, "visual.merger.norm", size, spec.norm_eps)
        self.up = Linear(source, merged, {"visual.merger.linear_fc1": merged}, bias=True)
        self.down = Linear(source, merged, {"visual.merger.linear_fc2": spec.output_size}, bias=True)

    def encode(self, values: Array, patches: Patches) -> Array:
        spec = self.spec
        frames = jnp.repeat(values[:, :, None], spec.frames, axis=2)
        x = self.patch_embed.in_float32(frames.reshape(len(values), -1), patches.live)
        x += self._position_embeddings(patches.positions)
        angles = axial_angles(patches.positions, spec.head_size, spec.rope_theta).reshape(2, len(x), 1, -1)
        for layer in self.layers:
            x = layer(x, patches, angles)
        merged = self.norm(x, patches.backend).reshape(-1, self.up.inputs)
        live = patches.live // spec.patches_per_token
        inner = jax.nn.gelu(self.up.in_float32(merged, live), approximate=False)
        return self.down(inner.astype(merged.dtype), live)

    def _position_embeddings(self, positions: Array) -> Array:
        """Interpolates between the four nearest learned positions. The grid's corners lie on the image's."""
        last = math.isqrt(self.spec.num_positions) - 1
        points = positions * last / jnp.maximum(positions.max(0, keepdims=True), 1)
        total = jnp.zeros((len(positions), self.spec.hidden_size))
        for step in ((0, 0), (0, 1), (1, 0), (1, 1)):
            corners = jnp.floor(points) + jnp.array([step])
            weights = (1 - jnp.abs(points - corners)).prod(1, keepdims=True)
            rows, columns = jnp.clip(corners.astype(jnp.int32), 0, last).T
            total += weights * self.pos_embed.embed(rows * (last + 1) + columns)
        return total


def read_vision(fields: Mapping[str, Any]) -> VisionSpec:
    hf = vision_config(fields)
    if getattr(hf, "deepstack_visual_indexes", None):
        raise ValueError(f"deepstack_visual_indexes={hf.deepstack_visual_indexes} is not supported")
    heads = size_of(hf, "num_heads")
    if size_of(hf, "hidden_size") % (4 * heads):
        raise ValueError(f"hidden_size={hf.hidden_size} must give each of {heads} heads a multiple of 4")
    spec = _Spec(
        tower=_Tower,
        image_token_id=fields.get("image_token_id", 248056),
        max_image_tokens=0,
        max_tile_tokens=0,
        patch_size=size_of(hf, "patch_size"),
        merge_size=size_of(hf, "spatial_merge_size"),
        hidden_size=hf.hidden_size,
        output_size=size_of(hf, "out_hidden_size"),
        num_layers=size_of(hf, "depth"),
        heads=heads,
        kv_heads=heads,
        head_size=hf.hidden_size // heads,
        intermediate_size=size_of(hf, "intermediate_size"),
        activation=activation_of(hf, "hidden_act"),
        frames=size_of(hf, "temporal_patch_size"),
        num_positions=size_of(hf, "num_position_embeddings"),
        rope_theta=float(hf.rope_parameters["rope_theta"]),
    )
    return spec.with_processor_kwargs(None)  # That sets the limits.
