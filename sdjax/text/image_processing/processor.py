"""What the processors of all models share. transformers resizes an image, by its classes that need only PIL."""

import abc
import hashlib
import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from sdjax.images import ProcessedImage, PromptImage, Tile
from sdjax.text.image_processing.placing import place_images

if TYPE_CHECKING:
    from PIL.Image import Image

CHANNELS = 3


class Cut(NamedTuple):
    """An image as a subclass has cut it up."""

    tiles: list[Tile]
    token_ids: list[int]
    grid: tuple[int, int] | None = None


class ImageProcessor(abc.ABC):
    """Prepares images for one model.

    Example:
        processor = ImageProcessor.load("HuggingFaceTB/SmolVLM-256M-Instruct", tokenizer)
        image = processor.process(PIL.Image.open("cat.png"))
        token_ids, placed = processor.place(tokenizer.encode(processor.placeholder + "What is this?"), [image])
    """

    TRANSFORMERS_CLASSES: ClassVar[dict[str, str]]  # For each model_type that it serves, this class resizes.
    SETTINGS: ClassVar[tuple[str, ...]]  # These are the `mm_processor_kwargs` that it takes.

    placeholder: str  # This stands for an image in a prompt's text, as the chat template writes it.
    image_token_id: int
    max_image_tokens: int

    def __init__(self, fields: Mapping[str, Any], resizer: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        """`fields` are config.json's, `resizer` is transformers' processor, and `settings` are the engine's."""
        self._resizer = resizer
        self._levels = _levels_of(resizer)

    @classmethod
    def load(
        cls,
        folder_or_repo: str | os.PathLike[str],
        tokenizer: Any,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        fields: Mapping[str, Any] | None = None,
        **hub_options: Any,
    ) -> "ImageProcessor | None":
        """Returns a model's processor, or None if it has no tower of a kind that sdjax knows.

        Args:
            folder_or_repo: The checkpoint. Its processor's files are fetched if need be.
            tokenizer: The model's tokenizer.
            mm_processor_kwargs: Settings for every image. They are also the limits for a single image's own.
            fields: Those of config.json, if the caller has them.
            hub_options: `revision`, `token` and `cache_dir`, as transformers takes them.
        """
        import transformers

        name = os.path.expanduser(folder_or_repo)
        hub_options = {option: value for option, value in hub_options.items() if value is not None}
        if fields is None:
            fields = transformers.PreTrainedConfig.get_config_dict(name, **hub_options)[0]
        model_type = fields.get("model_type", "")
        own = next((one for one in cls.__subclasses__() if model_type in one.TRANSFORMERS_CLASSES), None)
        if own is None or not fields.get("vision_config"):
            return None
        if not importlib.util.find_spec("PIL"):
            raise ValueError("images need Pillow: `pip install 'sdjax[images]'`")
        try:
            resizer = getattr(transformers, own.TRANSFORMERS_CLASSES[model_type]).from_pretrained(name, **hub_options)
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"the image processor of {name} cannot be loaded: {error}") from error
        return own(fields, resizer, tokenizer, own._checked(mm_processor_kwargs))  # noqa: SLF001

    def process(self, image: "Image", mm_processor_kwargs: Mapping[str, Any] | None = None) -> ProcessedImage:
        """Resizes an image and cuts it into tiles. `mm_processor_kwargs` may ask for fewer tokens than the engine's."""
        if not image.width or not image.height:
            raise ValueError(f"an image of {image.width} x {image.height} pixels is empty")
        tiles, token_ids, grid = self._cut(image, self._checked(mm_processor_kwargs))
        return ProcessedImage(_digest(tiles), tuple(tiles), grid, tuple(token_ids))

    def place(self, token_ids: Sequence[int], images: Sequence[ProcessedImage]) -> tuple[list[int], list[PromptImage]]:
        """Expands each image's placeholder, unless that has been done. Returns the ids, and where the images lie."""
        return place_images(token_ids, images, self.image_token_id, self.placeholder)

    @abc.abstractmethod
    def _cut(self, image: "Image", settings: Mapping[str, Any]) -> Cut:
        """Does the model's own part of `process`, under this image's own settings."""

    @classmethod
    def _checked(cls, settings: Mapping[str, Any] | None) -> Mapping[str, Any]:
        if settings is not None and not isinstance(settings, Mapping):
            raise ValueError(f"mm_processor_kwargs must be a dict, not {settings!r}")
        for name in (settings or {}).keys() - cls.SETTINGS:
            raise ValueError(f"mm_processor_kwargs has {name!r}, but this model takes only {', '.join(cls.SETTINGS)}")
        return settings or {}

    def _resized(self, image: "Image", **settings: Any) -> Any:
        """Returns transformers' arrays, with pixels from 0 to 255. As bytes they are a quarter to hold and to hash."""
        try:
            return self._resizer([image], do_convert_rgb=True, do_rescale=False, do_normalize=False, **settings)
        except ValueError as error:
            raise ValueError(f"an image of {image.width} x {image.height} pixels cannot be used: {error}") from error

    def _tile(self, patches: np.ndarray, merge_size: int, room: int | None = None) -> Tile:
        """Makes a tile of [rows, columns, channels, a patch's pixels], with `room` for so many tokens."""
        rows, columns = patches.shape[:2]
        tokens = rows * columns // merge_size**2
        if rows % merge_size or columns % merge_size:
            raise ValueError(f"an image of {columns} x {rows} patches has no whole squares of {merge_size} a side")
        if tokens > self.max_image_tokens:
            raise ValueError(f"an image takes {tokens} tokens, and the limit is {self.max_image_tokens}")
        grid = np.indices((rows, columns), np.int32).reshape(2, rows // merge_size, merge_size, -1, merge_size)
        positions = grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        pixels = patches[positions[:, 0], positions[:, 1]].astype(np.uint8)
        padding = (0, ((room or tokens) - tokens) * merge_size**2)
        arrays: dict[str, np.ndarray] = {
            "pixels": np.pad(pixels, (padding, (0, 0), (0, 0))),
            "positions": np.pad(positions, (padding, (0, 0)), constant_values=-1),
            "levels": self._levels,
        }
        return Tile(arrays, tokens)


def _levels_of(resizer: Any) -> np.ndarray:
    """Returns what transformers' rescaling and normalisation make of each value of each channel."""
    levels = np.tile(np.arange(256, dtype=np.uint8), (CHANNELS, 1, 1))
    if resizer.do_rescale:
        levels = resizer.rescale(levels, resizer.rescale_factor)
    if resizer.do_normalize:
        levels = resizer.normalize(levels, resizer.image_mean, resizer.image_std)
    return levels.reshape(CHANNELS, -1).astype(np.float32)


def _digest(tiles: Sequence[Tile]) -> bytes:
    digest = hashlib.sha256()
    for tile in tiles:
        for array in tile.arrays.values():
            digest.update(repr(array.shape).encode())
            digest.update(array.tobytes())
    return digest.digest()
