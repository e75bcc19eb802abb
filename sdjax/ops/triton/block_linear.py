"""Products with quantised weights, which are unpacked in registers.

The weights are the left operand, which is the one that tensor cores take from registers. A few tokens then fill a tile
as well as many do. `ProductPlan` says how the tiles are shared out among the cores.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float

from sdjax.ops.dispatch import Backend
from sdjax.ops.quant.block_tiles import Tiles
from sdjax.ops.quant.block_weights import ARRAYS
from sdjax.ops.triton.launch import launch
from sdjax.ops.triton.tilings import ProductPlan
from sdjax.ops.triton.unpacking import BYTE_SHIFTS, STEP, shrinkage, unpack


def block_product(weight: Tiles, x: Array, dtype: np.dtype, backend: Backend) -> Array:
    """Returns the terms of a product."""
    plan = ProductPlan.of(weight.form, weight.shape, len(x), dtype, backend)
    return _multiply(weight, x.astype(dtype), (None, None), plan, (len(x), weight.shape[0]), backend)


def grouped_product(
    weight: Tiles, x: Float[Array, "tokens each inputs"], groups: tuple[Array, Array], choices: int, backend: Backend
) -> Float[Array, "terms tokens choices outputs"]:
    """Multiplies each expert's members by its quantised weights. `groups` is the `Groups` of `experts.py`."""
    tokens, experts = len(x), len(groups[0])
    outputs, inputs = weight.shape[0] // experts, weight.shape[1]
    plan = ProductPlan.for_experts(weight.form, (experts, outputs, inputs), (tokens, choices), x.dtype, backend)
    return _multiply(weight, x, groups, plan, (tokens, choices, outputs), backend)


def _multiply(
    weight: Tiles, x: Array, groups: Sequence[Any], plan: ProductPlan, shape: tuple[int, ...], backend: Backend
) -> Array:
    tiling, inputs, outputs = plan.tiling, weight.shape[1], shape[-1]
    out = jax.ShapeDtypeStruct((plan.terms, *shape), jnp.float32)
    places = out.size // plan.terms // outputs
    return launch(
        multiply_blocks,
        backend,
        (plan.programs, 1, 1),
        [*map(weight.arrays.get, ARRAYS), BYTE_SHIFTS, x, *groups],
        [out],
        warps=tiling.warps,
        stages=tiling.stages,
        registers=tiling.registers,
        FORM=weight.form,
        INPUTS=inputs,
        OUTPUTS=outputs,
        EXPERTS=weight.shape[0] // outputs,
        TOKENS=len(x),
        PLACES=places,
        SHARING=places * inputs // x.size,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        PROGRAMS=plan.programs,
        LEAST_STRETCH=plan.stretch,
        TERMS=plan.terms,
    )[0]


