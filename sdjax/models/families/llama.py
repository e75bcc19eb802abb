"""Llama, and Mistral, which may have one window for all its layers."""

from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, decoder_config, llama_layer, size_of
from sdjax.models.loading.gguf.header import GgufForm, Header


def _llama(hf: Any) -> DecoderConfig:
    layer = llama_layer(hf, hf.mlp_bias)
    return decoder_config(hf, [layer] * size_of(hf, "num_hidden_layers"))


def _mistral(hf: Any) -> DecoderConfig:
    layer = llama_layer(hf, window=hf.sliding_window, qkv_bias=False, output_bias=False)
    return decoder_config(hf, [layer] * size_of(hf, "num_hidden_layers"))


def _from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    """Refuses a Llama with experts. GGUF also has Mistral as Llama, without its window."""
    if header.get("expert_count"):
        raise ValueError("a Llama with experts, such as Mixtral, is not supported")
    return {}


FAMILIES = (
    Family("llama", ("LlamaForCausalLM",), _llama, gguf=GgufForm("llama", _from_gguf, interleaves_rope=True)),
    Family("mistral", ("MistralForCausalLM",), _mistral),
)
