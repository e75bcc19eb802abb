"""Muse Glimmer: gated attention with normed queries and keys, four norms a layer, and no rope in its global layers."""

from typing import Any

from sdjax.models.config import DecoderConfig
from sdjax.models.family import Family, activation_of, attention, decoder_config, size_of, text_tensor, windows_of
from sdjax.models.loading.gguf.header import GgufForm, Header
from sdjax.models.specs import LayerSpec, MLPSpec, NormSpec


def _muse_glimmer(hf: Any) -> DecoderConfig:
    mixer = attention(hf, hf.rope_parameters, qk_norm="plain", gate="gate_proj")
    layer = LayerSpec(
        mixer=mixer,
        mlp=MLPSpec(size_of(hf, "intermediate_size"), activation_of(hf, "hidden_activation")),
        norm=NormSpec(hf.rms_norm_eps, offset=1.0),
        post_norm=NormSpec(hf.post_norm_eps, offset=1.0),
    )
    scale = hf.qk_scale_factor * mixer.head_size**-0.5
    layers = [
        layer.with_mixer(window=window, scale=scale, rope=mixer.rope if theta else mixer.rope.switched_off())
        for window, theta in zip(windows_of(hf), hf.layer_rope_theta, strict=False)
    ]
    return decoder_config(
        hf,
        layers,
        embedding_norm=True,
        logit_scale=hf.output_multiplier,
        logit_cap=hf.final_logit_softcapping,
        rename=text_tensor,
    )


def _from_gguf(header: Header, common: dict[str, Any]) -> dict[str, Any]:
    kinds, theta = header.layer_types(), common["rope_parameters"]["rope_theta"]
    return {
        "layer_types": kinds,
        "layer_rope_theta": [theta if kind == "sliding_attention" else 0 for kind in kinds],
        "sliding_window": header["attention.sliding_window"],
        "qk_scale_factor": float(header.floats("blk.0.attn_q_norm.weight")[0]),
        "output_multiplier": header["logit_scale"],
        "final_logit_softcapping": header["final_logit_softcapping"],
    }


FAMILIES = (
    Family(
        "muse_glimmer_text",
        ("MuseGlimmerForConditionalGeneration",),
        _muse_glimmer,
        "muse_glimmer",
        GgufForm("muse-glimmer", _from_gguf, interleaves_rope=True),
    ),
)
