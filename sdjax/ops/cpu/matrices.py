"""Weight matrices in the layout of the C++ kernels: panels of 16 outputs, whose weights lie side by side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sdjax.ops.cpu import native
from sdjax.ops.dispatch import Backend
from sdjax.ops.linear import Matrix, starts_of
from sdjax.ops.quant.block_weights import ARRAYS, BITS, Blocks
from sdjax.platform import memory

# These two are as in linear.h.
_PANEL = 16  # A panel has this many outputs.
_GROUP = 4  # A group has this many panels.
_PAIRED = (jnp.dtype("bfloat16"), jnp.dtype("int8"))  # Their lines hold each output's two inputs side by side.


class PackedMatrix(struct.PyTreeNode, Matrix):
    """A matrix in panels for the C++ kernel, which skips padding rows. linear.h describes the layout."""

    panels: Array  # [panels, input pairs, 32], with 16-bit values as their bits
    shape: tuple[int, int] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    instruction_set: str = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        return self.apply_scaled(x, jnp.zeros(0), live)

    def apply_scaled(self, x: Array, scales: Array, live: Array | None = None) -> Array:
        kernel = native.kernel("linear", self.instruction_set, (x.shape[0], self.panels.shape[0] * _PANEL))
        count = jnp.asarray(x.shape[0] if live is None else live, jnp.int32)
        y = kernel(x.astype(jnp.float32), self.panels, scales, count, storage=native.storage_code(self.dtype))
        return y[:, : self.shape[0]]

    def apply_scaled_parts(self, x: Array, scales: Array, sizes: Sequence[int], live: Array | None) -> list[Array]:
        return self.cut(self.apply_scaled(x, scales, live), sizes)

    def apply_chosen(self, x: Array, chosen: Array, experts: int) -> Array:
        kernel = native.kernel("experts", self.instruction_set, (*chosen.shape, self.shape[0] // experts))
        return kernel(x.astype(jnp.float32), self.panels, chosen, storage=native.storage_code(self.dtype))

    def take(self, rows: Array) -> Array:
        rows = jnp.clip(rows, 0, self.shape[0] - 1)[:, None]
        columns = jnp.arange(self.shape[1])[None, :]
        lane, half = rows % _PANEL, columns % 2
        within = 2 * lane + half if self.dtype in _PAIRED else half * _PANEL + lane
        return jax.lax.bitcast_convert_type(self.panels[rows // _PANEL, columns // 2, within], self.dtype)

    def dense(self) -> Array:
        return self.take(jnp.arange(self.shape[0]))

    def with_rows(self, start: int, values: np.ndarray | Array) -> Matrix:
        panels = memory.to_host(self.panels)
        _pack(panels, start, np.asarray(values).astype(self.dtype, copy=False), self.instruction_set)
        return self.replace(panels=memory.to_device(panels, self.panels.sharding))


class PackedBlockMatrix(struct.PyTreeNode, Matrix):
    """A quantised matrix in panels for the C++ kernels. block_weights.h describes the layout."""

    panels: Array  # [panels, bytes]
    shape: tuple[int, int] = struct.field(pytree_node=False)
    format: tuple[int, ...] = struct.field(pytree_node=False)  # This is the kernels' `Format`.
    is_exact: bool = struct.field(pytree_node=False)  # Otherwise the kernels round their inputs.
    instruction_set: str = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        count = jnp.asarray(len(x) if live is None else live, jnp.int32)
        shape = (len(x), len(self.panels) * _PANEL)
        y = self._call("linear", shape, x.astype(jnp.float32), self.panels, count, exact=self.is_exact)
        return y[:, : self.shape[0]]

    def apply_chosen(self, x: Array, chosen: Array, experts: int) -> Array:
        shape = (*chosen.shape, self.shape[0] // experts)
        return self._call("experts", shape, x.astype(jnp.float32), self.panels, chosen, exact=self.is_exact)

    def take(self, rows: Array) -> Array:
        return self._call("rows", (len(rows), self.shape[1]), self.panels, rows.astype(jnp.int32))

    def dense(self) -> Array:
        return self.take(jnp.arange(self.shape[0]))

    def with_rows(self, start: int, values: Any) -> Matrix:
        panels = memory.to_host(self.panels)
        _pack_blocks(panels, start, values, self.instruction_set)
        return self.replace(panels=memory.to_device(panels, self.panels.sharding))

    def _call(self, operation: str, shape: tuple[int, ...], *operands: Array, **settings: Any) -> Any:
        kernel = native.kernel(f"block_{operation}", self.instruction_set, shape)
        return kernel(*operands, format=np.array(self.format, np.int64), **settings)


def make_matrix(parts: Sequence[np.ndarray], dtype: np.dtype, backend: Backend) -> Matrix:
    outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
    panels = _empty_panels(outputs, (-(-inputs // 2), 2 * _PANEL), backend.storage_dtype(dtype))
    for start, part in zip(starts_of(map(len, parts)), parts, strict=True):
        _pack(panels, start, part.astype(dtype, copy=False), backend.kernels)
    return PackedMatrix(memory.to_device(panels), (outputs, inputs), dtype, backend.kernels)


def make_block_matrix(parts: Sequence[Blocks], dtype: np.dtype, backend: Backend) -> Matrix:
    native.load_block_kernels(backend.kernels)
    first = parts[0]
    shape = (sum(map(len, parts)), first.inputs)
    panels = _empty_panels(shape[0], (_panel_bytes(first),), np.dtype(np.uint8))
    for start, part in zip(starts_of(map(len, parts)), parts, strict=True):
        _pack_blocks(panels, start, part, backend.kernels)
    # FP8 has no integer product. It goes through bfloat16 where that is the faster.
    is_exact = dtype == np.float32 or (first.encoding == "fp8" and not backend.kernels.endswith("bf16"))
    return PackedBlockMatrix(memory.to_device(panels), shape, _format(first), is_exact, backend.kernels)


def _empty_panels(outputs: int, panel_shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns room for this many outputs. The panels that hold padding are zero."""
    count = -(-outputs // (_PANEL * _GROUP)) * _GROUP
    panels = memory.host_empty((count, *panel_shape), dtype)
    panels[outputs // _PANEL :] = 0
    return panels


def _pack(panels: np.ndarray, start: int, rows: np.ndarray, instruction_set: str) -> None:
    """Writes rows into transposed panels: of adjacent pairs for bfloat16 and int8, of single values for the rest."""
    unit = np.dtype(f"u{2 * rows.itemsize}") if rows.dtype in _PAIRED else panels.dtype
    bits = np.ascontiguousarray(rows).view(panels.dtype)
    source = (np.pad(bits, ((0, 0), (0, 1))) if bits.shape[1] % 2 else bits).view(unit)
    _write_lanes(panels.view(unit).reshape(len(panels), -1, _PANEL), start, source, instruction_set)


def _pack_blocks(panels: np.ndarray, start: int, blocks: Blocks, instruction_set: str) -> None:
    for name, section in _sections(blocks).items():
        lanes = panels[:, section.start : section.end].view(section.unit).reshape(len(panels), -1, _PANEL)
        _write_lanes(lanes, start, np.ascontiguousarray(getattr(blocks, name)).view(section.unit), instruction_set)


def _write_lanes(lanes: np.ndarray, start: int, source: np.ndarray, instruction_set: str) -> None:
    """Writes rows of [outputs, units] into [panels, units, 16], from output `start` on."""
    head = min(-start % _PANEL, len(source))  # This many rows come before the first whole panel.
    first, whole = (start + head) // _PANEL, (len(source) - head) // _PANEL
    native.transpose(instruction_set, source[head : head + whole * _PANEL], lanes[first : first + whole])
    for row in (*range(head), *range(head + whole * _PANEL, len(source))):
        lanes[(start + row) // _PANEL, :, (start + row) % _PANEL] = source[row]


class _Section(NamedTuple):
    """One of a weight's arrays, within a panel."""

    start: int
    end: int
    unit: np.dtype


def _sections(blocks: Blocks) -> dict[str, _Section]:
    sections, start = {}, 0
    for name in ARRAYS:
        if (array := getattr(blocks, name)) is None:
            continue
        is_in_words = name in ("codes", "high_bits") and blocks.encoding != "fp8"
        end = start + _PANEL * array.shape[1] * array.itemsize
        sections[name] = _Section(start, end, np.dtype(f"u{4 if is_in_words else array.itemsize}"))
        start = end
    return sections


def _panel_bytes(blocks: Blocks) -> int:
    """Returns the size of a panel, rounded up so that each starts on a cache line."""
    used = max(section.end for section in _sections(blocks).values())
    return used + -used % 64


def _format(blocks: Blocks) -> tuple[int, ...]:
    numbers = [list(BITS).index(blocks.encoding), blocks.inputs, blocks.group, blocks.super_group, blocks.zero]
    numbers.append(_panel_bytes(blocks))
    sections = _sections(blocks)
    for name in ARRAYS:
        if name in sections:
            dtype = getattr(blocks, name).dtype
            storage = native.storage_code(blocks.byte_type if dtype == np.uint8 else dtype)
            numbers += [sections[name].start, int(storage)]
        else:
            numbers += [-1, -1]
    return tuple(numbers)
