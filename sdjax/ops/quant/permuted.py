"""Matrices whose columns are held in another order than their inputs have.

Act-order quantises the inputs in order of importance, so a group's members lie scattered. The loader sorts the columns
by group, which gives the kernels the runs that they need. A product then gathers its inputs in the same order.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from sdjax.ops.dispatch import AXIS, Backend
from sdjax.ops.linear import Matrix


class PermutedMatrix(struct.PyTreeNode, Matrix):
    """A matrix whose column j belongs to the input `order[expert, j]`. Any but a stack of experts has one order."""

    matrix: Matrix
    order: Int[Array, "experts columns"]
    outputs: int = struct.field(pytree_node=False)
    # It is one device's columns of a matrix that is split by inputs. Their inputs may lie on any device.
    is_slice: bool = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        return self.matrix.apply(self._gathered(x), live)

    def apply_unsummed(self, x: Array, live: Array | None, backend: Backend) -> Array:
        return self.matrix.apply_unsummed(self._gathered(x), live, backend)

    def inputs_for(self, x: Array, chosen: Int[Array, "tokens chosen"]) -> Array:
        """Returns the inputs of `apply_chosen` in the order of each chosen expert."""
        return jnp.take_along_axis(self._whole(x), self.order.at[chosen].get(mode="clip"), axis=2, mode="clip")

    def take(self, rows: Array) -> Array:
        expert = rows // (self.outputs // len(self.order))
        columns = jnp.argsort(self._whole(self.order), axis=1)
        if self.is_slice:
            width = self.order.shape[1]
            columns = jax.lax.dynamic_slice_in_dim(columns, width * jax.lax.axis_index(AXIS), width, axis=1)
        return jnp.take_along_axis(self._whole(self.matrix.take(rows)), columns.at[expert].get(mode="clip"), axis=1)

    def dense(self) -> Array:
        return self.take(jnp.arange(self.outputs))

    def _gathered(self, x: Array) -> Array:
        return self._whole(x).at[:, self.order[0]].get(mode="promise_in_bounds")

    def _whole(self, values: Array) -> Array:
        """Returns the columns of all the devices, given this one's."""
        return jax.lax.all_gather(values, AXIS, axis=values.ndim - 1, tiled=True) if self.is_slice else values


def with_permuted_inputs(multiply: Callable[[Any, Array], Array], chosen: Array) -> Callable[[Any, Array], Array]:
    """Returns an `expert_product` that also takes a `PermutedMatrix`."""

    def product(matrix: Matrix, x: Array) -> Array:
        if isinstance(matrix, PermutedMatrix):
            return multiply(matrix.matrix, matrix.inputs_for(x, chosen))
        return multiply(matrix, x)

    return product
