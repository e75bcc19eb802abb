"""Qwen2 has biases on its queries, keys and values. Qwen3 norms its queries and keys, and may have experts."""

import dataclasses
from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, activation_of, decoder_config, llama_layer, size_of, windows_of
from sdjax.models.loading.gguf.header import GgufForm, Header
from sdjax.models.specs import ExpertsSpec


def _qwen2(hf: Any) -> DecoderConfig:
    layer = llama_layer(hf, qkv_bias=True, output_bias=False)
    return decoder_config(hf, [layer.with_mixer(window=window) for window in windows_of(hf)])


def _qwen3(hf: Any) -> DecoderConfig:
    layer = llama_layer(hf, qk_norm="weighted")
    return decoder_config(hf, [layer.with_mixer(window=window) for window in windows_of(hf)])


def _qwen3_moe(hf: Any) -> DecoderConfig:
    dense = llama_layer(hf, qk_norm="weighted", window=hf.sliding_window)
    experts = ExpertsSpec(
        count=size_of(hf, "num_experts"),
        chosen=size_of(hf, "num_experts_per_tok"),
        size=size_of(hf, "moe_intermediate_size"),
        activation=activation_of(hf, "hidden_act"),
        renormalizes=hf.norm_topk_prob,
    )
    sparse = dataclasses.replace(dense, mlp=None, experts=experts)

    def is_sparse(index: int) -> bool:
        return index not in hf.mlp_only_layers and (index + 1) % size_of(hf, "decoder_sparse_step") == 0

    return decoder_config(hf, [sparse if is_sparse(index) else dense for index in range(hf.num_hidden_layers)])


def _moe_from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    dense = [i for i in range(header["block_count"]) if f"blk.{i}.ffn_gate_inp.weight" not in header.tensors]
    return header.expert_fields() | {"norm_topk_prob": True, "mlp_only_layers": dense}


FAMILIES = (
    Family("qwen2", ("Qwen2ForCausalLM",), _qwen2, gguf=GgufForm("qwen2")),
    Family("qwen3", ("Qwen3ForCausalLM",), _qwen3, gguf=GgufForm("qwen3")),
    Family("qwen3_moe", ("Qwen3MoeForCausalLM",), _qwen3_moe, gguf=GgufForm("qwen3moe", _moe_from_gguf)),
)
