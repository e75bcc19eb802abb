"""Llama, and Mistral, which may have one window for all its layers."""

from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, attention_biases, decoder_config, llama_layer, size_of


def _llama(hf: Any) -> DecoderConfig:
    layer = llama_layer(hf, hf.mlp_bias, **attention_biases(hf))
    return decoder_config(hf, [layer] * size_of(hf, "num_hidden_layers"))


def _mistral(hf: Any) -> DecoderConfig:
    layer = llama_layer(hf, window=hf.sliding_window)
    return decoder_config(hf, [layer] * size_of(hf, "num_hidden_layers"))


FAMILIES = (
    Family("llama", ("LlamaForCausalLM",), _llama),
    Family("mistral", ("MistralForCausalLM",), _mistral),
)
