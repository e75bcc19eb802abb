"""A mixture's experts: each token goes through the gated MLPs that it has chosen.

All the experts' weights of one kind are the rows of one ordinary `Matrix`, so packing, quantisation and sharding are
those of any other. The kernels read only the chosen experts' rows. The reference reads them all.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from sdjax.ops.backend import AXIS, WHOLE, Backend
from sdjax.ops.cpu import native
from sdjax.ops.linear import DenseMatrix, Matrix, PackedMatrix, QuantizedMatrix
from sdjax.ops.quant.block_matrix import BlockMatrix, PackedBlockMatrix
from sdjax.ops.quant.block_weights import each_array, reshaped, with_zero_rows
from sdjax.ops.sharded import ShardedMatrix
from sdjax.ops.tokenwise import Activation, gated, weighted_sum

NO_EXPERT = -1
_ROWS = 64  # Each expert's rows are padded to a multiple of this, which is what the kernels take at a time.


class Stacking(NamedTuple):
    """How tensors of [experts, outputs, inputs] lie in two matrices. Each device has some columns of every expert."""

    experts: int
    size: int
    hidden_size: int
    shards: int

    @property
    def own_size(self) -> int:
        return self.size // self.shards

    @property
    def gate_up_shape(self) -> tuple[int, int]:
        return self.shards * self.experts * _padded_size(2 * self.own_size), self.hidden_size

    @property
    def down_shape(self) -> tuple[int, int]:
        return self.experts * _padded_size(self.hidden_size), self.size

    def gate_up_rows(self, tensor: Any) -> Any:
        """The order is by device, then by expert, then its gate before its up."""
        by_expert = reshaped(tensor, self.experts, 2, self.shards, self.own_size)
        by_device = each_array(lambda array: array.transpose(2, 0, 1, 3, 4), by_expert)
        return _padded_rows(reshaped(by_device, self.shards * self.experts, 2 * self.own_size))

    def gate_up_tensor(self, rows: Array) -> Array:
        own = rows.reshape(self.shards, self.experts, -1, self.hidden_size)[:, :, : 2 * self.own_size]
        by_expert = own.reshape(self.shards, self.experts, 2, self.own_size, -1).transpose(1, 2, 0, 3, 4)
        return by_expert.reshape(self.experts, 2 * self.size, self.hidden_size)

    def down_rows(self, tensor: Any) -> Any:
        return _padded_rows(tensor)

    def down_tensor(self, rows: Array) -> Array:
        return rows.reshape(self.experts, -1, self.size)[:, : self.hidden_size]


class _Stack(NamedTuple):
    """One of the two matrices, in the parts that `shard_map` has to tell apart."""

    values: Matrix
    scales: Array | None

    @classmethod
    def of(cls, matrix: Matrix) -> "_Stack":
        values, scales = (matrix.integers, matrix.scales) if isinstance(matrix, QuantizedMatrix) else (matrix, None)
        return cls(values.shards if isinstance(values, ShardedMatrix) else values, scales)


def apply_experts(
    gate_up: Matrix,
    down: Matrix,
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens chosen"],
    weights: Float[Array, "tokens chosen"],
    stacking: Stacking,
    activation: Activation,
    backend: Backend,
) -> Float[Array, "tokens hidden"]:
    """Returns the weighted sum in float32. A token's experts differ. One that chooses `NO_EXPERT` is undefined."""

    def on_one_device(gate_up: _Stack, down: _Stack, x: Array, chosen: Array, weights: Array) -> Array:
        multiply = _kernel_for(gate_up.values, chosen, stacking.experts, backend)

        def product(stack: _Stack, inputs: Array) -> Array:
            outputs = multiply(stack.values, inputs)
            return outputs if stack.scales is None else outputs * stack.scales.reshape(stacking.experts, -1)[chosen]

        size = stacking.own_size
        both = product(gate_up, x[:, None])
        inner = gated(activation, both[..., :size], both[..., size : 2 * size], backend).astype(x.dtype)
        total = weighted_sum(product(down, inner)[..., : stacking.hidden_size], weights, backend)
        return jax.lax.psum(total, AXIS) if backend.mesh else total

    split: Any = PartitionSpec(AXIS)
    whole: Any = WHOLE
    given = _Stack(split, split), _Stack(split, whole), WHOLE, WHOLE, WHOLE
    return backend.on_each_device(on_one_device, given, WHOLE)(_Stack.of(gate_up), _Stack.of(down), x, chosen, weights)


def _kernel_for(matrix: Matrix, chosen: Array, count: int, backend: Backend) -> Any:
    """It maps a matrix and [tokens, 1 or chosen, inputs] to [tokens, chosen, an expert's outputs], in float32."""
    if isinstance(matrix, PackedMatrix | PackedBlockMatrix):
        return functools.partial(_native, chosen, count)
    if backend.kernels == "triton":
        from sdjax.ops.triton.experts import group_by_expert

        return functools.partial(_triton, group_by_expert(chosen, count, backend), chosen.shape[1], backend)
    return functools.partial(_reference, chosen, count)


def _native(chosen: Array, count: int, matrix: PackedMatrix | PackedBlockMatrix, x: Array) -> Array:
    shape = (*chosen.shape, matrix.shape[0] // count)
    if isinstance(matrix, PackedBlockMatrix):
        return matrix.multiply("experts", x, chosen, shape)
    kernel = native.kernel("experts", matrix.instruction_set, shape)
    return kernel(x.astype(jnp.float32), matrix.panels, chosen, storage=native.storage_code(matrix.dtype))


def _triton(groups: Any, choices: int, backend: Backend, matrix: DenseMatrix | BlockMatrix, x: Array) -> Array:
    from sdjax.ops.triton import block_linear, experts

    if isinstance(matrix, BlockMatrix):
        return block_linear.grouped_product(matrix.blocks, x.astype(matrix.dtype), groups, choices, backend)
    return experts.grouped_product(matrix.array, x, groups, choices, backend)


def _reference(chosen: Array, count: int, matrix: DenseMatrix | BlockMatrix, x: Array) -> Array:
    """Each expert multiplies every token, and the result is kept where the token has chosen it."""

    def add_expert(results: Array, expert: tuple[Array, Matrix]) -> tuple[Array, None]:
        number, own = expert
        is_its = (chosen == number)[..., None]
        product = own.apply(jnp.where(is_its, x, 0).sum(1))
        return jnp.where(is_its, product[:, None], results), None

    stacked = reshaped(matrix, count, -1)
    empty = jnp.zeros((*chosen.shape, jax.tree.leaves(stacked)[0].shape[1]), jnp.float32)
    return jax.lax.scan(add_expert, empty, (jnp.arange(count), stacked))[0]


def _padded_size(rows: int) -> int:
    return rows + -rows % _ROWS


def _padded_rows(tensor: Any) -> Any:
    return reshaped(with_zero_rows(tensor, -tensor.shape[1] % _ROWS), -1)
