"""What a file in `families/` declares, and the parts that most of them share.

`hf` is always transformers' config object, with the family's defaults filled in.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sdjax.models.config import DecoderConfig
from sdjax.models.loading.gguf.header import Header
from sdjax.models.rope import Rope
from sdjax.models.specs import AttentionSpec, LayerSpec, MLPSpec, NormSpec
from sdjax.ops.tokenwise import Activation

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
_TEXT_PARTS = ("model.embed_tokens", "model.layers.", "model.norm.", "model.per_layer_", "lm_head.")


class GgufForm(NamedTuple):
    architecture: str
    # This gives the fields of config.json that are the family's own, from a file and the fields that all share.
    fields: Callable[[Header, dict[str, Any]], dict[str, Any]] = lambda header, common: {}
    interleaves_rope: bool = False  # The file has the rows of queries and keys in llama.cpp's order.


class Family(NamedTuple):
    model_type: str
    architectures: tuple[str, ...]
    read: Callable[[Any], DecoderConfig]  # It raises ValueError for whatever it does not implement.
    wrapper_type: str | None = None  # This is the model_type of a multimodal model that has it as `text_config`.
    gguf: GgufForm | None = None


def decoder_config(hf: Any, layers: Iterable[LayerSpec], **changes: Any) -> DecoderConfig:
    specs = tuple(layers)
    if len(specs) != size_of(hf, "num_hidden_layers"):
        raise ValueError(f"num_hidden_layers={hf.num_hidden_layers}, but other fields describe {len(specs)} layers")
    lengths = [layer.mixer.rope.max_length for layer in specs if isinstance(layer.mixer, AttentionSpec)]
    if not lengths:
        raise ValueError("a model needs at least one attention layer")
    return DecoderConfig(
        vocab_size=size_of(hf, "vocab_size"),
        hidden_size=size_of(hf, "hidden_size"),
        layers=specs,
        max_length=min(lengths),
        norm_eps=hf.rms_norm_eps,
        tied=hf.tie_word_embeddings,
        **changes,
    )


def llama_layer(hf: Any, mlp_bias: bool = False, **attention_changes: Any) -> LayerSpec:
    """Returns Llama's layer at this config's sizes."""
    mlp = MLPSpec(size_of(hf, "intermediate_size"), activation_of(hf, "hidden_act"), mlp_bias)
    mixer = attention(hf, hf.rope_parameters, **attention_changes)
    return LayerSpec(mixer=mixer, mlp=mlp, norm=NormSpec(hf.rms_norm_eps))


def attention(hf: Any, rope_settings: Any, **changes: Any) -> AttentionSpec:
    heads = size_of(hf, "num_attention_heads")
    head_size = getattr(hf, "head_dim", None) or size_of(hf, "hidden_size") // heads
    if head_size < 2 or head_size % 2:
        raise ValueError(f"head_dim must be even and positive, not {head_size}")
    rope = Rope.from_settings(
        rope_settings, changes.get("rotary_size") or head_size, size_of(hf, "max_position_embeddings")
    )
    kv_heads = size_of(hf, "num_key_value_heads")
    return AttentionSpec(heads=heads, kv_heads=kv_heads, head_size=head_size, rope=rope, **changes)


def attention_biases(hf: Any) -> dict[str, Any]:
    return {"qkv_bias": hf.attention_bias, "output_bias": hf.attention_bias}


def windows_of(hf: Any) -> list[int | None]:
    """Returns each layer's, by `layer_types`."""
    for kind in set(hf.layer_types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"the layer type {kind!r} is not supported")
    return [hf.sliding_window if kind == "sliding_attention" else None for kind in hf.layer_types]


def layer_types_in(header: Header) -> list[str]:
    """A GGUF file says which layers slide, or how many layers there are to each that does not."""
    pattern = header["attention.sliding_window_pattern"]
    slides = pattern if isinstance(pattern, list) else [(i + 1) % pattern for i in range(header["block_count"])]
    return ["sliding_attention" if one else "full_attention" for one in slides]


def experts_in(header: Header) -> dict[str, Any]:
    """Returns the fields that Qwen's mixtures share, from a GGUF file."""
    return {
        "num_experts": header["expert_count"],
        "num_experts_per_tok": header["expert_used_count"],
        "moe_intermediate_size": header["expert_feed_forward_length"],
    }


def size_of(hf: Any, name: str) -> int:
    value = getattr(hf, name)
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value


def activation_of(hf: Any, name: str) -> Activation:
    value = getattr(hf, name)
    if value not in _ACTIVATIONS:
        raise ValueError(f"{name}={value!r} is not supported; only {', '.join(_ACTIVATIONS)} are")
    return _ACTIVATIONS[value]


def text_tensor(name: str) -> str | None:
    """Returns the text model's own name for a wrapper's tensor, or None if that is for images or sound."""
    if name.startswith("model.language_model."):
        return name.replace("language_model.", "", 1)
    is_other_tower = name.startswith("model.") and not name.startswith(_TEXT_PARTS)
    return None if is_other_tower else name
