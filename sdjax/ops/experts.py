"""A mixture's experts: each token goes through the gated MLPs that it has chosen.

All the experts' weights of one kind are the rows of one ordinary `Matrix`, so packing, quantisation and sharding are
those of any other. The kernels read only the chosen experts' rows. The reference reads them all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from sdjax.ops.dispatch import AXIS, WHOLE, Backend, operation
from sdjax.ops.linear import Matrix, QuantizedMatrix
from sdjax.ops.quant.block_weights import each_array, reshaped, with_zero_rows
from sdjax.ops.quant.permuted import with_permuted_inputs
from sdjax.ops.sharded import ShardedMatrix
from sdjax.ops.tokenwise import Activation, SwigluClamp, clamped_swiglu, gated, weighted_sum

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
        """Returns the tensor as rows, in order of device, then of expert, and then its gate before its up."""
        by_expert = reshaped(tensor, self.experts, 2, self.shards, self.own_size)
        by_device = each_array(lambda array: array.transpose(2, 0, 1, 3, 4), by_expert)
        return _padded_rows(reshaped(by_device, self.shards * self.experts, 2 * self.own_size))

    def gate_up_tensor(self, rows: Array) -> Array:
        """Undoes `gate_up_rows`."""
        own = rows.reshape(self.shards, self.experts, -1, rows.shape[1])[:, :, : 2 * self.own_size]
        by_expert = own.reshape(self.shards, self.experts, 2, self.own_size, -1).transpose(1, 2, 0, 3, 4)
        return by_expert.reshape(self.experts, 2 * self.size, -1)

    def down_rows(self, tensor: Any) -> Any:
        """Returns the tensor as rows, expert by expert."""
        return _padded_rows(tensor)

    def down_tensor(self, rows: Array) -> Array:
        """Undoes `down_rows`."""
        return rows.reshape(self.experts, -1, rows.shape[1])[:, : self.hidden_size]


class _Stack(NamedTuple):
    """One of the two matrices, in the parts that `shard_map` has to tell apart."""

    values: Matrix
    scales: Array | None
    bias: Array | None

    @classmethod
    def of(cls, matrix: Matrix, bias: Array | None) -> "_Stack":
        values, scales = (matrix.integers, matrix.scales) if isinstance(matrix, QuantizedMatrix) else (matrix, None)
        return cls(values.shards if isinstance(values, ShardedMatrix) else values, scales, bias)


def apply_experts(
    gate_up: Matrix,
    down: Matrix,
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens chosen"],
    weights: Float[Array, "tokens chosen"],
    stacking: Stacking,
    activation: Activation | SwigluClamp,
    backend: Backend,
    biases: tuple[Array | None, Array | None] = (None, None),
) -> Float[Array, "tokens hidden"]:
    """Returns the weighted sum of each token's experts, in float32.

    A token's experts must differ. The result of one that chooses `NO_EXPERT` is undefined.
    `biases` have a value for each row of `gate_up` and of `down`.
    """

    def on_one_device(gate_up: _Stack, down: _Stack, x: Array, chosen: Array, weights: Array) -> Array:
        multiply = with_permuted_inputs(expert_product(chosen, stacking.experts, backend), chosen)

        def product(stack: _Stack, inputs: Array, sharers: int = 1) -> Array:
            """Multiplies by the chosen experts. So many devices' results will be summed, so they share the bias."""
            outputs = multiply(stack.values, inputs)
            if stack.scales is not None:
                outputs *= stack.scales.reshape(stacking.experts, -1)[chosen]
            if stack.bias is not None:
                outputs += stack.bias.reshape(stacking.experts, -1)[chosen].astype(jnp.float32) / sharers
            return outputs

        size = stacking.own_size
        both = product(gate_up, x[:, None])
        activate: Any = clamped_swiglu if isinstance(activation, SwigluClamp) else gated
        inner = activate(activation, both[..., :size], both[..., size : 2 * size], backend).astype(x.dtype)
        total = weighted_sum(product(down, inner, stacking.shards)[..., : stacking.hidden_size], weights, backend)
        return jax.lax.psum(total, AXIS) if backend.mesh else total

    split: Any = PartitionSpec(AXIS)
    whole: Any = WHOLE
    given = _Stack(split, split, split), _Stack(split, whole, whole), WHOLE, WHOLE, WHOLE
    stacks = map(_Stack.of, (gate_up, down), biases)
    return backend.on_each_device(on_one_device, given, WHOLE)(*stacks, x, chosen, weights)


@operation
def expert_product(chosen: Array, experts: int, backend: Backend) -> Callable[[Any, Array], Array]:
    """Returns a function of a matrix and its inputs that does `Matrix.apply_chosen` for these choices.

    A layer calls it for both of its matrices, so a back end has to group the tokens by expert only once.
    """
    return lambda matrix, x: matrix.apply_chosen(x, chosen, experts)


def _padded_size(rows: int) -> int:
    return rows + -rows % _ROWS


def _padded_rows(tensor: Any) -> Any:
    return reshaped(with_zero_rows(tensor, -tensor.shape[1] % _ROWS), -1)
