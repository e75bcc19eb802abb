"""The config.json and generation_config.json that a GGUF file's metadata stands for."""

import math
from typing import Any

import numpy as np

from sdjax.models.families import known_families
from sdjax.models.loading.gguf.header import GgufForm, Header
from sdjax.models.loading.gguf.quants import check_kind
from sdjax.models.rope import Rope

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_YARN = {"attn_factor": "attention_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow", "truncate": "truncate"}
# A file names one EOS token, where a checkpoint lists several. llama.cpp also stops at control tokens like these.
_ENDS = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<eos>", "<turn|>", "<|tool_response>"),
)
_CONTROL, _USER_DEFINED = 3, 4


def form_of_file(header: Header) -> tuple[str, GgufForm]:
    """Returns the model_type of the file's family, and how that family lies in GGUF."""
    forms = {one.gguf.architecture: (one.model_type, one.gguf) for one in known_families() if one.gguf}
    if header.architecture not in list(forms):
        supported = ", ".join(forms)
        raise ValueError(f"architecture {header.architecture!r} is not supported; the supported ones are {supported}")
    return forms[header.architecture]


def check_header(header: Header) -> None:
    """Refuses what is not supported, as far as the header of any one part of a model shows that."""
    if header.architecture:  # Only the first part names it.
        form_of_file(header)
    for tensor in header.tensors.values():
        check_kind(tensor)
    if rotated := [key for key in header.metadata if "hadamard" in key]:
        raise ValueError(f"{rotated[0]} says that the weights are rotated, which is not supported")
    if header.get("ssm.v_head_reordered") is False:
        raise ValueError("ssm.v_head_reordered=false is not supported; the value heads must be in llama.cpp's order")
    if header.get("attention.causal") is False:
        raise ValueError("attention.causal=false is not supported, since that model is not causal")


def config_fields(header: Header, vocab_size: int | None = None) -> dict[str, Any]:
    """Returns the config.json that the file stands for, and refuses what is not supported.

    A file that may have no embedding needs a `vocab_size`.
    """
    model_type, form = form_of_file(header)
    check_header(header)
    heads = header["attention.head_count"]
    fields = {
        "model_type": model_type,
        "dtype": _dtype(header),
        "vocab_size": vocab_size or header.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "num_hidden_layers": header["block_count"] - header.get("nextn_predict_layers", 0),
        "max_position_embeddings": header["context_length"],
        "hidden_size": header["embedding_length"],
        "intermediate_size": header.get("feed_forward_length", 1),
        "num_attention_heads": heads,
        "num_key_value_heads": header.get("attention.head_count_kv", heads),
        "head_dim": header.get("attention.key_length") or header["embedding_length"] // heads,
        "rms_norm_eps": header["attention.layer_norm_rms_epsilon"],
        "attention_bias": any(name.endswith("attn_output.bias") for name in header.tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "rope_parameters": _rope(header),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    fields |= form.fields(header, fields)
    turns_all = "partial_rotary_factor" not in str(fields["rope_parameters"])
    if turns_all and header.get("rope.dimension_count", fields["head_dim"]) != fields["head_dim"]:
        raise ValueError("a rope.dimension_count other than the size of a head is not supported for this architecture")
    if "rope_freqs.weight" in header.tensors and "rope_theta" in fields["rope_parameters"]:
        fields["rope_parameters"] = _llama3_rope(fields, header.floats("rope_freqs.weight"))
    return fields


def generation_fields(header: Header) -> dict[str, Any]:
    """Returns the generation_config.json that the file stands for."""
    metadata = header.metadata
    stated = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    tokens = zip(metadata.get("tokenizer.ggml.tokens", ()), metadata.get("tokenizer.ggml.token_type", ()), strict=False)
    ends = [index for index, (token, kind) in enumerate(tokens) if kind in (_CONTROL, _USER_DEFINED) and token in _ENDS]
    sampling = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    sampling["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    return sampling | {"eos_token_id": [token for token in dict.fromkeys([*stated, *ends]) if token is not None]}


def _dtype(header: Header) -> str:
    kinds = {tensor.kind for tensor in header.tensors.values()} - {"F32"}
    return "float32" if not kinds else "float16" if kinds == {"F16"} else "bfloat16"


def _rope(header: Header) -> dict[str, Any]:
    factor = header.get("rope.scaling.factor") or header.get("rope.scale_linear")  # Older files have the latter.
    kind = header.get("rope.scaling.type", "linear" if factor else "none")
    if header.get("rope.scaling.attn_factor", 1) != 1:
        raise ValueError("rope.scaling.attn_factor is not supported")
    rope = {"rope_type": "default" if kind == "none" else kind, "rope_theta": header.get("rope.freq_base", 10000.0)}
    if kind in ("linear", "yarn"):
        rope["factor"] = factor or header["rope.scaling.factor"]
    if kind == "yarn":
        rope["original_max_position_embeddings"] = header["rope.scaling.original_context_length"]
        stated = {ours: header.get(f"rope.scaling.yarn_{theirs}") for theirs, ours in _YARN.items()}
        rope |= {name: value for name, value in stated.items() if value is not None}
    return rope


def _llama3_rope(fields: dict[str, Any], divisors: np.ndarray) -> dict[str, Any]:
    """Returns the settings of Llama 3's rope.

    The file has only what each frequency is divided by, and Llama 3 models differ in nothing but the largest of those.
    """
    plain = fields["rope_parameters"]
    scaled = plain | {"rope_type": "llama3", "factor": float(divisors.max()), "low_freq_factor": 1.0}
    scaled |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    fast, slow = (Rope.from_settings(one, fields["head_dim"], 1).frequencies for one in (plain, scaled))
    pairs = zip(np.divide(fast, slow), divisors, strict=False)
    if len(divisors) != len(fast) or not all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs):
        raise ValueError("the tensor rope_freqs.weight is not that of Llama 3's rope, and no other is supported")
    return scaled
