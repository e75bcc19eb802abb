"""What a file in `families/` declares, and the parts that most of them share.

`hf` is always transformers' config object, with the family's defaults filled in.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from sdjax.models.config import DecoderConfig
from sdjax.models.loading.gguf.header import GgufForm
from sdjax.models.rope import Rope
from sdjax.models.specs import AttentionSpec, LayerSpec, MLPSpec, NormSpec
from sdjax.models.vision_spec import VisionSpec
from sdjax.ops.tokenwise import Activation

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
_TEXT_PARTS = ("model.embed_tokens", "model.layers.", "model.norm.", "model.per_layer_", "lm_head.")


class Family(NamedTuple):
    """The names by which a config.json asks for a family, and the function that reads it."""

    model_type: str
    architectures: tuple[str, ...]
    read: Callable[[Any], DecoderConfig]  # It raises ValueError for whatever it does not implement.
    wrapper_type: str | None = None  # This is the model_type of a multimodal model that has it as `text_config`.
    gguf: GgufForm | None = None
    # This reads the wrapper's tower from its whole config.json. It raises ValueError too.
    read_vision: Callable[[Mapping[str, Any]], VisionSpec] | None = None


def decoder_config(hf: Any, layers: Iterable[LayerSpec], **changes: Any) -> DecoderConfig:
    """Returns the config of a model with these layers. `changes` are further fields of `DecoderConfig`."""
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
    """Returns the spec of attention at this config's sizes.

    `changes` are further fields of `AttentionSpec`. By default the biases follow `attention_bias`.
    """
    heads = size_of(hf, "num_attention_heads")
    head_size = getattr(hf, "head_dim", None) or size_of(hf, "hidden_size") // heads
    if head_size < 2 or head_size % 2:
        raise ValueError(f"head_dim must be even and positive, not {head_size}")
    rotary_size = changes.get("rotary_size") or head_size
    rope = Rope.from_settings(rope_settings, rotary_size, size_of(hf, "max_position_embeddings"))
    kv_heads = size_of(hf, "num_key_value_heads")
    changes = dict.fromkeys(("qkv_bias", "output_bias"), getattr(hf, "attention_bias", False)) | changes
    return AttentionSpec(heads=heads, kv_heads=kv_heads, head_size=head_size, rope=rope, **changes)


def windows_of(hf: Any) -> list[int | None]:
    """Returns each layer's sliding window, by `layer_types`."""
    for kind in set(hf.layer_types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"the layer type {kind!r} is not supported")
    return [hf.sliding_window if kind == "sliding_attention" else None for kind in hf.layer_types]


def size_of(hf: Any, name: str) -> int:
    """Returns a field that must be a positive integer."""
    value = getattr(hf, name)
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value


def activation_of(hf: Any, name: str) -> Activation:
    """Returns our name for the activation in this field."""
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
