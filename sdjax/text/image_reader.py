"""Reads the images that come with a prompt, and puts their tokens into it."""

import functools
import hashlib
import os
import reprlib
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from sdjax.images import ProcessedImage, PromptImage
from sdjax.text.image_processing import ImageProcessor
from sdjax.text.image_sources import MediaAccess, check_size
from sdjax.text.truncation import Side

_CACHE_BYTES = 2**29


class GivenImage(NamedTuple):
    """An image as a user gave it, which has not been read."""

    source: Any
    name: str  # Errors call it so.


class Attachments(NamedTuple):
    """A prompt's images, and how they are to be read."""

    # It has one item for each placeholder in the prompt. Where that is only a user's text, the item is None.
    images: Sequence[GivenImage | None] = ()
    processor_kwargs: Any = None
    owner: Hashable = None  # Prompts share processed images only if theirs are equal.
    is_served: bool = False  # It came by a route of the server's.

    @classmethod
    def of(cls, multi_modal_data: Any, processor_kwargs: Any, owner: Hashable) -> "Attachments":
        """Reads vLLM's `multi_modal_data`."""
        if not isinstance(multi_modal_data, Mapping):
            raise ValueError(f"multi_modal_data must be {{'image': ...}}, not {reprlib.repr(multi_modal_data)}")
        for kind, value in multi_modal_data.items():
            if kind != "image" and value is not None and not (isinstance(value, list) and not value):
                raise ValueError(f"multi_modal_data key {reprlib.repr(kind)} is not supported, only 'image'")
        given = multi_modal_data.get("image")
        if given is None:
            return cls()
        sources = given if isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4 else [given]
        images = [GivenImage(source, image_name(place, len(sources))) for place, source in enumerate(sources)]
        return cls(images, processor_kwargs, owner)


class Piece(NamedTuple):
    """The tokens that one token of a prompt stands for. A cut keeps all of them or none."""

    token_ids: Sequence[int]
    image: PromptImage | None = None  # Its positions count from the start of the piece.


