"""The sizes of images, on which a processor and the memory budget of its tower have to agree."""

from collections.abc import Mapping
from typing import Any

_DEFAULT_QWEN_TOKENS = 2048  # A screen of 1920 x 1080 fits at its own size.
DEFAULT_SOFT_TOKENS = 280  # Gemma resizes each image to about this many tokens.
SOFT_TOKENS = (70, 140, 280, 560, 1120)  # It was trained with these.
MOST_CROPS_PER_SIDE = 6  # SmolVLM has tokens for so many rows and columns.
_LEAST_TILE_TOKENS = 64


def padded_tokens(count: int) -> int:
    """Returns how many tokens a tile has room for, if it has no fixed size. It is a power of two."""
    return max(_LEAST_TILE_TOKENS, 1 << (count - 1).bit_length())


def stated_size(settings: Mapping[str, Any], edge: str, alias: str | None = None) -> int | None:
    """Returns `size[edge]` of these `mm_processor_kwargs`, or its alias, or None if they have neither."""
    size = settings.get("size") or {}
    if not isinstance(size, Mapping) or size.keys() - {"shortest_edge", "longest_edge"}:
        raise ValueError(f"size in mm_processor_kwargs must be a dict such as {{{edge!r}: 1024}}, not {size!r}")
    name, value = (alias, settings[alias]) if alias and settings.get(alias) is not None else (edge, size.get(edge))
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{name} in mm_processor_kwargs must be a positive integer, not {value!r}")
    return value


def stated_max_pixels(settings: Mapping[str, Any]) -> int | None:
    return stated_size(settings, "longest_edge", "max_pixels")


def pixel_limit(settings: Mapping[str, Any], token_pixels: int) -> int:
    """Returns the most pixels that Qwen's tower gets, under an engine's settings. A larger image is shrunk."""
    return stated_max_pixels(settings) or _DEFAULT_QWEN_TOKENS * token_pixels


def stated_soft_tokens(settings: Mapping[str, Any]) -> int | None:
    value = settings.get("max_soft_tokens")
    if value is not None and (type(value) is not int or value not in SOFT_TOKENS):
        raise ValueError(f"max_soft_tokens in mm_processor_kwargs must be one of {SOFT_TOKENS}, not {value!r}")
    return value
