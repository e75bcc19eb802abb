"""What a config.json says about a decoder, in one form for all the supported families."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from sdjax.models.rope import Rope

_FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_DTYPES = ("bfloat16", "float16", "float32")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    rope: Rope
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    stored_dtype: str

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def max_length(self) -> int:
        return self.rope.max_length

    def kv_bytes_per_token(self, dtype: np.dtype) -> int:
        return self.num_layers * self.kv_heads * 2 * self.head_size * dtype.itemsize

    def check_shards(self, count: int) -> None:
        def fits(count: int) -> bool:
            even = not self.heads % count and not self.intermediate_size % count
            return even and not max(self.kv_heads, count) % min(self.kv_heads, count)

        if not fits(count):
            raise ValueError(
                f"a tensor parallel size of {count} does not divide {self.heads} heads, {self.kv_heads} KV heads and "
                f"{self.intermediate_size} MLP columns; use one of {list(filter(fits, range(1, self.heads + 1)))}"
            )

    def resolve_dtype(self, dtype: Any) -> np.dtype:
        """Takes a name, or a NumPy, JAX or torch type. "auto" is the checkpoint's own."""
        name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        name = self.stored_dtype if name == "auto" else _DTYPE_ALIASES.get(name, name)
        if name not in _DTYPES:
            raise ValueError(f"dtype must be one of auto, {', '.join(_DTYPES)}, not {dtype!r}")
        return jnp.dtype(name)

    @classmethod
    def from_hugging_face(cls, fields: Mapping[str, Any]) -> "DecoderConfig":
        family = _check_family(fields)
        from transformers import AutoConfig  # fills in each family's defaults, and reads every era's rope fields

        try:
            return cls._from_complete(family, AutoConfig.for_model(**copy.deepcopy(dict(fields))))
        except ValueError:
            raise
        except Exception as error:  # transformers' own validation errors share no base class
            raise ValueError(f"a field is missing or invalid: {error}") from error

    @classmethod
    def _from_complete(cls, family: str, hf: Any) -> "DecoderConfig":
        sizes = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
        for name in [*sizes, "num_key_value_heads", "max_position_embeddings"]:
            if type(getattr(hf, name)) is not int or getattr(hf, name) < 1:
                raise ValueError(f"{name} must be a positive integer, not {getattr(hf, name)!r}")
        if hf.hidden_act not in ("silu", "swish"):
            raise ValueError(f"hidden_act={hf.hidden_act!r} is not supported; only silu is")
        heads, kv_heads = hf.num_attention_heads, hf.num_key_value_heads
        if heads % kv_heads:
            raise ValueError(f"num_attention_heads={heads} is no multiple of num_key_value_heads={kv_heads}")
        head_size = getattr(hf, "head_dim", None) or hf.hidden_size // heads
        if head_size < 2 or head_size % 2:
            raise ValueError(f"head_dim must be even and positive, not {head_size}")
        if family in ("qwen2", "qwen3"):
            windows = tuple(hf.sliding_window if kind == "sliding_attention" else None for kind in hf.layer_types)
        else:
            windows = (hf.sliding_window if family == "mistral" else None,) * hf.num_hidden_layers
        if any(window is not None and window < 1 for window in windows):
            raise ValueError(f"sliding_window must be positive, not {hf.sliding_window}")
        attention_bias = family in ("llama", "qwen3") and hf.attention_bias
        stored_dtype = str(hf.dtype).removeprefix("torch.")
        return cls(
            vocab_size=hf.vocab_size,
            hidden_size=hf.hidden_size,
            intermediate_size=hf.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            windows=windows,
            rope=Rope.from_settings(hf.rope_parameters, head_size, hf.max_position_embeddings),
            norm_eps=hf.rms_norm_eps,
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and hf.mlp_bias,
            qk_norm=family == "qwen3",
            tied=hf.tie_word_embeddings,
            stored_dtype=stored_dtype if stored_dtype in _DTYPES else "float32",
        )


def _check_family(fields: Mapping[str, Any]) -> str:
    family, architectures = fields.get("model_type"), fields.get("architectures")
    if not isinstance(family, str) or family not in _FAMILIES or not _names_the_family(architectures, family):
        raise ValueError(
            f"architecture {architectures} (model_type {family!r}) is not supported; "
            f"the supported ones are {', '.join(_FAMILIES.values())}"
        )
    if quantization := fields.get("quantization_config") or fields.get("quantization"):
        method = quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else quantization
        raise ValueError(f"pre-quantised checkpoints ({method}) are not supported; use the unquantised model")
    return family


def _names_the_family(architectures: Any, family: str) -> bool:
    """Training tools save the name of their own wrapper, such as FSDPLlamaForCausalLM, or an old spelling."""
    if not architectures:
        return True
    endings = (_FAMILIES[family].lower(), "automodelforcausallm")
    names = architectures if isinstance(architectures, list) else [architectures]
    return all(str(name).lower().endswith(endings) for name in names)
