"""The one form that every quantised weight takes, whichever file it came from.

Each weight is a code. A group of consecutive inputs shares a few factors, and

    weight = super_scale * scale * (value of the code - zero - zero point) - super_min * min

Codes are packed in blocks of 32 inputs. With b bits to a code, a block has 4 b bytes, and input i lies in byte
i % (4 b) from bit b * (i // (4 b)) on. Five and six bits are two such planes: the low four bits, and the rest.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

BLOCK = 32
LEAST_GROUP = 16  # Every group is a multiple of this.

# The bits of each encoding, in the order of block_weights.h.
BITS = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "fp4": 4, "iq4": 4, "fp8": 8}
# An integer code is its own value. These have a table, and "iq4" has that of llama.cpp's IQ4 types.
TABLES = {
    "fp4": np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32),
    "iq4": np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32),
    "fp8": np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32),
}

_BY_GROUP = ("scales", "zero_points", "mins")
_BY_SUPER_GROUP = ("super_scales", "super_mins")
FACTORS = (*_BY_GROUP, *_BY_SUPER_GROUP)
ARRAYS = ("codes", "high_bits", *FACTORS)


class GroupIsCut(ValueError):
    """A cut between columns would leave groups that are too small for the kernels."""


class InputOrder(NamedTuple):
    """The input that each column of a weight belongs to, for each of its experts. It is hashable, to be in a form."""

    data: bytes
    experts: int
    is_slice: bool  # The weight is some of another's columns, and these are that one's inputs.

    @classmethod
    def of(cls, orders: np.ndarray, is_slice: bool = False) -> "InputOrder":
        return cls(orders.astype(np.int32).tobytes(), len(orders), is_slice)

    @property
    def array(self) -> np.ndarray:
        """The orders as [experts, columns]."""
        return np.frombuffer(self.data, np.int32).reshape(self.experts, -1)


class Blocks(struct.PyTreeNode):
    """A weight of [..., outputs, inputs]. Its arrays differ only in their last axis, and may be NumPy's or JAX's.

    A factor is float32, float16, bfloat16 or int8, or else uint8, which holds the bits of a float8 (e4m3).
    With `has_exponents` those bits are e8m0, a power of two, as in MXFP4. Then the scales are the only factors.
    A row's last block, group and super group may be short.
    """

    encoding: str = struct.field(pytree_node=False)
    inputs: int = struct.field(pytree_node=False)
    group: int = struct.field(pytree_node=False)
    codes: Any  # This is the plane of the low four bits, or of all eight.
    scales: Any
    high_bits: Any = None
    order: InputOrder | None = struct.field(pytree_node=False, default=None)  # Act-order's columns are sorted by group.
    zero: int = struct.field(pytree_node=False, default=0)
    zero_points: Any = None
    mins: Any = None
    super_group: int = struct.field(pytree_node=False, default=0)  # It is a multiple of the group, if there is one.
    super_scales: Any = None
    super_mins: Any = None
    has_exponents: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def pack(cls, encoding: str, codes: Any, **fields: Any) -> "Blocks":
        """Builds a weight from one byte for each code."""
        return cls(encoding=encoding, inputs=codes.shape[-1], **pack_codes(codes, BITS[encoding]), **fields)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs

    @property
    def form(self) -> tuple[Any, ...]:
        """A value that is equal for weights which can be the rows of one matrix."""
        arrays, structure = jax.tree.flatten(self)
        return structure, *(array.dtype for array in arrays)

    @property
    def byte_type(self) -> np.dtype:
        """The type whose bits a factor of uint8 holds."""
        return jnp.dtype("float8_e8m0fnu" if self.has_exponents else "float8_e4m3fn")

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Blocks":
        return jax.tree.map(lambda array: array[rows], self)

    def unpacked_codes(self) -> Any:
        """Returns one byte for each code."""
        bits = BITS[self.encoding]
        if self.high_bits is None:
            return unpack_plane(self.codes, bits)[..., : self.inputs]
        return (unpack_plane(self.codes, 4) | unpack_plane(self.high_bits, bits - 4) << 4)[..., : self.inputs]

    def decoded(self) -> Any:
        """Returns the weight in float32."""
        values = self.decode(self.unpacked_codes())
        if self.order is None:
            return values
        by_expert = values.reshape(self.order.experts, -1, self.inputs)
        columns = np.argsort(self.order.array, axis=1)[:, None]
        return _numpy_for(values).take_along_axis(by_expert, columns, axis=2).reshape(values.shape)

    def decode(self, codes: Any) -> Any:
        """Returns the weight that these codes, of one byte each, make with the factors."""
        table = TABLES.get(self.encoding)
        values = codes.astype(np.float32) if table is None else _numpy_for(codes).asarray(table)[codes]
        values = values - self.zero
        if self.zero_points is not None:
            values = values - self._for_each_input(self.zero_points, None)
        values = values * self._for_each_input(self.scales, self.super_scales)
        return values if self.mins is None else values - self._for_each_input(self.mins, self.super_mins)

    def columns(self, width: int, chosen: Sequence[int]) -> "Blocks":
        """Cuts the inputs into pieces of this width, and joins the chosen ones. A group that is cut becomes several."""
        inputs = width * len(chosen)

        def pick(array: np.ndarray) -> np.ndarray:
            pieces = array.reshape(*array.shape[:-1], self.inputs // width, -1)
            return pieces[..., chosen, :].reshape(*array.shape[:-1], -1)

        def regrouped(span_name: str, names: Sequence[str]) -> dict[str, Any]:
            span = getattr(self, span_name)
            if not span or span >= self.inputs:
                return {span_name: span}
            common = math.gcd(span, width)
            if common % LEAST_GROUP:
                raise GroupIsCut(f"its groups of {span} inputs cannot be cut into pieces of {width}")
            present = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
            finer = np.arange(0, self.inputs, common) // span
            return {span_name: common} | {name: pick(array[..., finer]) for name, array in present.items()}

        factors = regrouped("group", _BY_GROUP) | regrouped("super_group", _BY_SUPER_GROUP)
        if width % BLOCK:
            planes = pack_codes(pick(self.unpacked_codes()), BITS[self.encoding])
        else:
            planes = jax.tree.map(pick, {"codes": self.codes, "high_bits": self.high_bits})
        order = self.order and InputOrder.of(pick(self.order.array), is_slice=True)
        return self.replace(inputs=inputs, order=order, **planes, **factors)

    def _for_each_input(self, by_group: Any, by_super_group: Any) -> Any:
        factors = _powers_of_two(by_group) if self.has_exponents else _widened(by_group)
        if by_super_group is not None:
            groups = np.arange(factors.shape[-1])
            factors = factors * _widened(by_super_group)[..., groups * self.group // self.super_group]
        return factors.repeat(min(self.group, self.inputs), axis=-1)[..., : self.inputs]


Weight = np.ndarray | Blocks  # This is what a checkpoint gives for a matrix.


def whole_row(inputs: int) -> int:
    """Returns the size of a group that has all of a row."""
    return inputs + -inputs % BLOCK


def decoded(weight: Weight) -> np.ndarray:
    """Returns a weight as floats, whether it is quantised or not."""
    return weight.decoded() if isinstance(weight, Blocks) else weight


def form_of(weight: Weight) -> tuple[Any, ...] | None:
    return weight.form if isinstance(weight, Blocks) else None


def each_array(change: Callable[..., Any], *weights: Any) -> Any:
    """Changes weights of one form along any axis but the last."""
    return jax.tree.map(change, *weights)


def concatenate(weights: Sequence[Any], axis: int = 0) -> Any:
    """Joins weights of one form."""
    if len(weights) == 1:
        return weights[0]
    return each_array(lambda *arrays: _numpy_for(arrays[0]).concatenate(arrays, axis), *weights)


def with_zero_rows(weight: Any, count: int) -> Any:
    """Returns the weight with this many more outputs."""

    def padded(array: Any) -> Any:
        return _numpy_for(array).pad(array, [(0, 0)] * (array.ndim - 2) + [(0, count), (0, 0)])

    return each_array(padded, weight) if count else weight


def with_zero_inputs(blocks: Blocks, count: int) -> Blocks:
    """Returns the weight with this many more inputs. Its groups must stay whole, and it has no super groups."""

    def padded(array: np.ndarray) -> np.ndarray:
        added = array.shape[-1] * count // blocks.inputs
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, added)])

    return each_array(padded, blocks).replace(inputs=blocks.inputs + count) if count else blocks


def repeated_row(weight: Weight, *leading: int) -> Any:
    """Returns a weight of [*leading, inputs] that has only the first row of this one, and so takes no memory."""
    first = each_array(lambda array: array[(0,) * (array.ndim - 1)], weight)
    return each_array(lambda row: np.broadcast_to(row, (*leading, len(row))), first)


def reshaped(weight: Any, *leading: int) -> Any:
    """Returns the weight with these axes before its inputs."""
    return each_array(lambda array: array.reshape(*leading, array.shape[-1]), weight)


def pack_codes(codes: Any, bits: int) -> dict[str, Any]:
    """Returns the fields `codes` and `high_bits` of `Blocks`, from one byte for each code."""
    if missing := -codes.shape[-1] % BLOCK:
        codes = _numpy_for(codes).pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, missing)])
    if bits in (4, 8):
        return {"codes": pack_plane(codes, bits), "high_bits": None}
    return {"codes": pack_plane(codes & 15, 4), "high_bits": pack_plane(codes >> 4, bits - 4)}


def pack_plane(codes: Any, bits: int) -> Any:
    """Packs codes of so many bits into bytes. A byte holds several, which are 4 * bits inputs apart."""
    leading = codes.shape[:-1]
    fields = codes.reshape(*leading, -1, 8 // bits, 4 * bits)
    if isinstance(fields, np.ndarray):  # NumPy is slow over a short axis, and no field spills into the next byte.
        fields = np.ascontiguousarray(fields).view(np.uint32)
    packed = fields[..., 0, :]
    for field in range(1, 8 // bits):
        packed = packed | fields[..., field, :] << field * bits
    return packed.reshape(*leading, -1).view(np.uint8)


def unpack_plane(packed: Any, bits: int, run: int | None = None) -> Any:
    """Returns one byte for each code. Other files have their fields `run` inputs apart."""
    leading = packed.shape[:-1]
    runs = packed.reshape(*leading, -1, run or 4 * bits)
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return _numpy_for(packed).stack(fields, axis=-2).reshape(*leading, -1)


def _widened(factors: Any) -> Any:
    if factors.dtype == np.uint8:
        return _numpy_for(factors).asarray(TABLES["fp8"])[factors]
    return factors.astype(np.float32)


def _powers_of_two(exponents: Any) -> Any:
    """Decodes e8m0. The least exponent gives zero, as in the kernels, since XLA flushes 2 ** -127 to that."""
    return (exponents.astype(np.int32) << 23).view(np.float32)


def _numpy_for(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp
