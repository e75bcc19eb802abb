"""gpt-oss has attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, attention, decoder_config, size_of, windows_of
from sdjax.models.loading.gguf.header import GgufForm, Header
from sdjax.models.specs import ExpertsSpec, LayerSpec, NormSpec
from sdjax.ops.tokenwise import SwigluClamp


def _gpt_oss(hf: Any) -> DecoderConfig:
    # Older releases of transformers have no such fields, and these values in their code.
    clamp = SwigluClamp(float(getattr(hf, "swiglu_limit", 7.0)), float(getattr(hf, "swiglu_alpha", 1.702)))
    if not clamp.limit > 0:
        raise ValueError(f"swiglu_limit must be positive, not {clamp.limit}")
    experts = ExpertsSpec(
        count=size_of(hf, "num_local_experts"),
        chosen=size_of(hf, "num_experts_per_tok"),
        size=size_of(hf, "intermediate_size"),
        clamp=clamp,
        bias=True,
        interleaved=True,
        router="router",
    )
    mixer = attention(hf, hf.rope_parameters, sinks=True)
    layer = LayerSpec(mixer=mixer, mlp=None, experts=experts, norm=NormSpec(hf.rms_norm_eps))
    layers = [layer.with_mixer(window=window) for window in windows_of(hf)]
    # The published configs name no type.
    return decoder_config(hf, layers, stored_dtype="bfloat16", overflows_float16=True)


def _from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    """Returns the family's fields. Older files do not say that YaRN's bounds are not rounded."""
    rope = common["rope_parameters"]
    return {
        "num_local_experts": header["expert_count"],
        "num_experts_per_tok": header["expert_used_count"],
        "intermediate_size": header["expert_feed_forward_length"],
        "sliding_window": header["attention.sliding_window"],
        "layer_types": header.layer_types() if header.get("attention.sliding_window_pattern") else None,
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


FAMILIES = (Family("gpt_oss", ("GptOssForCausalLM",), _gpt_oss, gguf=GgufForm("gpt-oss", _from_gguf)),)
