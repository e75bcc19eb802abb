"""Gemma 4's processor, which resizes every image to about the same number of tokens."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from sdjax.image_sizes import DEFAULT_SOFT_TOKENS, stated_soft_tokens
from sdjax.text.image_processing.processor import CHANNELS, Cut, ImageProcessor

if TYPE_CHECKING:
    from PIL.Image import Image


class GemmaProcessor(ImageProcessor):
    # The unified models' own class needs torchvision. It resizes alike, and their tower joins the patches itself.
    TRANSFORMERS_CLASSES: ClassVar = dict.fromkeys(("gemma4", "gemma4_unified"), "Gemma4ImageProcessorPil")
    SETTINGS = ("max_soft_tokens",)
    placeholder = "<|image|>"

    def __init__(self, fields: Mapping[str, Any], resizer: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(fields, resizer, tokenizer, settings)
        self._patch_size = fields["vision_config"].get("patch_size", 16)
        self._merge_size = fields["vision_config"].get("pooling_kernel_size", 3)
        self._begin, self._end = fields.get("boi_token_id", 255999), fields.get("eoi_token_id", 258882)
        stated = stated_soft_tokens(settings)
        self.image_token_id = fields.get("image_token_id", 258880)
        self.max_image_tokens = stated or fields.get("vision_soft_tokens_per_image") or DEFAULT_SOFT_TOKENS
        self._soft_tokens = stated or min(resizer.max_soft_tokens, self.max_image_tokens)

    def _cut(self, image: "Image", settings: Mapping[str, Any]) -> Cut:
        room = stated_soft_tokens(settings) or self._soft_tokens
        if room > self.max_image_tokens:
            raise ValueError(
                f"max_soft_tokens={room} is over the engine's limit of {self.max_image_tokens}; "
                "raise max_soft_tokens in the engine's mm_processor_kwargs"
            )
        sizes = {"patch_size": self._patch_size, "pooling_kernel_size": self._merge_size}
        resized = self._resized(image, max_soft_tokens=room, **sizes)
        columns, rows = resized["image_position_ids"][0].max(0) + 1
        channels_last = resized["pixel_values"][0, : rows * columns].reshape(rows, columns, -1, CHANNELS)
        tile = self._tile(channels_last.swapaxes(2, 3), self._merge_size, room)
        return Cut([tile], [self._begin, *[self.image_token_id] * tile.num_tokens, self._end])
