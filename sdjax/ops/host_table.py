"""An embedding that stays in the host's memory. A step reads only its own tokens' rows from there."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Sharding

from sdjax.ops.linear import DenseMatrix, Matrix, QuantizedMatrix, quantize
from sdjax.ops.quant.block_weights import Blocks, Weight, decoded, each_array
from sdjax.platform.mapped import to_mapped
from sdjax.platform.memory import bytes_of


class HostTable(struct.PyTreeNode, Matrix):
    """A matrix for looking up. Each row lies in one piece, so that it crosses the bus in few reads."""

    rows: Any  # It is an array or `Blocks`, from `to_mapped`.

    def take(self, rows: Array) -> Array:
        taken = each_array(lambda array: array.at[rows].get(mode="clip"), self.rows)
        # XLA times some fusions on copies of their operands, and the device has no room for a copy of the table.
        return decoded(jax.lax.optimization_barrier(taken))  # type: ignore[return-value]

    def dense(self) -> Array:
        return decoded(self.rows)  # type: ignore[return-value]

    def apply(self, x: Array, live: Array | None = None) -> Array:
        return DenseMatrix(self.dense(), on_cpu=False).apply(x)

    def with_rows(self, start: int, values: Any) -> Matrix:
        """Returns a new table of all these values. A step in flight may still read the old one."""
        assert start == 0 and len(values) == len(self.rows)

        def replaced(old: Array, new: Any) -> Array:
            return to_mapped(np.asarray(new).astype(old.dtype, copy=False), old.sharding)

        return HostTable(each_array(replaced, self.rows, values))


def make_host_table(weight: Weight, dtype: np.dtype, placement: Sharding, quantized: bool) -> Matrix:
    """Returns the weight as a table. With `quantized` it must be floats, and is rounded to int8."""
    if quantized:
        return quantize([weight], lambda parts: make_host_table(parts[0], parts[0].dtype, placement, False))  # type: ignore[list-item]
    rows = weight if isinstance(weight, Blocks) else weight.astype(dtype, copy=False)
    return HostTable(each_array(lambda array: to_mapped(array, placement), rows))


def abstract_host_table(weight: Weight, dtype: np.dtype, quantized: bool) -> Matrix:
    """Returns what `make_host_table` makes, with a shape and a type in place of each array."""
    if quantized:
        scales: Any = jax.ShapeDtypeStruct((len(weight),), jnp.float32)
        return QuantizedMatrix(abstract_host_table(weight, np.dtype(np.int8), False), scales)
    if isinstance(weight, Blocks):
        return HostTable(each_array(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), weight))
    return HostTable(jax.ShapeDtypeStruct(weight.shape, dtype))


def host_bytes(weights: Any) -> int:
    """Returns the bytes of a pytree's tables. The arrays may be abstract."""
    return bytes_of(list(itertools.compress(jax.tree.leaves(weights), leaves_on_host(weights))))


def leaves_on_host(weights: Any) -> list[bool]:
    """Returns whether each leaf of a pytree belongs to a `HostTable`."""
    values = jax.tree.leaves(weights, is_leaf=lambda value: isinstance(value, HostTable))
    return [isinstance(value, HostTable) for value in values for _ in jax.tree.leaves(value)]
