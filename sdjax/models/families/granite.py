"""Granite is Llama with four multipliers. Its form with experts has them in every layer."""

import dataclasses
from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, activation_of, decoder_config, llama_layer, size_of
from sdjax.models.loading.gguf.header import GgufForm, Header
from sdjax.models.specs import ExpertsSpec

# The published files and transformers' modules have different names for these.
_EXPERT_TENSORS = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.weight": "router.weight",
}


def _granite(hf: Any) -> DecoderConfig:
    if not hf.logits_scaling > 0:
        raise ValueError(f"logits_scaling must be positive, not {hf.logits_scaling}")
    mlp_bias = getattr(hf, "mlp_bias", False)
    layer = llama_layer(hf, mlp_bias, scale=float(hf.attention_multiplier))
    layer = dataclasses.replace(layer, residual_scale=float(hf.residual_multiplier))
    scales = {"embedding_scale": float(hf.embedding_multiplier), "logit_scale": 1 / hf.logits_scaling}
    return decoder_config(hf, [layer] * size_of(hf, "num_hidden_layers"), **scales)


def _granite_moe(hf: Any) -> DecoderConfig:
    experts = ExpertsSpec(
        count=size_of(hf, "num_local_experts"),
        chosen=size_of(hf, "num_experts_per_tok"),
        size=size_of(hf, "intermediate_size"),
        activation=activation_of(hf, "hidden_act"),
        module="block_sparse_moe",
        router="router",
    )
    dense = dataclasses.replace(_granite(hf), rename=_rename)
    return dense.with_layers(dataclasses.replace(layer, mlp=None, experts=experts) for layer in dense.layers)


def _rename(name: str) -> str:
    layer, module, tensor = name.partition("block_sparse_moe.")
    return layer + module + _EXPERT_TENSORS.get(tensor, tensor)


def _from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    return {
        "attention_multiplier": header.get("attention.scale") or common["head_dim"] ** -0.5,
        "embedding_multiplier": header.get("embedding_scale", 1.0),
        "residual_multiplier": header.get("residual_scale", 1.0),
        "logits_scaling": header.get("logit_scale", 1.0),
    }


def _moe_from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    experts = {"num_local_experts": header["expert_count"], "num_experts_per_tok": header["expert_used_count"]}
    return _from_gguf(header, common) | experts


FAMILIES = (
    Family("granite", ("GraniteForCausalLM",), _granite, gguf=GgufForm("granite", _from_gguf, interleaves_rope=True)),
    Family(
        "granitemoe",
        ("GraniteMoeForCausalLM",),
        _granite_moe,
        gguf=GgufForm("granitemoe", _moe_from_gguf, interleaves_rope=True),
    ),
)
