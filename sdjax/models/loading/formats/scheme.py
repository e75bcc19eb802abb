"""What a file in `formats/` declares, and the parts that they share."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from sdjax.ops.quant.block_weights import LEAST_GROUP, Blocks, InputOrder, unpack_plane, whole_row

WORDS = ("I32", "U32")


@dataclasses.dataclass
class Module(abc.ABC):
    """The tensors of one linear layer, by the last part of their names. A wrong one is refused by its full name."""

    name: str
    outputs: int
    inputs: int

    @abc.abstractmethod
    def size(self, part: str) -> int:
        """Returns how many values the tensor has, or 0 if there is none."""

    @abc.abstractmethod
    def read(self, part: str, shape: tuple[int, ...], kinds: Sequence[str] = WORDS) -> np.ndarray:
        """Reads a tensor of one of these kinds, by their names in safetensors. By default it holds packed words."""

    @abc.abstractmethod
    def scales(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        """Reads finite floats. The file may have more or fewer axes of size 1."""

    def float8_bits(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        """Reads float8 as bytes, and refuses NaN, which the kernels do not look for in a weight."""
        bits = self.read(part, shape, ("F8_E4M3",)).view(np.uint8)
        if bits.view(np.int8).max() == 0x7F or bits.max() == 0xFF:  # NaN is the largest signed or unsigned byte.
            raise ValueError(f"{self.name}.{part} has values that are not finite")
        return bits

    def exponents(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        """Reads powers of two (e8m0) as bytes."""
        return self.read(part, shape, ("U8",))

    def groups(self, stated: int | None) -> tuple[int, int]:
        """Returns the size of a group, and how many a row has. None stands for a whole row."""
        size = stated or whole_row(self.inputs)
        return size, -(-self.inputs // size)

    def input_order(self, part: str, group: int) -> np.ndarray | None:
        """Reads each input's group, and returns the inputs sorted by that. Returns None if they are sorted already."""
        groups = self.read(part, (self.inputs,), ("I32", "I64"))
        order, in_turn = np.argsort(groups, kind="stable"), np.arange(self.inputs)
        if (groups[order] != in_turn // group).any():
            raise ValueError(f"{self.name}.{part} does not give each group {group} inputs, as its group size implies")
        return None if (order == in_turn).all() else order


class Reader(Hashable, Protocol):
    def __call__(self, module: Module) -> Blocks: ...


class Scheme(NamedTuple):
    """A checkpoint's `quantization_config`. Its functions take a module's name as the checkpoint has it.

    The tensors decide whether a module is quantised. `leaves_out` serves where there are none, as for an estimate.
    """

    reader_for: Callable[[str], Reader | None]
    leaves_out: Callable[[str], bool]


def group_size(stated: Any) -> int | None:
    """Checks a stated group size and returns it. None stands for a whole row."""
    if stated in (None, -1):
        return None
    if type(stated) is not int or stated < 1 or stated % LEAST_GROUP:
        raise ValueError(f"a group size of {stated!r} is not supported; it must be a multiple of {LEAST_GROUP}")
    return stated


def fields_of(words: np.ndarray, bits: int) -> np.ndarray:
    """Returns a byte for each field of a row's words, from the lowest bits of the first word on."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return packed if bits == 8 else unpack_plane(packed, bits, run=1)


def integer_blocks(
    codes: np.ndarray, bits: int, zero_points: np.ndarray | None, order: np.ndarray | None = None, **fields: Any
) -> Blocks:
    """Builds a weight from unsigned codes and zero points. With no zero points, the middle code stands for zero.

    `order` is that of `Module.input_order`.
    """
    if order is not None:
        codes = codes.take(order, axis=1)
        fields["order"] = InputOrder.of(order[None])
    middle = 2 ** (bits - 1)
    if zero_points is not None:
        fields["zero_points"] = (zero_points.astype(np.int16) - middle).astype(np.int8)
    return Blocks.pack(f"int{bits}", codes, zero=middle, **fields)


def names_in(config: dict[str, Any], *keys: str) -> list[str]:
    """Returns the names that are listed under these keys."""
    lists = [config.get(key) or [] for key in keys]
    for key, names in zip(keys, lists, strict=True):
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{key} must be a list of names, not {names!r}")
    return [name for names in lists for name in names]


def head_or_any_in(config: dict[str, Any], *keys: str) -> Callable[[str], bool]:
    """Returns a `leaves_out` for the names under these keys, which may be any run of the parts of a module's name."""
    names = ["lm_head", *names_in(config, *keys)]
    return lambda module: any(f".{name}." in f".{module}." for name in names)
