"""What a config.json says about a decoder, in one form for all the supported families."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from sdjax.models.rope import Rope
from sdjax.models.specs import AttentionSpec, LayerSpec
from sdjax.models.vision_spec import VisionSpec

DTYPES = ("bfloat16", "float16", "float32")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _same_name(name: str) -> str:
    return name


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A decoder's sizes, and a spec for each of its layers. `Checkpoint(model).config()` reads one."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_length: int
    norm_eps: float
    tied: bool
    stored_dtype: str = "float32"  # What a family sets here holds only if config.json names no type.
    overflows_float16: bool = False  # Its activations may be too large for that type, so "auto" never changes to it.
    norm_offset: float = 0.0  # It is added to the weights of the final norm.
    embedding_scale: float = 1.0
    embedding_holds_scale: bool = False  # In transformers, whoever borrows the embedding gets that scale with it.
    embedding_norm: bool = False  # Embeddings go through an RMS norm with no weight.
    pad_token_id: int = 0  # If layers have embeddings of their own, an image's tokens get this token's.
    logit_scale: float = 1.0
    logit_cap: float | None = None  # The scaled logits become cap * tanh(logits / cap).
    suppressed_tokens: tuple[int, ...] = ()  # The generation config says that these are never to be sampled.
    mtp_layer: LayerSpec | None = None  # The checkpoint may hold a head for multi-token prediction, with this layer.
    vision: VisionSpec | None = None  # The checkpoint has this tower for images.
    decoder: Any = None  # This is a family's own subclass of `Decoder`, where these fields cannot say it all.
    # This gives our name for a checkpoint's tensor, or None to leave it out.
    rename: Callable[[str], str | None] = _same_name

    def with_layers(self, layers: Iterable[LayerSpec]) -> "DecoderConfig":
        return dataclasses.replace(self, layers=tuple(layers))

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer has a recurrent state in place of attention."""
        return len(self.attention_specs) < self.num_layers

    @property
    def has_multimodal_rope(self) -> bool:
        """Whether rope tells an image's rows and columns apart, so that an image shifts the later positions."""
        return any(spec.rope.axes for spec in self.attention_specs)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window, or None if it has none."""
        return tuple(layer.mixer.window for layer in self.layers)

    def check_shards(self, count: int) -> None:
        """Raises a ValueError that names the usable sizes, unless every layer splits over so many devices."""

        def fits(layer: LayerSpec, count: int) -> bool:
            return layer.mixer.splits_over(count) and not any(size % count for size in layer.feed_forward_sizes)

        for layer in self.layers:
            if not fits(layer, count):
                columns = " and ".join(map(str, layer.feed_forward_sizes))
                usable = [one for one in range(1, self.heads + 1) if all(fits(each, one) for each in self.layers)]
                raise ValueError(
                    f"a tensor parallel size of {count} does not divide {layer.mixer.describe_heads()} "
                    f"and {columns} MLP columns; use one of {usable}"
                )

    def resolve_dtype(self, dtype: Any) -> np.dtype:
        """Returns the weights' type, given a name or a NumPy, JAX or torch type. "auto" is the checkpoint's own."""
        name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        name = self.stored_dtype if name == "auto" else _DTYPE_ALIASES.get(name, name)
        if name not in DTYPES:
            raise ValueError(f"dtype must be one of auto, {', '.join(DTYPES)}, not {dtype!r}")
        return jnp.dtype(name)

    # These describe the first attention and the first MLP, and so every layer of a model whose layers are alike.

    @property
    def heads(self) -> int:
        return self.attention_specs[0].heads

    @property
    def head_size(self) -> int:
        return self.attention_specs[0].head_size

    @property
    def rope(self) -> Rope:
        return self.attention_specs[0].rope

    @property
    def qk_norm(self) -> bool:
        return self.attention_specs[0].qk_norm is not None

    @property
    def intermediate_size(self) -> int:
        """The MLP's width. With experts, it counts the columns that one token goes through."""
        mlp, experts = self.layers[0].mlp, self.layers[0].experts
        return (mlp.size if mlp else 0) + (experts.chosen * experts.size + experts.shared_size if experts else 0)
