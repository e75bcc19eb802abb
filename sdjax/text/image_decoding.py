"""Turns an image's file, array or PIL image into the upright RGB picture that a viewer would show.

It imports Pillow, so it is itself imported only when an image comes.
"""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 2**26
MAX_SIDE = 2**16

# Pillow knows many more, and starts another program for one of them.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_CHANNELS = (1, 2, 3, 4)


def decode(given: Any) -> Image.Image:
    """Returns the picture in RGB. One with too many pixels is refused from its header."""
    if isinstance(given, bytes):
        image = _opened(given)
    elif isinstance(given, Image.Image):
        image = given
    elif hasattr(given, "__array__"):
        image = _from_array(np.asarray(given))
    else:
        raise ValueError(f"it must be a PIL image, an array or a file's bytes, not {type(given).__name__}")
    _check_pixels(*image.size)
    try:
        return _in_rgb(ImageOps.exif_transpose(image))
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ValueError(f"it is broken: {error}") from error


def _opened(data: bytes) -> Image.Image:
    """Reads a file's header."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        raise ValueError(f"it is broken, or in none of the formats {', '.join(formats)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"it has more than the limit of {MAX_PIXELS} pixels; scale it down") from None
    except Exception as error:
        raise ValueError(f"it is broken: {error}") from error


def _check_pixels(width: int, height: int) -> None:
    if not width or not height:
        raise ValueError("it has no pixels")
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, more than the limit of {MAX_PIXELS} pixels; scale it down")
    if max(width, height) > MAX_SIDE:
        raise ValueError(f"it has {width} x {height} pixels, but a side may have at most {MAX_SIDE}; scale it down")


def _from_array(array: np.ndarray) -> Image.Image:
    """Returns the image in an array, whose channels are its last axis, its first, or absent."""
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim == 3 and array.shape[0] in _CHANNELS and array.shape[2] not in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _CHANNELS:
        raise ValueError(f"its array has the shape {array.shape}; give (height, width, channels), with 1 to 4 channels")
    _check_pixels(array.shape[1], array.shape[0])
    levels = _in_8_bits(array)
    return Image.fromarray(levels[:, :, 0] if levels.shape[2] == 1 else levels)


def _in_8_bits(array: np.ndarray) -> np.ndarray:
    """Returns levels from 0 to 255. Unsigned 16-bit ones span their type, and fractions end at 1."""
    kind = array.dtype.kind
    if kind == "u" and array.itemsize <= 2:
        return array if array.itemsize == 1 else (array >> 8).astype(np.uint8)
    if kind not in "buif" or not 0 <= array.min() <= array.max() <= 255:
        raise ValueError("its values must be numbers from 0 to 255, or from 0 to 1")
    scale = 255 if kind in "bf" and array.max() <= 1 else 1
    return np.rint(array.astype(np.float32) * scale).astype(np.uint8)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, which leaves a white picture.
        levels = np.asarray(image)
        is_16_bits = image.mode == "I" and levels.max() > 255
        image = Image.fromarray(_in_8_bits(levels.clip(0, 2**16 - 1).astype(np.uint16) if is_16_bits else levels))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
