"""Projects the time of a step on a card from its data sheet. docs/gpu.md gives the rule, and how far to trust it."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sdjax.cache.recurrent import RecurrentState
from sdjax.core.runner.sizing import Sizing
from sdjax.core.runner.stages import Shape
from sdjax.models.layers.feed_forward import ExpertMLPs
from sdjax.models.traffic import weights_read
from sdjax.ops.linear import DenseMatrix
from sdjax.ops.quant.block_matrix import BlockMatrix
from sdjax.ops.sharded import bytes_per_device, weight_matrices
from sdjax.ops.triton.tilings import ProductPlan
from sdjax.platform.gpu_specs import GpuSpec
from sdjax.spec.traffic import drafter_bytes

CONTEXT = 512  # A step is projected for requests of this many tokens.
_SECONDS_PER_KERNEL = 2e-6  # A bare model's steps on an H100 took this much longer than their floor.
_INSTRUCTIONS_PER_WEIGHT = 5  # Unpacking takes at most about this many, which tests count in the machine code.
_LANES = 128  # A core starts this many threads' instructions in a cycle.
_PICOSECONDS = 1e12


@dataclasses.dataclass(frozen=True)
class Projection:
    card: GpuSpec
    sizing: Sizing

    def seconds(self, requests: int, shape: Shape, kernels: int) -> float:
        """Returns the time of a step of this shape, whose program has so many kernels."""
        return self._target(requests, shape) + self._drafter(shape) + _SECONDS_PER_KERNEL * kernels

    def _target(self, requests: int, shape: Shape) -> float:
        target, tokens = self.sizing.programs.target, shape.tokens
        moved = weights_read(target, tokens, functools.partial(self._bytes_moved, rows=tokens))
        # A state is read and written. With drafts it is read again for their nodes, and then replays the accepted.
        states = self._state_bytes * (5 if shape.drafts else 2)
        moved += requests * (self.sizing.request_bytes(CONTEXT) + states)
        return self._overlapped(moved, weights_read(target, tokens, functools.partial(self._arithmetic, rows=tokens)))

    def _drafter(self, shape: Shape) -> float:
        programs = self.sizing.programs
        if not shape.drafts or programs.proposer is None:
            return 0
        rows = shape.drafts * getattr(programs.proposer.draft_model, "width", 1)
        costs = [
            drafter_bytes(programs.proposer, programs.drafter, programs.target, shape.drafts, size_of).step
            for size_of in (functools.partial(cost, rows=rows) for cost in (self._bytes_moved, self._arithmetic))
        ]
        return self._overlapped(*costs)

    def _overlapped(self, moved_bytes: int, picoseconds: int) -> float:
        """Reading and arithmetic hide each other, but least when they take about equally long."""
        return math.hypot(moved_bytes / self.card.bytes_per_second, picoseconds / _PICOSECONDS)

    @functools.cached_property
    def _state_bytes(self) -> int:
        """The bytes of one request's recurrent states."""
        programs = self.sizing.programs
        states = [
            layer for layer in jax.eval_shape(programs.allocate).cache.layers if isinstance(layer, RecurrentState)
        ]
        return bytes_per_device(states) // (programs.limits.rows + programs.limits.saved_states)

    def _bytes_moved(self, weights: Any, rows: int) -> int:
        """Returns the bytes of these weights, and of what their products write on the way to a result."""
        moved = float(bytes_per_device(weights))
        for matrix, (outputs, inputs), own_rows, plan in _products(weights, rows):
            if plan:
                moved += 4 * own_rows * outputs * (plan.terms - 1)
            elif isinstance(matrix, BlockMatrix):  # The reference writes the whole matrix out, and reads it again.
                moved += 2 * matrix.dtype.itemsize * outputs * inputs
            if self.card.arch.before_ampere and _dtype_of(matrix) == jnp.bfloat16:  # So it does with a float32 copy.
                moved += 2 * 4 * outputs * inputs
        return round(moved)

    def _arithmetic(self, weights: Any, rows: int) -> int:
        """Returns the picoseconds for which these weights' products keep the busiest core at work."""
        card, seconds = self.card, 0.0
        for _, shape, own_rows, plan in _products(weights, rows):
            if plan:
                unpacked = math.prod(shape) * math.ceil(own_rows / plan.tiling.rows)
                multiplying = 2 * plan.tiling.rows / card.flops
                unpacking = _INSTRUCTIONS_PER_WEIGHT / (_LANES * card.arch.cores * card.hertz)
                seconds += unpacked * max(multiplying, unpacking) * plan.imbalance(card.arch.cores)
            else:
                seconds += 2 * math.prod(shape) * own_rows / card.flops
        return round(seconds * _PICOSECONDS)


class _Product(NamedTuple):
    matrix: BlockMatrix | DenseMatrix
    shape: tuple[int, int]
    rows: float  # An expert that is chosen at all has this many, on average.
    plan: ProductPlan | None  # Only a quantised matrix that has a kernel has one.


def _products(weights: Any, rows: int) -> Iterator[_Product]:
    """Yields the products of so many rows with these weights. `weights_read` takes off the unchosen experts."""
    for matrix, shape in weight_matrices(weights, outside=ExpertMLPs):
        plan = None
        if isinstance(matrix, BlockMatrix) and matrix.backend.has_kernel("block_product"):
            plan = ProductPlan.of(matrix.tiles.form, shape, rows, matrix.dtype, matrix.backend)
        yield _Product(matrix, shape, rows, plan)

    leaves = jax.tree.leaves(weights, is_leaf=lambda value: isinstance(value, ExpertMLPs))
    for module in (leaf for leaf in leaves if isinstance(leaf, ExpertMLPs)):
        count, chosen = module.spec.count, module.spec.chosen
        members = rows * chosen / (count * (1 - (1 - chosen / count) ** rows))
        for matrix, shape in weight_matrices(module):
            plan = None
            if isinstance(matrix, BlockMatrix) and matrix.backend.has_kernel("expert_product"):
                each = (count, shape[0] // count, shape[1])
                plan = ProductPlan.for_experts(matrix.tiles.form, each, (rows, chosen), matrix.dtype, matrix.backend)
            yield _Product(matrix, shape, members, plan)


def _dtype_of(matrix: BlockMatrix | DenseMatrix) -> Any:
    return matrix.dtype if isinstance(matrix, BlockMatrix) else matrix.array.dtype
