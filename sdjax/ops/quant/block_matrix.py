"""Matrices whose weights stay quantised in memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sdjax.ops.backend import Backend
from sdjax.ops.cpu import native
from sdjax.ops.linear import PANEL, DenseMatrix, Matrix, empty_panels, overwrite, write_lanes
from sdjax.ops.quant.block_weights import ARRAYS, BITS, Blocks, concatenate, each_array
from sdjax.platform import memory


class BlockMatrix(struct.PyTreeNode, Matrix):
    """Triton's kernel unpacks it in registers. The reference decodes all of it for each product."""

    blocks: Blocks
    dtype: np.dtype = struct.field(pytree_node=False)  # Weights are rounded to it, as a dense matrix's would be.
    backend: Backend = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        return self.apply_unsummed(x, live, self.backend).sum(0)

    def apply_unsummed(self, x: Array, live: Array | None, backend: Backend) -> Array:
        if self.backend.kernels == "triton":
            from sdjax.ops.triton.block_linear import product_terms

            return product_terms(self.blocks, x.astype(self.dtype), self.backend)
        return DenseMatrix(self.dense().astype(self.dtype), self.backend.on_cpu).apply(x)[None]

    def take(self, rows: Array) -> Array:
        return each_array(lambda array: array.at[rows].get(mode="clip"), self.blocks).decoded()

    def dense(self) -> Array:
        return self.blocks.decoded()

    def with_rows(self, start: int, values: Any) -> Matrix:
        blocks = each_array(lambda old, new: overwrite(old, start, new, old.dtype), self.blocks, values)
        return self.replace(blocks=blocks)


class _Section(NamedTuple):
    """One of a weight's arrays, within a panel."""

    start: int
    end: int
    unit: np.dtype


class PackedBlockMatrix(struct.PyTreeNode, Matrix):
    """Panels for the C++ kernels. block_weights.h describes the layout."""

    panels: Array  # [panels, bytes]
    shape: tuple[int, int] = struct.field(pytree_node=False)
    format: tuple[int, ...] = struct.field(pytree_node=False)  # This is the kernels' `Format`.
    is_exact: bool = struct.field(pytree_node=False)  # Otherwise the kernels round their inputs to 8 bits.
    instruction_set: str = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        count = jnp.asarray(len(x) if live is None else live, jnp.int32)
        return self.multiply("linear", x, count, (len(x), len(self.panels) * PANEL))[:, : self.shape[0]]

    def multiply(self, operation: str, x: Array, selection: Array, shape: tuple[int, ...]) -> Array:
        """The selection is the count of live rows for "linear", and each token's choices for "experts"."""
        return self._call(operation, shape, x.astype(jnp.float32), self.panels, selection, exact=self.is_exact)

    def take(self, rows: Array) -> Array:
        rows = jnp.clip(rows, 0, self.shape[0] - 1).astype(jnp.int32)
        return self._call("rows", (len(rows), self.shape[1]), self.panels, rows)

    def dense(self) -> Array:
        return self.take(jnp.arange(self.shape[0]))

    def with_rows(self, start: int, values: Any) -> Matrix:
        panels = memory.to_host(self.panels)
        _pack(panels, start, values, self.instruction_set)
        return self.replace(panels=memory.to_device(panels, self.panels.sharding))

    def _call(self, operation: str, shape: tuple[int, ...], *operands: Array, **settings: Any) -> Any:
        kernel = native.kernel(f"block_{operation}", self.instruction_set, shape)
        return kernel(*operands, format=np.array(self.format, np.int64), **settings)


def make_block_matrix(parts: Sequence[Blocks], dtype: np.dtype, backend: Backend) -> Matrix:
    """Stacks parts of one form into one matrix on the default device."""
    if not backend.is_native:
        blocks = concatenate(parts)
        if backend.on_cpu:  # The CPU device would adopt an array, which may be a mapped file.
            blocks = each_array(np.array, blocks)
        return BlockMatrix(each_array(memory.to_device, blocks), dtype, backend)
    native.load_block_kernels(backend.kernels)
    first, outputs = parts[0], sum(map(len, parts))
    panels = empty_panels(outputs, (_panel_bytes(first),), np.dtype(np.uint8))
    start = 0
    for part in parts:
        _pack(panels, start, part, backend.kernels)
        start += len(part)
    is_exact = dtype == np.float32
    return PackedBlockMatrix(
        memory.to_device(panels), (outputs, first.inputs), _format(first), is_exact, backend.kernels
    )


def block_matrices(model: Any) -> list[BlockMatrix]:
    return list(filter(_is_block_matrix, jax.tree.leaves(model, is_leaf=_is_block_matrix)))


def with_reference_kernels(model: Any) -> Any:
    """Returns a pytree whose quantised matrices no longer use Triton."""

    def changed(value: Any) -> Any:
        return value.replace(backend=value.backend.reference) if _is_block_matrix(value) else value

    return jax.tree.map(changed, model, is_leaf=_is_block_matrix)


def largest_operand(weights: Any) -> int:
    """Returns the bytes of the largest array that XLA itself multiplies. The weights may be outlines."""

    def size(leaf: Any) -> int:
        if _is_block_matrix(leaf) and leaf.backend.kernels == "triton":
            return 0
        return math.prod(leaf.blocks.shape if _is_block_matrix(leaf) else leaf.shape) * leaf.dtype.itemsize

    return max(map(size, jax.tree.leaves(weights, is_leaf=_is_block_matrix)))


def _is_block_matrix(value: Any) -> bool:
    return isinstance(value, BlockMatrix)


def _sections(blocks: Blocks) -> dict[str, _Section]:
    sections, start = {}, 0
    for name in ARRAYS:
        if (array := getattr(blocks, name)) is None:
            continue
        is_in_words = name in ("codes", "high_bits") and blocks.encoding != "fp8"
        end = start + PANEL * array.shape[1] * array.itemsize
        sections[name] = _Section(start, end, np.dtype(f"u{4 if is_in_words else array.itemsize}"))
        start = end
    return sections


def _panel_bytes(blocks: Blocks) -> int:
    """Each panel starts on a cache line."""
    used = max(section.end for section in _sections(blocks).values())
    return used + -used % 64


def _format(blocks: Blocks) -> tuple[int, ...]:
    numbers = [list(BITS).index(blocks.encoding), blocks.inputs, blocks.group, blocks.super_group, blocks.zero]
    numbers.append(_panel_bytes(blocks))
    sections = _sections(blocks)
    for name in ARRAYS:
        if name in sections:
            dtype = getattr(blocks, name).dtype
            storage = native.storage_code(jnp.dtype("float8_e4m3fn") if dtype == np.uint8 else dtype)
            numbers += [sections[name].start, int(storage)]
        else:
            numbers += [-1, -1]
    return tuple(numbers)


def _pack(panels: np.ndarray, start: int, blocks: Blocks, instruction_set: str) -> None:
    for name, section in _sections(blocks).items():
        lanes = panels[:, section.start : section.end].view(section.unit).reshape(len(panels), -1, PANEL)
        write_lanes(lanes, start, np.ascontiguousarray(getattr(blocks, name)).view(section.unit), instruction_set)
