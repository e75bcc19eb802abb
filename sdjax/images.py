"""A prompt's images as plain data, on their way from the front end to the vision tower."""

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Tile:
    """The part of an image that the tower encodes in one call."""

    arrays: dict[str, np.ndarray]
    """The tower's arguments. They are padded to one of a few shapes, since each shape is compiled."""
    num_tokens: int
    """How many of the rows that the tower returns are embeddings. The rest are padding."""


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    """An image that the model's processor has resized, normalised and cut up."""

    digest: bytes
    """A hash of all that decides the embeddings: the tiles' arrays."""
    tiles: tuple[Tile, ...]
    grid: tuple[int, int] | None = None
    """The rows and columns of its tokens, if the text model's rope tells them apart."""
    token_ids: tuple[int, ...] = ()
    """What its placeholder becomes in a prompt: an image token for each embedding, and any marks around them."""

    @property
    def num_tokens(self) -> int:
        return sum(tile.num_tokens for tile in self.tiles)


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image at its place in a prompt."""

    image: ProcessedImage
    positions: np.ndarray
    """The rising positions of the placeholder tokens, one for each embedding. Text tokens may lie between tiles."""

    @functools.cached_property
    def key(self) -> bytes:
        """A hash of the image and its place, which tells apart prompts that have the same tokens."""
        parts = self.image.digest, repr(self.image.grid).encode(), self.positions.astype(np.int64).tobytes()
        return hashlib.blake2b(b"".join(parts), digest_size=20).digest()

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def end(self) -> int:
        return int(self.positions[-1]) + 1


def keys_between(images: Iterable[PromptImage], start: int, end: int) -> bytes:
    """Returns the keys of the images that begin from `start` to `end`, which a hash of those tokens has to cover."""
    return b"".join([placed.key for placed in images if start <= placed.start < end])
