"""Qwen3.5's processor, which keeps an image's size, within a least and a most number of pixels."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sdjax.image_sizes import padded_tokens, pixel_limit, stated_max_pixels, stated_size
from sdjax.text.image_processing.processor import CHANNELS, Cut, ImageProcessor

if TYPE_CHECKING:
    from PIL.Image import Image


class QwenProcessor(ImageProcessor):
    TRANSFORMERS_CLASSES: ClassVar = dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "Qwen2VLImageProcessorPil")
    SETTINGS = ("min_pixels", "max_pixels", "size")
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, fields: Mapping[str, Any], resizer: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(fields, resizer, tokenizer, settings)
        self._patch_size = fields["vision_config"].get("patch_size", 16)
        self._merge_size = fields["vision_config"].get("spatial_merge_size", 2)
        token_pixels = (self._patch_size * self._merge_size) ** 2
        self._pixel_limit = pixel_limit(settings, token_pixels)
        self._max_pixels = stated_max_pixels(settings) or min(resizer.size["longest_edge"], self._pixel_limit)
        self._min_pixels = stated_size(settings, "shortest_edge", "min_pixels") or resizer.size["shortest_edge"]
        self.image_token_id = fields.get("image_token_id", 248056)
        self.max_image_tokens = max(1, self._pixel_limit // token_pixels)

    def _cut(self, image: "Image", settings: Mapping[str, Any]) -> Cut:
        most = stated_max_pixels(settings) or self._max_pixels
        least = min(stated_size(settings, "shortest_edge", "min_pixels") or self._min_pixels, most)
        if most > self._pixel_limit:
            raise ValueError(
                f"max_pixels={most} is over the engine's limit of {self._pixel_limit}; "
                "raise max_pixels in the engine's mm_processor_kwargs"
            )
        patches = self._patches_of(image, size={"shortest_edge": least, "longest_edge": most}, do_resize=True)
        rows, columns = (count // self._merge_size for count in patches.shape[:2])
        if rows * columns > self.max_image_tokens:
            rows, columns = _within(rows, columns, self.max_image_tokens)
            side = self._patch_size * self._merge_size
            patches = self._patches_of(image.resize((columns * side, rows * side)), do_resize=False)
        tile = self._tile(patches, self._merge_size, room=padded_tokens(rows * columns))
        return Cut([tile], [self.image_token_id] * tile.num_tokens, (rows, columns))

    def _patches_of(self, image: "Image", **resizing: Any) -> np.ndarray:
        merge = self._merge_size
        sizes = {"patch_size": self._patch_size, "merge_size": merge, "temporal_patch_size": 1}  # The tower repeats it.
        resized = self._resized(image, **resizing, **sizes)
        rows, columns = resized["image_grid_thw"][0, 1:]
        by_token = resized["pixel_values"].reshape(rows // merge, columns // merge, merge, merge, CHANNELS, -1)
        return by_token.swapaxes(1, 2).reshape(rows, columns, CHANNELS, -1)


def _within(rows: int, columns: int, limit: int) -> tuple[int, int]:
    """Shortens a grid's longer side until it fits. transformers rounds a thin or enlarged image up, past a limit."""
    while rows * columns > limit:
        rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
    return rows, columns
