"""SmolLM3 is Llama with no rope in every fourth layer."""

from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, decoder_config, llama_layer, windows_of
from sdjax.models.loading.gguf.header import GgufForm, Header


def _smollm3(hf: Any) -> DecoderConfig:
    layer = llama_layer(hf, hf.mlp_bias)
    rope = layer.attention.rope
    layers = [
        layer.with_mixer(window=window, rope=rope if has_rope else rope.switched_off())
        for window, has_rope in zip(windows_of(hf), hf.no_rope_layers, strict=False)
    ]
    return decoder_config(hf, layers)


def _from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    has_rope = header.get("attention.rope_pattern")
    return {"no_rope_layers": list(map(int, has_rope))} if has_rope else {}


FAMILIES = (
    Family("smollm3", ("SmolLM3ForCausalLM",), _smollm3, gguf=GgufForm("smollm3", _from_gguf, interleaves_rope=True)),
)
