"""A model's vision tower in an engine: loaded for the first image, compiled for each shape of tile, and cached."""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import cachetools
import jax
import numpy as np

from sdjax.core.compilation.compiler import Compiler
from sdjax.core.runner.weights import Weights
from sdjax.images import ProcessedImage, Tile
from sdjax.models.towers import Tower, VisionSpec
from sdjax.platform.devices import default_device

# The host keeps this much of the latest embeddings, for a prompt's next chunk and for other prompts with the image.
_CACHED_BYTES = 2**28


class ImageEncoder:
    """Turns tiles into embeddings. `prepare` may run on another thread than the steps."""

    def __init__(self, spec: VisionSpec, load: Callable[[], Tower], compiler: Compiler) -> None:
        self._spec = spec
        self.weights: Weights | None = None
        self.tiles_encoded = 0
        self._load = load
        self._device = default_device()
        self._compiler = compiler  # Once the tower is loaded, this is one of its own.
        self._loading = threading.Lock()
        self._prepared: set[tuple[Any, ...]] = set()
        self._cache: cachetools.LRUCache = cachetools.LRUCache(_CACHED_BYTES, getsizeof=_charged_bytes)

    def loaded(self) -> Weights:
        """Returns the tower's weights, which are read on the first call."""
        with self._loading:
            if self.weights is None:
                weights = Weights(self._load, self._device, self._compiler.placement)
                self._compiler = self._compiler.for_other(jax.tree.flatten(weights.abstract))
                self.weights = weights
        return self.weights

    def owns(self, name: str) -> bool:
        """Returns whether a checkpoint's tensor is the tower's."""
        return self._spec.tower.rename(name) is not None

    def is_prepared(self, images: Iterable[ProcessedImage]) -> bool:
        return all(_shapes(tile) in self._prepared for image in images for tile in image.tiles)

    def prepare(self, images: Iterable[ProcessedImage]) -> None:
        """Loads the tower, and compiles it for these images' tiles."""
        weights = self.loaded()
        for tile in (tile for image in images for tile in image.tiles):
            self._compiler.prepare(self._program(), weights.placed_abstract, tile.arrays, shapes=_shapes(tile))
            self._prepared.add(_shapes(tile))

    def embed(self, image: ProcessedImage, start: int, end: int, owner: Hashable) -> np.ndarray:
        """Returns the image's embeddings from `start` to `end`. Only the tiles that hold those are encoded.

        The cache keeps owners apart, since a quick answer would tell one what another has sent.
        """
        parts = []
        first = 0
        for index, tile in enumerate(image.tiles):
            if first < end and start < first + tile.num_tokens:
                parts.append(self._encoded(image, index, owner)[max(start - first, 0) : end - first])
            first += tile.num_tokens
        return np.concatenate(parts)

    def forget(self) -> None:
        """Empties the cache of embeddings."""
        self._cache.clear()

    def _encoded(self, image: ProcessedImage, index: int, owner: Hashable) -> np.ndarray:
        key = owner, image.digest, index
        if key not in self._cache:
            tile = image.tiles[index]
            arrays = self.loaded().arrays
            rows = self._compiler.call(self._program(), arrays, tile.arrays, shapes=_shapes(tile))
            self._cache[key] = np.array(np.asarray(rows)[: tile.num_tokens])
            self.tiles_encoded += 1
        return self._cache[key]

    def _program(self) -> Callable[..., Any]:
        abstract = self.loaded().abstract

        def encode_tile(weights: Any, arrays: Any, shapes: Any) -> Any:
            return jax.tree.unflatten(jax.tree.structure(abstract), weights)(**arrays)

        return encode_tile


def _shapes(tile: Tile) -> tuple[Any, ...]:
    return tuple((name, array.shape, array.dtype.name) for name, array in sorted(tile.arrays.items()))


def _charged_bytes(embeddings: np.ndarray) -> int:
    """Returns what embeddings count for in the cache. Even the largest are kept, since later chunks need them."""
    return min(embeddings.nbytes, _CACHED_BYTES // 2)
