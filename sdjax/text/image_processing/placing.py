"""Puts images into a prompt's token ids."""

from collections.abc import Sequence

import numpy as np

from sdjax.images import ProcessedImage, PromptImage


def place_images(
    token_ids: Sequence[int], images: Sequence[ProcessedImage], image_token_id: int, placeholder: str
) -> tuple[list[int], list[PromptImage]]:
    """Does `ImageProcessor.place`."""
    ids = list(token_ids)
    placed = _found_in(ids, images, image_token_id)
    if placed is not None:
        return ids, placed
    if (count := ids.count(image_token_id)) != len(images):
        raise ValueError(
            f"the prompt has {count} image placeholders but {len(images)} images; "
            f"write {placeholder} once for each image"
        )
    remaining = iter(images)
    expanded: list[int] = []
    for token in ids:
        expanded += next(remaining).token_ids if token == image_token_id else (token,)
    placed = _found_in(expanded, images, image_token_id)
    assert placed is not None
    return expanded, placed


def _found_in(ids: list[int], images: Sequence[ProcessedImage], image_token_id: int) -> list[PromptImage] | None:
    """Returns the images at their places, or None unless the ids have each one's tokens in full, and no others."""
    positions = np.flatnonzero(np.array(ids) == image_token_id)
    if len(positions) != sum(image.num_tokens for image in images):
        return None
    placed = []
    for image in images:
        own, positions = np.split(positions, [image.num_tokens])
        start = own[0] - image.token_ids.index(image_token_id)
        if start < 0 or tuple(ids[start : start + len(image.token_ids)]) != image.token_ids:
            return None
        placed.append(PromptImage(image, own))
    return placed
