"""Qwen3.5 and its successors: three recurrent layers to each of gated attention, dense or with experts."""

import dataclasses
from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, activation_of, attention, decoder_config, size_of, text_tensor
from sdjax.models.loading.gguf.header import GgufForm, Header
from sdjax.models.specs import DeltaNetSpec, ExpertsSpec, LayerSpec, MLPSpec, NormSpec
from sdjax.models.towers.qwen3_5 import read_vision

_USUAL_SECTIONS = (11, 11, 10)


def _qwen3_5(hf: Any) -> DecoderConfig:
    gate = getattr(hf, "output_gate_type", None) or "silu"
    if activation_of(hf, "hidden_act") != "silu" or gate not in ("silu", "swish"):
        raise ValueError(f"hidden_act={hf.hidden_act!r} with output_gate_type={gate!r} is not supported; only silu is")
    full = _attention_layer(hf)
    recurrence = DeltaNetSpec(
        key_heads=size_of(hf, "linear_num_key_heads"),
        value_heads=size_of(hf, "linear_num_value_heads"),
        key_size=size_of(hf, "linear_key_head_dim"),
        value_size=size_of(hf, "linear_value_head_dim"),
        taps=size_of(hf, "linear_conv_kernel_dim"),
    )
    by_type = {"full_attention": full, "linear_attention": dataclasses.replace(full, mixer=recurrence)}
    for kind in set(hf.layer_types) - by_type.keys():
        raise ValueError(f"the layer type {kind!r} is not supported")
    mtp_layer = full if getattr(hf, "mtp_num_hidden_layers", 0) == 1 else None
    layers = [by_type[kind] for kind in hf.layer_types]
    return decoder_config(hf, layers, norm_offset=1.0, mtp_layer=mtp_layer, rename=_rename)


def _attention_layer(hf: Any) -> LayerSpec:
    """Returns a full attention layer."""
    share = hf.rope_parameters.get("partial_rotary_factor", 1.0)
    rotary_size = int(size_of(hf, "head_dim") * share)
    if rotary_size % 2 or not 0 < rotary_size <= hf.head_dim:
        raise ValueError(f"partial_rotary_factor={share} must leave an even part of head_dim={hf.head_dim}")
    rope = {name: value for name, value in hf.rope_parameters.items() if not name.startswith(("partial", "mrope"))}
    own = {"qk_norm": "weighted", "norm_offset": 1.0, "gate": "q_proj", "rotary_size": rotary_size}
    mixer = attention(hf, rope, **own)
    sections = hf.rope_parameters.get("mrope_section") or _USUAL_SECTIONS
    if len(sections) < 3:
        raise ValueError(f"mrope_section must have a size for time, rows and columns, not {sections!r}")
    mixer = dataclasses.replace(mixer, rope=mixer.rope.interleaving(sections))
    norm = NormSpec(hf.rms_norm_eps, offset=1.0)
    if hf.model_type == "qwen3_5_text":
        return LayerSpec(mixer=mixer, mlp=MLPSpec(size_of(hf, "intermediate_size")), norm=norm)
    experts = ExpertsSpec(
        count=size_of(hf, "num_experts"),
        chosen=size_of(hf, "num_experts_per_tok"),
        size=size_of(hf, "moe_intermediate_size"),
        shared_size=size_of(hf, "shared_expert_intermediate_size"),
    )
    return LayerSpec(mixer=mixer, mlp=None, experts=experts, norm=norm)


def _rename(name: str) -> str | None:
    """Leaves out the head for multi-token prediction, which is loaded as a drafter."""
    return None if name.startswith("mtp.") else text_tensor(name)


def _from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    interval, layers = header.get("full_attention_interval", 4), range(common["num_hidden_layers"])
    is_recurrent = header.get("attention.recurrent_layers") or [(index + 1) % interval for index in layers]
    turning = {"partial_rotary_factor": header["rope.dimension_count"] / common["head_dim"]}
    return {
        "layer_types": ["linear_attention" if is_recurrent[index] else "full_attention" for index in layers],
        "rope_parameters": common["rope_parameters"] | turning,
        "linear_conv_kernel_dim": header["ssm.conv_kernel"],
        "linear_num_key_heads": header["ssm.group_count"],
        "linear_key_head_dim": header["ssm.state_size"],
        "linear_num_value_heads": header["ssm.time_step_rank"],
        "linear_value_head_dim": header["ssm.inner_size"] // header["ssm.time_step_rank"],
        "mtp_num_hidden_layers": header.get("nextn_predict_layers", 0),
    }


def _moe_from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    shared = {"shared_expert_intermediate_size": header["expert_shared_feed_forward_length"]}
    return _from_gguf(header, common) | header.expert_fields() | shared


FAMILIES = (
    Family(
        "qwen3_5_text",
        ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
        _qwen3_5,
        "qwen3_5",
        GgufForm("qwen35", _from_gguf),
        read_vision,
    ),
    Family(
        "qwen3_5_moe_text",
        ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
        _qwen3_5,
        "qwen3_5_moe",
        GgufForm("qwen35moe", _moe_from_gguf),
        read_vision,
    ),
)
