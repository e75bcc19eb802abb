"""PTX's types. A register holds 64 bits for each thread, and each instruction says what they mean."""

import functools
import re

import ml_dtypes
import numpy as np

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn}


@functools.cache
def width(kind):
    """Returns the bits of a type, such as "s32" or the pair "bf16x2"."""
    if kind.endswith("x2"):
        return 2 * width(kind[:-2])
    return {"pred": 1, "e4m3": 8}.get(kind) or int(re.search(r"\d+", kind)[0])


def decode(bits, kind):
    """Returns float32, int64, uint64 or bool. A pair gets a last axis of 2, with its low half first."""
    if kind == "pred":
        return bits != 0
    if kind.endswith("x2"):
        half = kind[:-2]
        return np.stack([decode(bits, half), decode(bits >> width(half), half)], -1)
    size = width(kind) // 8
    narrow = bits.astype(f"u{size}")
    if kind in FLOATS:
        return narrow.view(FLOATS[kind]).astype(np.float32)
    if kind.startswith("s"):
        return narrow.view(f"i{size}").astype(np.int64)
    return narrow.astype(np.uint64)


def encode(values, kind):
    """Undoes `decode`. A float is rounded to the nearest, and an integer wraps around."""
    if kind.endswith("x2"):
        halves = encode(values, kind[:-2])
        return halves[..., 0] | halves[..., 1] << width(kind[:-2])
    if kind in FLOATS:
        return values.astype(FLOATS[kind]).view(f"u{width(kind) // 8}").astype(np.uint64)
    return values.astype(np.uint64) & 2 ** width(kind) - 1


def literal(text):
    """Returns the bits of a number as PTX writes it. A float is "0f" and its bits."""
    if text[:2].lower() == "0f":
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64
