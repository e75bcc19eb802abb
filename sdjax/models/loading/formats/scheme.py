"""What a file in `formats/` declares, and the parts that they share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from sdjax.ops.quant.block_weights import LEAST_GROUP, Blocks, unpack_plane, whole_row

WORDS = ("I32", "U32")  # These are kinds of tensors, by their names in safetensors.


class Module(Protocol):
    """The tensors of one linear layer, by the last part of their names. A wrong one is refused by its full name."""

    name: str
    outputs: int
    inputs: int

    def size(self, part: str) -> int:
        """Returns how many values the tensor has, or 0 if there is none."""

    def read(self, part: str, shape: tuple[int, ...], kinds: Sequence[str]) -> np.ndarray: ...

    def scales(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        """They are finite floats. The file may have more or fewer axes of size 1."""


class Reader(Hashable, Protocol):
    def __call__(self, module: Module) -> Blocks: ...


class Scheme(NamedTuple):
    """A checkpoint's `quantization_config`. Its functions take a module's name as the checkpoint has it.

    The tensors decide whether a module is quantised. `leaves_out` serves where there are none, as for an estimate.
    """

    reader_for: Callable[[str], Reader | None]
    leaves_out: Callable[[str], bool]


def group_size(stated: Any) -> int | None:
    """None stands for a whole row."""
    if stated in (None, -1):
        return None
    if type(stated) is not int or stated < 1 or stated % LEAST_GROUP:
        raise ValueError(f"a group size of {stated!r} is not supported; it must be a multiple of {LEAST_GROUP}")
    return stated


def groups_of(module: Module, group: int | None) -> tuple[int, int]:
    """Returns the size of a group, and how many a row has."""
    size = group or whole_row(module.inputs)
    return size, -(-module.inputs // size)


def fields_of(words: np.ndarray, bits: int) -> np.ndarray:
    """Returns a byte for each field of a row's words, from the lowest bits of the first word on."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return packed if bits == 8 else unpack_plane(packed, bits, run=1)


def integer_blocks(codes: np.ndarray, bits: int, zero_points: np.ndarray | None, **fields: Any) -> Blocks:
    """Codes and zero points are unsigned. With no zero points, the middle code stands for zero."""
    middle = 2 ** (bits - 1)
    if zero_points is not None:
        fields["zero_points"] = (zero_points.astype(np.int16) - middle).astype(np.int8)
    return Blocks.pack(f"int{bits}", codes, zero=middle, **fields)


def check_finite_float8(values: np.ndarray, name: str) -> None:
    """The kernels do not look for NaN in a weight. Its two codes are the largest signed and unsigned bytes."""
    if values.view(np.int8).max() == 0x7F or values.view(np.uint8).max() == 0xFF:
        raise ValueError(f"{name} has values that are not finite")


def names_in(config: dict[str, Any], *keys: str) -> list[str]:
    lists = [config.get(key) or [] for key in keys]
    for key, names in zip(keys, lists, strict=True):
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{key} must be a list of names, not {names!r}")
    return [name for names in lists for name in names]


def head_or_any_of(names: list[str]) -> Callable[[str], bool]:
    """Returns a `leaves_out` for names that may be any run of the parts of a module's name."""
    return lambda module: any(f".{name}." in f".{module}." for name in ("lm_head", *names))
