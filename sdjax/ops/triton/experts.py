"""The products of a mixture of experts.

A first kernel lists each expert's tokens. In the second, a program takes one expert and a block of its outputs, and
goes through that list. The programs of an expert that nobody has chosen end at once, and read none of its weights.
Quantised experts have the kernel of `block_linear.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from sdjax.ops.dispatch import Backend
from sdjax.ops.linear import DenseMatrix, sum_terms
from sdjax.ops.quant.block_matrix import BlockMatrix
from sdjax.ops.triton import block_linear
from sdjax.ops.triton.launch import launch
from sdjax.ops.triton.tilings import expert_rows, expert_tilings, tile_size

_OUTPUTS = 64  # A program computes this many.


class Groups(NamedTuple):
    members: Int[Array, "experts tokens"]  # Each is a place in the flattened choices. Only the first `counts` are set.
    counts: Int[Array, " experts"]


def expert_product(
    chosen: Array, experts: int, backend: Backend
) -> Callable[[DenseMatrix | BlockMatrix, Array], Array]:
    tokens, choices = chosen.shape
    outputs = [jax.ShapeDtypeStruct((experts, tokens), jnp.int32), jax.ShapeDtypeStruct((experts,), jnp.int32)]
    sizes = {"TOKENS": tokens, "CHOICES": choices, "BLOCK": min(1024, triton.next_power_of_2(chosen.size))}
    groups = Groups(*launch(list_members, backend, (experts, 1, 1), [chosen], outputs, **sizes))

    def multiply(matrix: DenseMatrix | BlockMatrix, x: Array) -> Array:
        if isinstance(matrix, BlockMatrix):
            return sum_terms(
                block_linear.grouped_product(matrix.tiles, x.astype(matrix.dtype), groups, choices, backend)
            )
        return grouped_product(matrix.array, x, groups, choices, backend)

    return multiply


def grouped_product(
    weights: Array, x: Float[Array, "tokens each inputs"], groups: Groups, choices: int, backend: Backend
) -> Float[Array, "tokens choices outputs"]:
    """Multiplies each expert's members by its weights.

    A token has one input for all its choices, or one for each. What no expert is chosen for is left unwritten.
    """
    tokens, each, inputs = x.shape
    experts = len(groups.counts)
    outputs = len(weights) // experts
    tiling = expert_tilings(expert_rows(tokens, choices, experts), weights.dtype).of(backend)
    return launch(
        multiply_members,
        backend,
        (outputs // _OUTPUTS, experts, 1),
        [x if weights.dtype == jnp.int8 else x.astype(weights.dtype), weights, *groups],
        [jax.ShapeDtypeStruct((tokens, choices, outputs), jnp.float32)],
        warps=tiling.warps,
        stages=tiling.stages,
        TOKENS=tokens,
        SHARING=choices // each,
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=tiling.rows,
        COLUMNS=_OUTPUTS,
        STEP=min(tiling.step_bytes // x.dtype.itemsize, tile_size(inputs)),
    )[0]


@triton.jit
def list_members(chosen_ptr, members_ptr, counts_ptr, TOKENS: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr):
    expert = tl.program_id(0)
    count = 0
    for first in range(0, TOKENS * CHOICES, BLOCK):
        place = first + tl.arange(0, BLOCK)
        is_member = tl.load(chosen_ptr + place, place < TOKENS * CHOICES, -1) == expert
        rank = count + tl.cumsum(is_member.to(tl.int32), 0) - 1
        tl.store(members_ptr + expert * TOKENS + rank, place, is_member & (rank < TOKENS))
        count += tl.sum(is_member.to(tl.int32), 0)
    tl.store(counts_ptr + expert, tl.minimum(count, TOKENS))


@triton.jit
def multiply_members(
    x_ptr,
    weights_ptr,
    members_ptr,
    counts_ptr,
    out_ptr,
    TOKENS: tl.constexpr,
    SHARING: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Multiplies one expert's members by some of its outputs. SHARING consecutive choices have the same input."""
    expert = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    lines = weights_ptr + (expert.to(tl.int64) * OUTPUTS + column[None, :]) * INPUTS
    count = tl.load(counts_ptr + expert)
    for first in range(0, count, ROWS):
        rank = first + tl.arange(0, ROWS)
        live = rank < count
        place = tl.load(members_ptr + expert * TOKENS + rank, live, 0).to(tl.int64)
        rows = x_ptr + (place // SHARING)[:, None] * INPUTS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, STEP):
            index = start + tl.arange(0, STEP)
            x = tl.load(rows + index[None, :], live[:, None] & (index[None, :] < INPUTS), 0.0)
            weights = tl.load(lines + index[:, None], index[:, None] < INPUTS, 0)
            total = tl.dot(x, weights.to(x.dtype), total, input_precision="ieee")
        tl.store(out_ptr + place[:, None] * OUTPUTS + column[None, :], total, live[:, None])
