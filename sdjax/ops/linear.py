"""Weight matrices. How one is laid out in memory is private to its type."""

import abc
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.ops import memory, native
from sdjax.ops.backend import Backend, precision

_PANEL = 16  # outputs to a panel, and
_GROUP = 4  # panels to a group, as in kernels.cc


class Matrix(abc.ABC):
    """An [outputs, inputs] weight. Each kind is a pytree."""

    @abc.abstractmethod
    def apply(self, x: Float[Array, "rows inputs"], live: Int[Array, ""] | None = None) -> Float[Array, "rows outputs"]:
        """x times the transposed matrix, in float32. Rows from `live` on are padding, and come back undefined."""

    @abc.abstractmethod
    def take(self, rows: Int[Array, " n"]) -> Float[Array, "n inputs"]:
        """Some rows of the matrix: an embedding lookup."""

    @abc.abstractmethod
    def dense(self) -> Float[Array, "outputs inputs"]:
        """The matrix in Hugging Face's layout."""


class DenseMatrix(struct.PyTreeNode, Matrix):
    """XLA's own product: the GPU's path, the reference, and the one that can be differentiated."""

    array: Array
    on_cpu: bool = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        rows, dtype = x.shape[0], self.array.dtype
        if self.on_cpu and rows == 1 and dtype != jnp.float32:
            x = jnp.pad(x, ((0, 1), (0, 0)))  # XLA's 16-bit matrix-vector product is ten times slower than two rows
        dimensions = (((1,), (1,)), ((), ()))
        return jax.lax.dot_general(x.astype(dtype), self.array, dimensions, precision(dtype), jnp.float32)[:rows]

    def take(self, rows: Array) -> Array:
        return self.array.at[rows].get(mode="clip")

    def dense(self) -> Array:
        return self.array


class PackedMatrix(struct.PyTreeNode, Matrix):
    """Panels for the C++ kernel, which skips padding rows. kernels.cc describes the layout."""

    panels: Array  # [panels, input pairs, 32], with 16-bit values as their bits
    shape: tuple[int, int] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    instruction_set: str = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        out = jax.ShapeDtypeStruct((x.shape[0], self.panels.shape[0] * _PANEL), jnp.float32)
        kernel = jax.ffi.ffi_call(f"sdjax_linear_{self.instruction_set}", out)
        count = jnp.asarray(x.shape[0] if live is None else live, jnp.int32)
        y = kernel(x.astype(jnp.float32), self.panels, count, storage=native.storage_code(self.dtype))
        return y[:, : self.shape[0]]

    def take(self, rows: Array) -> Array:
        rows = jnp.clip(rows, 0, self.shape[0] - 1)[:, None]
        columns = jnp.arange(self.shape[1])[None, :]
        lane, half = rows % _PANEL, columns % 2
        within = 2 * lane + half if self.dtype == jnp.bfloat16 else half * _PANEL + lane
        return jax.lax.bitcast_convert_type(self.panels[rows // _PANEL, columns // 2, within], self.dtype)

    def dense(self) -> Array:
        return self.take(jnp.arange(self.shape[0]))


def make_matrix(parts: Sequence[np.ndarray], dtype: np.dtype, backend: Backend) -> Matrix:
    """Stacks the parts' rows into one matrix on the default device."""
    outputs, inputs = sum(len(part) for part in parts), parts[0].shape[1]
    whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
    whole = whole.astype(dtype, copy=False)
    if not backend.is_native:
        return DenseMatrix(memory.to_device(whole), backend.on_cpu)
    bits = np.ascontiguousarray(whole).view(backend.storage_dtype(dtype))
    padding = ((0, -outputs % (_PANEL * _GROUP)), (0, inputs % 2))
    if np.any(padding):
        bits = np.pad(bits, padding)
    panels = memory.host_empty((len(bits) // _PANEL, bits.shape[1] // 2, 2 * _PANEL), bits.dtype)
    # Both layouts are a transposed panel: of adjacent pairs for bfloat16, of single values for the rest.
    unit = np.dtype(np.uint32) if dtype == jnp.bfloat16 else bits.dtype
    source = bits.view(unit).reshape(len(panels), _PANEL, -1)
    panels.view(unit).reshape(len(panels), -1, _PANEL)[...] = source.swapaxes(1, 2)
    return PackedMatrix(memory.to_device(panels), (outputs, inputs), dtype, backend.kernels)
