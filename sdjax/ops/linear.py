"""Weight matrices. How one is laid out in memory is private to its type."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.ops.dispatch import Backend, operation, precision
from sdjax.ops.quant.block_weights import reshaped
from sdjax.platform import memory

_TILE = 128  # One of a GPU's cores takes this many rows and outputs of a product.
_MOST_TERMS = 16
_LEAST_INPUTS = 16  # A term has at least this many, as tensor cores want.
_QUANTIZED_AT_ONCE = 2**25  # This many values are rounded by one program.


class Matrix(abc.ABC):
    """An [outputs, inputs] weight. Each kind is a pytree."""

    @abc.abstractmethod
    def apply(self, x: Float[Array, "rows inputs"], live: Int[Array, ""] | None = None) -> Float[Array, "rows outputs"]:
        """Returns x times the transposed matrix, in float32. Rows from `live` on are padding, and undefined."""

    def apply_unsummed(self, x: Array, live: Array | None, backend: Backend) -> Float[Array, "terms rows outputs"]:
        """Returns terms whose sum is `apply`, for a kernel that adds them up as it reads them."""
        return self.apply(x, live)[None]

    def apply_scaled(self, x: Array, scales: Float[Array, " outputs"], live: Array | None = None) -> Array:
        """Returns `apply`, with each output multiplied by its scale."""
        return self.apply(x, live) * scales[None, :]

    def apply_parts(self, x: Array, sizes: Sequence[int], live: Array | None = None) -> list[Array]:
        """Returns `apply`, cut into the parts from which the matrix was made."""
        return self.cut(self.apply(x, live), sizes)

    def apply_scaled_parts(self, x: Array, scales: Array, sizes: Sequence[int], live: Array | None) -> list[Array]:
        """Returns `apply_scaled`, cut into those parts."""
        parts = zip(self.apply_parts(x, sizes, live), self.cut(scales, sizes), strict=True)
        return [y * own[None, :] for y, own in parts]

    def apply_chosen(self, x: Array, chosen: Int[Array, "tokens chosen"], experts: int) -> Array:
        """Multiplies each token by the experts that it has chosen. The matrix has the experts' rows end to end.

        It maps [tokens, 1 or chosen, inputs] to [tokens, chosen, an expert's outputs], in float32. Here each expert
        multiplies every token, and the result is kept where the token has chosen it.
        """

        def add_expert(results: Array, expert: tuple[Array, Matrix]) -> tuple[Array, None]:
            number, own = expert
            is_its = (chosen == number)[..., None]
            product = own.apply(jnp.where(is_its, x, 0).sum(1))
            return jnp.where(is_its, product[:, None], results), None

        stacked, outputs = self.by_expert(experts)
        empty = jnp.zeros((*chosen.shape, outputs), jnp.float32)
        return jax.lax.scan(add_expert, empty, (jnp.arange(experts), stacked))[0]

    def by_expert(self, experts: int) -> tuple["Matrix", int]:
        """Returns one expert's matrix with a first axis for all of them on each array, and its number of outputs."""
        stacked = reshaped(self, experts, -1)
        return stacked, jax.tree.leaves(stacked)[0].shape[1]

    def cut(self, outputs: Array, sizes: Sequence[int]) -> list[Array]:
        """Cuts an array with a value for each output, such as a bias, into parts as `apply_parts` does."""
        return jnp.split(outputs, np.cumsum(sizes)[:-1], axis=-1)

    @abc.abstractmethod
    def take(self, rows: Int[Array, " n"]) -> Float[Array, "n inputs"]:
        """Returns some rows of the matrix, as an embedding lookup does.

        An index that is out of range is padding, and gets any row or zeros.
        """

    @abc.abstractmethod
    def dense(self) -> Float[Array, "outputs inputs"]:
        """Returns the matrix in Hugging Face's layout."""

    def with_rows(self, start: int, values: Any) -> "Matrix":
        """Returns the matrix with a copy of `values` from row `start` on. It may take over this one's memory.

        A matrix that was made of `Blocks` takes those, in the same form.
        """
        raise ValueError(f"the weights of a {type(self).__name__} cannot be overwritten")


class DenseMatrix(struct.PyTreeNode, Matrix):
    """A plain array, which XLA multiplies. It is the reference, serves GPUs, and can be differentiated."""

    array: Array
    on_cpu: bool = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        rows = len(x)
        is_int8 = self.array.dtype == jnp.int8
        dtype = x.dtype if is_int8 else self.array.dtype
        # XLA's matrix-vector product of narrow types is slower than its product with a few rows: tenfold on CPU.
        least_on_cpu = 1 if self.array.dtype == jnp.float32 else 2
        least_on_gpu = 8 if is_int8 else 1
        least = least_on_cpu if self.on_cpu else least_on_gpu
        x = jnp.pad(x, ((0, max(0, least - rows)), (0, 0))).astype(dtype)
        dimensions = (((1,), (1,)), ((), ()))
        return jax.lax.dot_general(x, self.array.astype(dtype), dimensions, precision(dtype), jnp.float32)[:rows]

    def apply_unsummed(self, x: Array, live: Array | None, backend: Backend) -> Array:
        """Splits a GPU's product by inputs if it has few rows, and thus too few tiles for the cores.

        XLA would split it much as here, but then spend a kernel on the sum. One row is left to XLA, which has kernels
        of another kind for it.
        """
        rows, (outputs, inputs) = len(x), self.array.shape
        cores = backend.arch.cores if backend.arch and rows > 1 else 0
        tiles = -(-rows // _TILE) * -(-outputs // _TILE)
        terms = 1
        while tiles * terms < cores and terms < _MOST_TERMS and inputs % (2 * terms * _LEAST_INPUTS) == 0:
            terms *= 2
        if terms == 1:
            return self.apply(x, live)[None]
        x = x.astype(self.array.dtype).reshape(rows, terms, -1)
        matrix = self.array.reshape(outputs, terms, -1)
        return jax.lax.dot_general(x, matrix, (((2,), (2,)), ((1,), (1,))), precision(x.dtype), jnp.float32)

    def take(self, rows: Array) -> Array:
        return self.array.at[rows].get(mode="clip")

    def dense(self) -> Array:
        return self.array

    def with_rows(self, start: int, values: np.ndarray | Array) -> Matrix:
        return self.replace(array=overwrite(self.array, start, values, self.array.dtype))


class QuantizedMatrix(struct.PyTreeNode, Matrix):
    """A matrix of int8 values, with a scale for each output."""

    integers: Matrix
    scales: Float[Array, " outputs"]

    def apply(self, x: Array, live: Array | None = None) -> Array:
        return self.integers.apply_scaled(x, self.scales, live)

    def apply_parts(self, x: Array, sizes: Sequence[int], live: Array | None = None) -> list[Array]:
        return self.integers.apply_scaled_parts(x, self.scales, sizes, live)

    def cut(self, outputs: Array, sizes: Sequence[int]) -> list[Array]:
        return self.integers.cut(outputs, sizes)

    def take(self, rows: Array) -> Array:
        return self.integers.take(rows) * self.scales.at[rows].get(mode="clip")[:, None]

    def dense(self) -> Array:
        return self.integers.dense() * self.scales[:, None]

    def with_rows(self, start: int, values: np.ndarray | Array) -> Matrix:
        integers, scales = _quantize(values)
        matrix = self.integers.with_rows(start, integers)
        return QuantizedMatrix(matrix, overwrite(self.scales, start, scales, scales.dtype))


@operation
def make_matrix(parts: Sequence[np.ndarray], dtype: np.dtype, backend: Backend) -> Matrix:
    """Stacks the parts' rows into one matrix on the default device. A back end may return a type of its own."""
    parts = [part.astype(dtype, copy=False) for part in parts]
    copies = len(parts) > 1 or backend.on_cpu  # The CPU device would adopt a part, which may be a mapped file.
    return DenseMatrix(memory.to_device(np.concatenate(parts) if copies else parts[0]), backend.on_cpu)


def sum_terms(terms: Float[Array, "terms *shape"]) -> Float[Array, "*shape"]:
    """Adds up a product's terms. XLA fuses plain additions into what reads them, which it may not do with a sum."""
    return functools.reduce(jnp.add, terms)


def starts_of(sizes: Iterable[int]) -> list[int]:
    """Returns where each part starts, when parts of these sizes lie end to end."""
    return [0, *itertools.accumulate(sizes)][:-1]


def quantize(parts: Sequence[np.ndarray], make: Callable[[Sequence[np.ndarray]], Matrix]) -> Matrix:
    """Rounds the parts to int8. `make` builds the matrix of the integers."""
    integers, scales = zip(*map(_quantize, parts), strict=True)
    return QuantizedMatrix(make(integers), memory.to_device(np.concatenate(scales)))


def overwrite(array: Array, start: int, values: np.ndarray | Array, dtype: np.dtype) -> Array:
    """Writes values, rounded to `dtype`, into an array from row `start` on, on its device and in place."""
    if isinstance(values, np.ndarray):
        values = values.astype(dtype, copy=False)
    return _overwrite(array, np.int32(start), memory.to_device(values, array.sharding), dtype)


def _quantize(rows: np.ndarray | Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 rows and their scales. It takes some at a time, so that no device needs room for all."""
    step = max(1, _QUANTIZED_AT_ONCE // rows.shape[1])
    pieces = [jax.device_get(_round_rows(rows[start : start + step])) for start in range(0, len(rows), step)]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)


@jax.jit
def _round_rows(rows: Array) -> tuple[Array, Array]:
    scales = jnp.abs(rows.astype(jnp.float32)).max(1) / 127
    return jnp.round(rows / jnp.maximum(scales, 1e-30)[:, None]).astype(jnp.int8), scales


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _overwrite(array: Array, start: Array, values: Array, dtype: np.dtype) -> Array:
    if array.dtype != dtype:
        bits = jnp.finfo(dtype)  # XLA may skip a conversion to a narrower type and back, but never this
        values = jax.lax.reduce_precision(values, bits.nexp, bits.nmant)
    return jax.lax.dynamic_update_slice_in_dim(array, values.astype(array.dtype), start, 0)
