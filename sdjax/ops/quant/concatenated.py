"""A fused projection whose parts may be quantised in different ways, or not at all."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sdjax.ops.dispatch import Backend
from sdjax.ops.linear import Matrix, make_matrix, starts_of
from sdjax.ops.quant.block_matrix import make_block_matrix
from sdjax.ops.quant.block_weights import Blocks, Weight, form_of


class ConcatenatedMatrix(struct.PyTreeNode, Matrix):
    """Its rows are those of its pieces, end to end."""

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
        raise ValueError("the weights of a pre-quantised checkpoint cannot be overwritten")


def join(parts: Sequence[Weight], make: Callable[[list[Any]], Matrix]) -> Matrix:
    """`make` gives the matrix of neighbouring parts that have one form."""
    runs = [list(run) for _, run in itertools.groupby(parts, form_of)]
    if len(runs) == 1:
        return make(runs[0])
    sizes = [sum(map(len, run)) for run in runs]
    return ConcatenatedMatrix(tuple(map(make, runs)), tuple(starts_of(sizes)))


def make_concatenated(parts: Sequence[Weight], dtype: np.dtype, backend: Backend) -> Matrix:
    """As `make_matrix`, for parts of any form."""

    def make(run: list[Any]) -> Matrix:
        return (make_block_matrix if isinstance(run[0], Blocks) else make_matrix)(run, dtype, backend)

    return join(parts, make)
