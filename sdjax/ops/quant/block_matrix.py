"""Matrices whose weights stay quantised in memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sdjax.ops.dispatch import Backend, operation
from sdjax.ops.linear import DenseMatrix, Matrix, make_matrix, starts_of, sum_terms
from sdjax.ops.quant.block_tiles import Tiles
from sdjax.ops.quant.block_weights import Blocks, Weight, concatenate, each_array, form_of
from sdjax.ops.quant.permuted import PermutedMatrix
from sdjax.platform import memory


class BlockMatrix(struct.PyTreeNode, Matrix):
    """A matrix that is held as `Tiles`, and multiplied by `block_product`."""

    tiles: Tiles
    dtype: np.dtype = struct.field(pytree_node=False)  # Weights are rounded to it, as a dense matrix's would be.
    backend: Backend = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        return sum_terms(self.apply_unsummed(x, live, self.backend))

    def apply_unsummed(self, x: Array, live: Array | None, backend: Backend) -> Array:
        return block_product(self.tiles, x, self.dtype, self.backend)

    def by_expert(self, experts: int) -> tuple[Matrix, int]:
        outputs, inputs = self.tiles.shape[0] // experts, self.tiles.shape[1]
        arrays = jax.tree.map(lambda array: array.reshape(experts, -1, *array.shape[1:]), self.tiles.arrays)
        return self.replace(tiles=self.tiles.replace(arrays=arrays, shape=(outputs, inputs))), outputs

    def take(self, rows: Array) -> Array:
        return self.tiles.take(rows)

    def dense(self) -> Array:
        return self.tiles.decoded()

    def with_rows(self, start: int, values: Any) -> Matrix:
        place = self.tiles.arrays["codes"].sharding
        rows = each_array(lambda array: memory.to_device(array, place), values)
        return self.replace(tiles=_with_rows(self.tiles, np.int32(start), rows))


_with_rows = jax.jit(Tiles.with_rows, donate_argnums=0)


class ConcatenatedMatrix(struct.PyTreeNode, Matrix):
    """A matrix in pieces of rows: a fused projection whose parts have different forms, or a very large head."""

    pieces: tuple[Matrix, ...]
    starts: tuple[int, ...] = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        return jnp.concatenate([piece.apply(x, live) for piece in self.pieces], axis=1)

    def take(self, rows: Array) -> Array:
        taken = self.pieces[0].take(rows).astype(jnp.float32)
        for piece, start in zip(self.pieces[1:], self.starts[1:], strict=True):
            taken = jnp.where((rows >= start)[:, None], piece.take(rows - start), taken)
        return taken

    def dense(self) -> Array:
        return jnp.concatenate([piece.dense().astype(jnp.float32) for piece in self.pieces])

    def with_rows(self, start: int, values: Any) -> Matrix:
        """Returns the matrix with all its rows replaced."""
        assert start == 0
        bounds = zip(self.pieces, self.starts, (*self.starts[1:], None), strict=True)
        return self.replace(pieces=tuple(piece.with_rows(0, values[first:end]) for piece, first, end in bounds))


@operation
def block_product(weight: Tiles, x: Array, dtype: np.dtype, backend: Backend) -> Array:
    """Returns [terms, rows, outputs] in float32, whose sum is x times the transposed weight, rounded to `dtype`.

    The reference decodes the whole weight for each product.
    """
    return DenseMatrix(weight.decoded().astype(dtype), backend.on_cpu).apply(x)[None]


@operation
def make_block_matrix(parts: Sequence[Blocks], dtype: np.dtype, backend: Backend) -> Matrix:
    """Stacks parts of one form into one matrix on the default device. A back end may return a type of its own."""
    return BlockMatrix(Tiles.of(each_array(memory.to_device, concatenate(parts))), dtype, backend)


def join(parts: Sequence[Weight], make: Callable[[list[Any]], Matrix]) -> Matrix:
    """Returns one matrix of all the parts. `make` gives that of neighbouring parts which have one form."""
    runs = [list(run) for _, run in itertools.groupby(parts, form_of)]
    if len(runs) == 1:
        return make(runs[0])
    sizes = [sum(map(len, run)) for run in runs]
    return ConcatenatedMatrix(tuple(map(make, runs)), tuple(starts_of(sizes)))


def make_concatenated(parts: Sequence[Weight], dtype: np.dtype, backend: Backend) -> Matrix:
    """Stacks parts of any form into one matrix on the default device."""

    def make(run: list[Any]) -> Matrix:
        if not isinstance(run[0], Blocks):
            return make_matrix(run, dtype, backend)
        matrix = make_block_matrix([part.replace(order=None) for part in run], dtype, backend)
        if (order := run[0].order) is None:
            return matrix
        return PermutedMatrix(matrix, memory.to_device(order.array.copy()), sum(map(len, run)), order.is_slice)

    return join(parts, make)


def block_matrices(model: Any) -> list[BlockMatrix]:
    """Returns each `BlockMatrix` of a pytree."""
    return list(filter(_is_block_matrix, jax.tree.leaves(model, is_leaf=_is_block_matrix)))


def with_backend(model: Any, backend: Backend) -> Any:
    """Returns a pytree whose quantised matrices use this backend, which is that of one device."""

    def changed(value: Any) -> Any:
        return value.replace(backend=backend) if _is_block_matrix(value) else value

    return jax.tree.map(changed, model, is_leaf=_is_block_matrix)


def largest_operand(weights: Any) -> int:
    """Returns the bytes of the largest array that XLA itself multiplies. The weights may be abstract."""

    def size(leaf: Any) -> int:
        if _is_block_matrix(leaf) and leaf.backend.has_kernel("block_product"):
            return 0
        return math.prod(leaf.tiles.shape if _is_block_matrix(leaf) else leaf.shape) * leaf.dtype.itemsize

    return max(map(size, jax.tree.leaves(weights, is_leaf=_is_block_matrix)))


def _is_block_matrix(value: Any) -> bool:
    return isinstance(value, BlockMatrix)
