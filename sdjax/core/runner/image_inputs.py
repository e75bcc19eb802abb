"""Lays out, on the host, what a model has to know of the images in a step's stretches of prompts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sdjax.cache.images import ImageInputs
from sdjax.core.scheduler_output import ImageStretch
from sdjax.images import ProcessedImage, PromptImage
from sdjax.models import Decoder

Embed = Callable[[ProcessedImage, int, int], np.ndarray]  # It returns an image's embeddings from one index to another.


def image_inputs(model: Decoder, stretches: Sequence[ImageStretch], rows: int, size: int, embed: Embed) -> ImageInputs:
    """Returns the inputs for these stretches, padded to `size` tokens."""
    config = model.config
    assert config.vision
    zeros: Any = np.zeros  # A launch takes arrays of the host too.
    inputs: Any = ImageInputs(
        start=zeros(rows, np.int32),
        count=zeros(rows, np.int32),
        first=zeros(rows, np.int32),
        is_image=zeros(size, bool),
        embeddings=zeros((size, config.hidden_size), model.activation_dtype),
        rope_positions=zeros((3, size), np.int32) if config.has_multimodal_rope else None,
        ends=zeros(size, np.int32) if config.vision.bidirectional else None,
    )
    first = 0
    for row, start, end, images in stretches:
        inputs.start[row] = start
        inputs.count[row] = end - start
        inputs.first[row] = first
        if inputs.rope_positions is not None:
            inputs.rope_positions[:, first : first + end - start] = rope_positions(images, start, end)
        for placed in images:
            low, high = np.searchsorted(placed.positions, [start, end])
            if low == high:
                continue
            places = first + placed.positions[low:high] - start
            inputs.is_image[places] = True
            inputs.embeddings[places] = embed(placed.image, low, high)
            if inputs.ends is not None:
                inputs.ends[places] = min(placed.end, end)  # Only a draft model's stretch can end inside an image.
        first += end - start
    return inputs


def rope_positions(images: Sequence[PromptImage], start: int, end: int) -> np.ndarray:
    """Returns the time, row and column that a multimodal rope gives each token from `start` to `end`.

    Text has the same number on each axis. An image's tokens count rows and columns from the number of the first.
    """
    index = np.arange(start, end)
    positions = np.stack([index] * 3)
    for count, placed in enumerate(images):
        assert placed.image.grid
        is_inside = (index >= placed.start) & (index < placed.end)
        row, column = np.divmod(index[is_inside] - placed.start, placed.image.grid[1])
        origin = placed.start + rope_shift(images[:count])
        positions[:, is_inside] = origin + np.stack([np.zeros_like(row), row, column])
        positions[:, index >= placed.end] += rope_shift([placed])
    return positions


def rope_shift(images: Sequence[PromptImage]) -> int:
    """Returns what a multimodal rope adds to the positions after these images. Each counts as its longer side."""
    return sum(max(placed.image.grid) - len(placed.positions) for placed in images if placed.image.grid)
