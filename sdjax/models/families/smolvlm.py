"""SmolVLM, and Idefics3, which it is a small form of: a Llama with a SigLIP tower."""

from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, decoder_config, llama_layer, size_of, text_tensor
from sdjax.models.towers.smolvlm import read_vision


def _smolvlm(hf: Any) -> DecoderConfig:
    layer = llama_layer(hf, hf.mlp_bias)
    return decoder_config(hf, [layer] * size_of(hf, "num_hidden_layers"), rename=_rename)


def _rename(name: str) -> str | None:
    return text_tensor(name.replace("model.text_model.", "model.", 1))


FAMILIES = (
    Family("llama", ("Idefics3ForConditionalGeneration",), _smolvlm, "idefics3", read_vision=read_vision),
    Family("llama", ("SmolVLMForConditionalGeneration",), _smolvlm, "smolvlm", read_vision=read_vision),
)