@triton.jit
def multiply_blocks(
    codes_ptr,
    high_bits_ptr,
    scales_ptr,
    zero_points_ptr,
    mins_ptr,
    super_scales_ptr,
    super_mins_ptr,
    shifts_ptr,
    x_ptr,
    members_ptr,
    counts_ptr,
    out_ptr,
    FORM: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    PLACES: tl.constexpr,
    SHARING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    LEAST_STRETCH: tl.constexpr,
    TERMS: tl.constexpr,
    CAPABILITY: tl.constexpr,
):
    """Takes one program's share of the steps of all tiles. A tile is a batch of ROWS rows, by COLUMNS outputs.

    A term has PLACES rows, and SHARING consecutive ones have the same input. With experts, a batch has members of one.
    """
    arrays = (
        codes_ptr,
        high_bits_ptr,
        scales_ptr,
        zero_points_ptr,
        mins_ptr,
        super_scales_ptr,
        super_mins_ptr,
        shifts_ptr,
    )
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    if counts_ptr is None:
        batches = tl.cdiv(TOKENS, ROWS)
    else:
        each = tl.arange(0, triton.next_power_of_2(EXPERTS))
        own_batches = tl.cdiv(tl.load(counts_ptr + each, each < EXPERTS, 0), ROWS)
        ends = tl.cumsum(own_batches, 0)
        batches = tl.sum(own_batches, 0)
    all_steps = batches * tl.cdiv(OUTPUTS, COLUMNS) * STEPS
    programs = tl.minimum(all_steps // LEAST_STRETCH, PROGRAMS)

    program = tl.program_id(0)
    if program < programs:
        stretch, longer = all_steps // programs, all_steps % programs
        first, stop = _first_step(program, stretch, longer), _first_step(program + 1, stretch, longer)
        for tile in range(first // STEPS, tl.cdiv(stop, STEPS)):
            batch = tile % batches
            column = tile // batches * COLUMNS + tl.arange(0, COLUMNS)[:, None]
            # Rows and columns past the end repeat others, and are not stored.
            output = column if OUTPUTS % COLUMNS == 0 else column % (tl.cdiv(OUTPUTS, 64) * 64)
            if counts_ptr is None:
                rank, count = batch * ROWS + tl.arange(0, ROWS)[None, :], TOKENS
                place = tl.minimum(rank, count - 1).to(tl.int64)
            else:
                expert = tl.sum((ends <= batch).to(tl.int32), 0)
                earlier = tl.max(tl.where(ends <= batch, ends, 0), 0)
                rank, count = (batch - earlier) * ROWS + tl.arange(0, ROWS)[None, :], tl.load(counts_ptr + expert)
                place = tl.load(members_ptr + expert * TOKENS + tl.minimum(rank, count - 1)).to(tl.int64)
                output += expert * OUTPUTS

            start = tl.cast(tile * STEPS, tl.int32)
            steps = tl.maximum(first - start, 0), tl.minimum(stop - start, STEPS)
            total = _sum_steps(arrays, x_ptr + place // SHARING * INPUTS, output, steps, FORM, INPUTS, CAPABILITY)

            term = tl.cast(program - _program_of(start, stretch, longer), tl.int64)
            results, is_stored = out_ptr + place * OUTPUTS + column, (rank < count) & (column < OUTPUTS)
            tl.store(results + term * (PLACES * OUTPUTS), total, is_stored)
            if steps[1] == STEPS:  # The program that ends a tile clears its other terms.
                for unused in range(term + 1, TERMS):
                    tl.store(results + unused * (PLACES * OUTPUTS), 0.0, is_stored)


@triton.jit
def _first_step(program, stretch, longer):
    """Returns where a program starts. Each has `stretch` steps, and the first `longer` of them have one more."""
    return program * stretch + tl.minimum(program, longer)


@triton.jit
def _program_of(step, stretch, longer):
    """Returns the program that takes a step.

    The first guess is right among the longer programs, and the second after them. The wrong one is never larger.
    """
    return tl.maximum(step // (stretch + 1), (step - longer) // stretch)


@triton.jit
def _sum_steps(arrays, x_rows, output, steps, FORM: tl.constexpr, INPUTS: tl.constexpr, CAPABILITY: tl.constexpr):
    """Returns [outputs, rows], for a column of outputs and a row of pointers to inputs."""
    RUN: tl.constexpr = FORM.run
    total = tl.zeros((output.shape[0], x_rows.shape[1]), tl.float32)
    for step in range(steps[0], steps[1]):
        for offset in tl.static_range(0, STEP, RUN):
            index = step * STEP + offset + tl.arange(0, RUN)[:, None]
            x = tl.load(x_rows + index) if INPUTS % STEP.value == 0 else tl.load(x_rows + index, index < INPUTS, 0.0)
            weights = unpack(arrays, output, step, offset, FORM, INPUTS, x.dtype, CAPABILITY)
            total = tl.dot(weights, x, total, input_precision="ieee")
    return total * shrinkage(FORM, x_rows.dtype.element_ty, CAPABILITY)
