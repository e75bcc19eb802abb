"""The sizes of some well-known models, so that a step can be timed with no download."""

import json
from pathlib import Path
from typing import Any

_CONTEXTS = {
    "qwen2": 32768,
    "llama": 131072,
    "qwen3_moe": 40960,
    "qwen3_5_text": 262144,
    "gemma4_text": 262144,
    "muse_glimmer_text": 131072,
    "gpt_oss": 131072,
}
_GEMMA = {
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}


def _shape(
    family: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocab: int, tied: bool
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": _CONTEXTS[family],
        "dtype": "bfloat16",
    }


SHAPES = {
    "Qwen2.5-0.5B": _shape("qwen2", 24, 896, 4864, 14, 2, 151936, tied=True),
    "Qwen2.5-3B": _shape("qwen2", 36, 2048, 11008, 16, 2, 151936, tied=True),
    "Llama-3.2-1B": _shape("llama", 16, 2048, 8192, 32, 8, 128256, tied=True),
    "Llama-3.1-8B": _shape("llama", 32, 4096, 14336, 32, 8, 128256, tied=False),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, tied=False)
    | {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Qwen3.5-27B": _shape("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, tied=False)
    | {"linear_num_value_heads": 48, "mtp_num_hidden_layers": 1},
    "Gemma-4-31B": _shape("gemma4_text", 60, 5376, 21504, 32, 16, 262144, tied=True)
    | _GEMMA
    | {"num_global_key_value_heads": 4},
    "Gemma-4-26B-A4B": _shape("gemma4_text", 30, 2816, 2112, 16, 8, 262144, tied=True)
    | _GEMMA
    | {"num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "Gemma-4-E4B": _shape("gemma4_text", 42, 2560, 10240, 8, 2, 262144, tied=True)
    | {"max_position_embeddings": 131072, "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
    "Muse-Glimmer-30B": _shape("muse_glimmer_text", 52, 6656, 19968, 32, 2, 202048, tied=False),
    "gpt-oss-20b": _shape("gpt_oss", 24, 2880, 2880, 64, 8, 201088, tied=False)
    | {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
}
DRAFTER_SHAPES = {"EAGLE-3-8B": SHAPES["Llama-3.1-8B"] | {"num_hidden_layers": 1, "draft_vocab_size": 32000}}


def folder_for(model: str, scratch: Path) -> str:
    """Returns a new folder in `scratch` with a built-in shape's config.json. Any other model comes back as it is."""
    shapes = {name.lower(): fields for name, fields in (SHAPES | DRAFTER_SHAPES).items()}
    if not (fields := shapes.get(model.lower())):
        return model
    (scratch / model).mkdir(exist_ok=True)
    (scratch / model / "config.json").write_text(json.dumps(fields))
    return str(scratch / model)
