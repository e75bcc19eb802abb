"""SmolLM3 is Llama with no rope in every fourth layer."""

from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, attention_biases, decoder_config, llama_layer, windows_of


def _smollm3(hf: Any) -> DecoderConfig:
    layer = llama_layer(hf, hf.mlp_bias, **attention_biases(hf))
    rope = layer.attention.rope
    layers = [
        layer.with_mixer(window=window, rope=rope if has_rope else rope.switched_off())
        for window, has_rope in zip(windows_of(hf), hf.no_rope_layers, strict=False)
    ]
    return decoder_config(hf, layers)


FAMILIES = (Family("smollm3", ("SmolLM3ForCausalLM",), _smollm3),)
