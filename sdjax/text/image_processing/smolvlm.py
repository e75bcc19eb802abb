"""SmolVLM's processor, which cuts an image into square crops, and adds the whole image as one more."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sdjax.image_sizes import MOST_CROPS_PER_SIDE, stated_size
from sdjax.text.image_processing.processor import CHANNELS, Cut, ImageProcessor

if TYPE_CHECKING:
    from PIL.Image import Image

_MARK = "<fake_token_around_image>"


class SmolVLMProcessor(ImageProcessor):
    TRANSFORMERS_CLASSES: ClassVar = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}
    SETTINGS = ("size", "do_image_splitting")
    placeholder = "<image>"

    def __init__(self, fields: Mapping[str, Any], resizer: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(fields, resizer, tokenizer, settings)
        if tokenizer is None:
            raise ValueError("this model marks an image's crops with text, so its images need a tokenizer")
        self._tokenizer = tokenizer
        self._settings = settings
        self._crop_size = fields["vision_config"].get("image_size", 224)
        self._patch_size = fields["vision_config"].get("patch_size", 32)
        self._merge_size = fields.get("scale_factor", 2)
        self._crop_tokens = (self._crop_size // self._patch_size // self._merge_size) ** 2
        self.image_token_id = fields.get("image_token_id", 128257)
        self.max_image_tokens = (MOST_CROPS_PER_SIDE**2 + 1) * self._crop_tokens
        if (own := resizer.max_image_size["longest_edge"]) != self._crop_size:
            raise ValueError(f"the processor cuts crops of {own} pixels, but the tower takes {self._crop_size}")
        if tokenizer.convert_tokens_to_ids(self.placeholder) != self.image_token_id:
            raise ValueError(f"the tokenizer's {self.placeholder} is not the model's image_token_id")
        self._resizing(settings)

    def _cut(self, image: "Image", settings: Mapping[str, Any]) -> Cut:
        resizing = self._resizing({**self._settings, **settings})
        resized = self._resized(image, **resizing, do_resize=True, do_pad=False, return_row_col_info=True)
        tiles = [self._tile(self._patches_of(crop), self._merge_size) for crop in resized["pixel_values"][0]]
        text = self._text_for(resized["rows"][0][0], resized["cols"][0][0])
        return Cut(tiles, self._tokenizer.encode(text, add_special_tokens=False))

    def _resizing(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the settings, and returns them as transformers takes them."""
        edge = stated_size(settings, "longest_edge") or self._resizer.size["longest_edge"]
        if edge > (most := MOST_CROPS_PER_SIDE * self._crop_size):
            raise ValueError(f"longest_edge in mm_processor_kwargs can be at most {most}, not {edge}")
        splits = settings.get("do_image_splitting", self._resizer.do_image_splitting)
        if not isinstance(splits, bool):
            raise ValueError(f"do_image_splitting in mm_processor_kwargs must be true or false, not {splits!r}")
        return {"size": {"longest_edge": edge}, "do_image_splitting": splits}

    def _patches_of(self, crop: np.ndarray) -> np.ndarray:
        size, side = self._patch_size, self._crop_size // self._patch_size
        whole_patches = crop[:, : side * size, : side * size].reshape(CHANNELS, side, size, side, size)
        return whole_patches.transpose(1, 3, 0, 2, 4).reshape(side, side, CHANNELS, -1)

    def _text_for(self, rows: int, columns: int) -> str:
        """Returns the text of an image with so many rows and columns of crops. One that is not split has none."""
        crop = self.placeholder * self._crop_tokens
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"{_MARK}<row_{row}_col_{column}>{crop}" for column in range(1, columns + 1)) + "\n"
        return (text and text + "\n") + f"{_MARK}<global-img>{crop}{_MARK}"