class ImageReader:
    """Decodes and processes images for one model, and keeps the latest. Several threads may call it at once.

    Args:
        load_processor: Returns the model's processor, if it has one. It is called when the first image comes.
        max_images: The most images in a prompt.
        access: The places from which images may be read.
        obstacle: Why the engine takes no images, if it takes none.
        max_tokens: The most tokens of an image, if the engine has to read each in one step.
    """

    def __init__(
        self,
        load_processor: Callable[[], ImageProcessor | None],
        max_images: int,
        access: MediaAccess,
        obstacle: str = "",
        max_tokens: int | None = None,
    ) -> None:
        self._max_tokens = max_tokens
        self.max_images = max_images
        self._load_processor = functools.cache(load_processor)
        self._access = access
        self._obstacle = obstacle
        self._cache: LRUCache[Hashable, ProcessedImage] = LRUCache(_CACHE_BYTES, _bytes_of)
        self._cache_lock = threading.Lock()
        self._loading_lock = threading.Lock()  # transformers' lazy imports fail if two threads race for them.

    @classmethod
    def blind(cls, obstacle: str = "this model takes no images") -> "ImageReader":
        """Returns a reader that refuses every image, for this reason."""
        return cls(lambda: None, 0, MediaAccess(), obstacle)

    def obstacle(self) -> str:
        """Returns why no image can be taken, which is empty if they can. This loads the processor."""
        if self._obstacle:
            return self._obstacle
        try:
            _ = self.processor
        except ValueError as error:
            return str(error)
        return ""

    @property
    def processor(self) -> ImageProcessor:
        with self._loading_lock:
            processor = self._load_processor()
        if processor is None:
            raise ValueError("the checkpoint has no image processor")
        return processor

    def check_count(self, count: int, noun: str) -> None:
        """Raises if a prompt cannot have so many images. `noun` names what holds them."""
        if obstacle := self.obstacle():
            raise ValueError(f"{noun} is not supported, since {obstacle}")
        if count > self.max_images:
            raise ValueError(
                f"there are {count} images, more than the limit of {self.max_images} (limit_mm_per_prompt)"
            )

    def collapsed(self, ids: list[int], attached: Attachments) -> list[int]:
        """Returns the tokens with one placeholder for each image, since transformers' processor gives all of theirs."""
        token = self.processor.image_token_id
        if ids.count(token) <= len(attached.images):
            return ids
        _, placed = self.processor.place(ids, [self._processed(given, attached) for given in attached.images if given])
        ids = list(ids)
        for one in reversed(placed):
            start = one.start - one.image.token_ids.index(token)
            ids[start : start + len(one.image.token_ids)] = [token]
        return ids

    def pieces(
        self, ids: Sequence[int], attached: Attachments, as_text: Sequence[int], side: Side | None
    ) -> Iterator[Piece]:
        """Yields a piece for each token, from the end that a cut on this side keeps. An image is read in its turn.

        A placeholder that is only a user's text becomes the tokens `as_text`.
        """
        placeholder = self.processor.image_token_id
        self.check_placeholders(ids.count(placeholder), attached)
        step = 1 if side == "right" else -1
        images = iter(attached.images[::step])
        for token in ids[::step]:
            if token != placeholder:
                yield Piece([token])
            elif (given := next(images)) is None:
                yield Piece(as_text)
            else:
                expanded, (image,) = self.processor.place([token], [self._processed(given, attached)])
                yield Piece(expanded, image)

    def check_placeholders(self, count: int, attached: Attachments) -> None:
        """Raises unless the prompt, which has so many placeholders, has one for each image."""
        if count != len(attached.images):
            raise ValueError(
                f"the prompt has {count} image placeholders but {len(attached.images)} images; "
                f"write {self.processor.placeholder} once for each image"
            )

    def _processed(self, given: GivenImage, attached: Attachments) -> ProcessedImage:
        settings = attached.processor_kwargs
        try:
            digest, picture = self._identified(given.source, attached.is_served)
            key = attached.owner, digest, repr(settings)
            with self._cache_lock:
                image = self._cache.get(key)
            image = image or self.processor.process(picture(), settings)
            if self._max_tokens and image.num_tokens > self._max_tokens:
                raise ValueError(
                    f"this model reads its {image.num_tokens} tokens in one step, which has room for "
                    f"{self._max_tokens}; raise max_num_batched_tokens, or give the KV cache more memory"
                )
        except ValueError as error:
            raise ValueError(f"{given.name} is refused: {error}") from error
        if _bytes_of(image) <= self._cache.maxsize:
            with self._cache_lock:
                self._cache[key] = image
        return image

    def _identified(self, source: Any, is_served: bool) -> tuple[Hashable, Callable[[], Any]]:
        """Returns a digest of the image's content, and a function that returns its picture."""
        from sdjax.text.image_decoding import decode

        if isinstance(source, str | os.PathLike):
            # As in vLLM, the engine's owner may name any host unless some are listed.
            source = self._access._replace(any_domain=not (is_served or self._access.domains)).read(source)
        if isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
            check_size(len(data))
            return hashlib.sha256(data).digest(), lambda: decode(data)
        picture = decode(source)
        return (picture.size, hashlib.sha256(picture.tobytes()).digest()), lambda: picture


def joined(pieces: Sequence[Piece]) -> tuple[list[int], tuple[PromptImage, ...]]:
    """Returns the pieces' tokens, and their images at their places among those."""
    ids: list[int] = []
    images = []
    for piece in pieces:
        if piece.image:
            images.append(PromptImage(piece.image.image, piece.image.positions + len(ids)))
        ids += piece.token_ids
    return ids, tuple(images)


def image_name(place: int, count: int) -> str:
    """Returns what errors call the image at this place among so many."""
    return "the image" if count == 1 else f"image {place + 1} of {count}"


def _bytes_of(image: ProcessedImage) -> int:
    return sum(array.nbytes for tile in image.tiles for array in tile.arrays.values())
