"""What a config.json says about a vision tower. Each file in `towers/` reads one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sdjax.ops.tokenwise import Activation

CHANNELS = 3
LEVELS = 256  # A channel of a pixel has one of this many values.


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A tower's sizes. It is a transformer over square patches, and each square of patches becomes one token."""

    tower: Any  # This is its subclass of `Tower`.
    image_token_id: int
    max_image_tokens: int  # No image has more embeddings than this.
    max_tile_tokens: int  # The largest tile has room for this many.
    bidirectional: bool = False  # In the text model, an image's tokens also see its later ones.
    patch_size: int
    merge_size: int  # A token is made of this many patches a side.
    hidden_size: int
    output_size: int
    num_layers: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate_size: int
    activation: Activation = "gelu"
    norm_eps: float = 1e-6

    def with_processor_kwargs(self, mm_processor_kwargs: Mapping[str, Any] | None) -> "VisionSpec":
        """Returns the spec with the limits that an engine's `mm_processor_kwargs` set, as its processor has them."""
        return self

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def weights_per_token(self) -> int:
        """About how many weights are multiplied for each embedding, which measures the tower's work."""
        in_layer = self.hidden_size * (4 * self.heads * self.head_size + 2 * self.intermediate_size)
        return self.patches_per_token * self.num_layers * in_layer

    def takes_tiles_of(self, other: "VisionSpec") -> bool:
        """Returns whether this tower can encode what the other's processor makes, into as many embeddings."""
        sizes = [(spec.tower, spec.patch_size, spec.merge_size, spec.max_tile_tokens) for spec in (self, other)]
        return sizes[0] == sizes[1]

    def check_fits(self, vocab_size: int, hidden_size: int) -> None:
        """Raises a ValueError unless the tower can feed a text model of these sizes."""
        if type(self.image_token_id) is not int or not 0 <= self.image_token_id < vocab_size:
            raise ValueError(f"image_token_id={self.image_token_id!r} is outside the vocabulary of {vocab_size}")
        if self.output_size != hidden_size:
            raise ValueError(f"its embeddings have {self.output_size} values, but the text model's have {hidden_size}")
