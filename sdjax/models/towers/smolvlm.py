"""SmolVLM's tower: SigLIP over a square crop, and one projection of each square of patches."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax import Array

from sdjax.image_sizes import MOST_CROPS_PER_SIDE
from sdjax.models.families import text_fields
from sdjax.models.family import activation_of, size_of
from sdjax.models.layers.weights import Linear, WeightSource
from sdjax.models.towers.layers import EncoderLayer, LayerNames, LayerNorm, ReshapedLinear
from sdjax.models.towers.tower import Patches, Tower, vision_config
from sdjax.models.vision_spec import CHANNELS, VisionSpec

_NAMES = LayerNames(
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Spec(VisionSpec):
    side: int  # A crop has this many patches a side.


class _Tower(Tower):
    MODULES = ("vision_model", "connector")
    LAYERS = "vision_model.encoder.layers"

    def __init__(self, spec: _Spec, source: WeightSource) -> None:
        super().__init__(spec, source)
        size, kernel = spec.hidden_size, (CHANNELS, spec.patch_size, spec.patch_size)
        self.side = spec.side
        self.patch_embedding = ReshapedLinear(
            source, "vision_model.embeddings.patch_embedding", (size, *kernel), bias=True
        )
        self.position_embedding = Linear(source, size, {"vision_model.embeddings.position_embedding": spec.side**2})
        self.layers = nnx.List([EncoderLayer(spec, _NAMES, own) for own in self.layer_sources(source)])
        self.norm = LayerNorm(source, "vision_model.post_layernorm", size, spec.norm_eps)
        projection = {"connector.modality_projection.proj": spec.output_size}
        self.projection = Linear(source, spec.patches_per_token * size, projection)

    def encode(self, values: Array, patches: Patches) -> Array:
        if len(values) != self.side**2:
            raise ValueError(f"the tower takes crops of {self.side**2} patches, but this one has {len(values)}")
        rows, columns = patches.positions.T
        x = self.patch_embedding.in_float32(values.reshape(len(values), -1), None)
        x += self.position_embedding.embed(rows * self.side + columns)
        for layer in self.layers:
            x = layer(x, patches)
        return self.projection(self.norm(x, patches.backend).reshape(-1, self.projection.inputs))


def read_vision(fields: Mapping[str, Any]) -> VisionSpec:
    hf = vision_config(fields)
    side = size_of(hf, "image_size") // size_of(hf, "patch_size")
    merge_size = fields.get("scale_factor", 2)
    heads = size_of(hf, "num_attention_heads")
    if side % merge_size or size_of(hf, "hidden_size") % heads:
        raise ValueError("scale_factor must divide a crop's patches, and num_attention_heads the hidden size")
    tokens = (side // merge_size) ** 2
    return _Spec(
        tower=_Tower,
        image_token_id=fields.get("image_token_id", 128257),
        max_image_tokens=(MOST_CROPS_PER_SIDE**2 + 1) * tokens,  # The last crop is the whole image, shrunk.
        max_tile_tokens=tokens,
        patch_size=hf.patch_size,
        merge_size=merge_size,
        hidden_size=hf.hidden_size,
        output_size=text_fields(fields).get("hidden_size", 4096),
        num_layers=size_of(hf, "num_hidden_layers"),
        heads=heads,
        kv_heads=heads,
        head_size=hf.hidden_size // heads,
        intermediate_size=size_of(hf, "intermediate_size"),
        activation=activation_of(hf, "hidden_act"),
        norm_eps=hf.layer_norm_eps,
        side=side,
    )
