"""Products with quantised weights, which are unpacked in registers. `Blocks` describes them.

A byte's low nibble is among the first 16 inputs of its block, and its high nibble among the last 16. So each step is
two products, one for each half, and no codes have to change places. The weights are the left operand, which is the one
that tensor cores take from registers. A few tokens then fill a tile as well as many do.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float

from sdjax.ops.dispatch import Backend
from sdjax.ops.quant.block_weights import ARRAYS, BITS, BLOCK, TABLES, Blocks
from sdjax.ops.triton.launch import launch, tile_size
from sdjax.ops.triton.minifloats import from_float4, from_float8

_MOST_TERMS = 8
_PROGRAMS_PER_CORE = 2  # One program alone cannot keep a core's share of the memory busy.


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    blocks: int  # A step takes this many blocks of inputs.
    warps: int
    stages: int

    @classmethod
    def choose(cls, rows: int, x: Array) -> "_Tiling":
        """Returns the tiling for so many rows.

        Many rows share the work of unpacking. With few, long steps keep more of the weights in flight.
        """
        if x.dtype.itemsize > 2:
            return cls(min(32, tile_size(rows)), 64, 2, warps=4, stages=2)
        if rows > 64:
            return cls(128, 128, 2, warps=8, stages=3)
        return cls(tile_size(rows), 64, 4, warps=4, stages=3)


def block_product(blocks: Blocks, x: Array, dtype: np.dtype, backend: Backend) -> Array:
    """Returns the terms of a product.

    Where the tiles would leave cores idle, the inputs are split between programs, and each gives one term.
    """
    assert backend.arch
    x = x.astype(dtype)
    rows, outputs = len(x), len(blocks)
    tiling = _Tiling.choose(rows, x)
    tiles = triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs)
    steps = triton.cdiv(blocks.inputs, BLOCK * tiling.blocks)
    wanted = triton.cdiv(_PROGRAMS_PER_CORE * backend.arch.cores, tiles[0] * tiles[1])
    steps_per_term = triton.cdiv(steps, min(wanted, _MOST_TERMS))
    terms = triton.cdiv(steps, steps_per_term)
    out = jax.ShapeDtypeStruct((terms, rows, outputs), jnp.float32)
    sizes = {"TOKENS": rows, "OUTPUTS": outputs, "STEPS": steps_per_term}
    return _launch(multiply_blocks, backend, (*tiles, terms), blocks, [x], out, tiling, **sizes)


def grouped_product(
    blocks: Blocks, x: Float[Array, "tokens each inputs"], groups: tuple[Array, Array], choices: int, backend: Backend
) -> Float[Array, "tokens choices outputs"]:
    """Multiplies each expert's members by its quantised weights. `groups` is the `Groups` of `experts.py`."""
    tokens, each, inputs = x.shape
    experts = len(groups[0])
    outputs = len(blocks) // experts
    tiling = _Tiling.choose(min(64, 2 * triton.cdiv(tokens * choices, experts)), x)
    out = jax.ShapeDtypeStruct((tokens, choices, outputs), jnp.float32)
    steps = triton.cdiv(inputs, BLOCK * tiling.blocks)
    sizes = {"TOKENS": tokens, "OUTPUTS": outputs, "STEPS": steps, "SHARING": choices // each}
    grid = (outputs // tiling.outputs, experts, 1)
    return _launch(multiply_member_blocks, backend, grid, blocks, [x, *groups], out, tiling, **sizes)


def _launch(
    kernel: Any,
    backend: Backend,
    grid: tuple[int, int, int],
    blocks: Blocks,
    inputs: list[Array],
    out: jax.ShapeDtypeStruct,
    tiling: _Tiling,
    **sizes: int,
) -> Array:
    table = jnp.asarray(TABLES["iq4"]) if blocks.encoding == "iq4" else None
    return launch(
        kernel,
        backend,
        grid,
        [*(getattr(blocks, name) for name in ARRAYS), table, *inputs],
        [out],
        warps=tiling.warps,
        stages=tiling.stages,
        ENCODING=blocks.encoding,
        BITS=BITS[blocks.encoding],
        INPUTS=blocks.inputs,
        GROUP=blocks.group,
        SUPER_GROUP=blocks.super_group,
        ZERO=blocks.zero,
        ROWS=tiling.rows,
        COLUMNS=tiling.outputs,
        BLOCKS=tiling.blocks,
        **sizes,
    )[0]


# fmt: off
@triton.jit
def multiply_blocks(
    codes_ptr, high_bits_ptr, scales_ptr, zero_points_ptr, mins_ptr, super_scales_ptr, super_mins_ptr, table_ptr,
    x_ptr, out_ptr,
    ENCODING: tl.constexpr, BITS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, SUPER_GROUP: tl.constexpr,
    ZERO: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, STEPS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    term = tl.program_id(2)
    # Rows and columns past the end repeat the last, and are not stored.
    x_rows = x_ptr + tl.minimum(row, TOKENS - 1).to(tl.int64) * INPUTS
    total = _product(
        codes_ptr, high_bits_ptr, scales_ptr, zero_points_ptr, mins_ptr, super_scales_ptr, super_mins_ptr, table_ptr,
        x_rows, tl.minimum(column, OUTPUTS - 1).to(tl.int64), term * STEPS,
        ENCODING, BITS, INPUTS, GROUP, SUPER_GROUP, ZERO, ROWS, COLUMNS, BLOCKS, STEPS,
    )
    place = (term * TOKENS + row[None, :]).to(tl.int64) * OUTPUTS + column[:, None]
    tl.store(out_ptr + place, total, (row[None, :] < TOKENS) & (column[:, None] < OUTPUTS))


@triton.jit
def multiply_member_blocks(
    codes_ptr, high_bits_ptr, scales_ptr, zero_points_ptr, mins_ptr, super_scales_ptr, super_mins_ptr, table_ptr,
    x_ptr, members_ptr, counts_ptr, out_ptr,
    ENCODING: tl.constexpr, BITS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, SUPER_GROUP: tl.constexpr,
    ZERO: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, STEPS: tl.constexpr, SHARING: tl.constexpr,
):
    expert = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    count = tl.load(counts_ptr + expert)
    for first in range(0, count, ROWS):
        rank = first + tl.arange(0, ROWS)
        place = tl.load(members_ptr + expert * TOKENS + tl.minimum(rank, count - 1)).to(tl.int64)
        total = _product(
            codes_ptr, high_bits_ptr, scales_ptr, zero_points_ptr, mins_ptr, super_scales_ptr, super_mins_ptr,
            table_ptr, x_ptr + place // SHARING * INPUTS, expert.to(tl.int64) * OUTPUTS + column, 0,
            ENCODING, BITS, INPUTS, GROUP, SUPER_GROUP, ZERO, ROWS, COLUMNS, BLOCKS, STEPS,
        )
        tl.store(out_ptr + place[None, :] * OUTPUTS + column[:, None], total, rank[None, :] < count)


@triton.jit
def _product(
    codes_ptr, high_bits_ptr, scales_ptr, zero_points_ptr, mins_ptr, super_scales_ptr, super_mins_ptr, table_ptr,
    x_rows, outputs, first_step,
    ENCODING: tl.constexpr, BITS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, SUPER_GROUP: tl.constexpr,
    ZERO: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, STEPS: tl.constexpr,
):
    """Returns [COLUMNS, ROWS]."""
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    within = tl.arange(0, BLOCKS * 16)
    for step in range(first_step, first_step + STEPS):
        block = step * BLOCKS + tl.arange(0, BLOCKS)
        for half in tl.static_range(2):
            start = block * 32 + half * 16
            scale = _factor(scales_ptr, super_scales_ptr, outputs, start, INPUTS, GROUP, SUPER_GROUP)
            codes = _codes(codes_ptr, high_bits_ptr, outputs, block, half, BITS, INPUTS)
            values = _values(codes, table_ptr, ENCODING, ZERO)
            if zero_points_ptr is not None:
                values -= _factor(zero_points_ptr, None, outputs, start, INPUTS, GROUP, SUPER_GROUP)
            weights = values * scale
            if mins_ptr is not None:
                weights -= _factor(mins_ptr, super_mins_ptr, outputs, start, INPUTS, GROUP, SUPER_GROUP)
            index = (step * BLOCKS + within // 16) * 32 + half * 16 + within % 16
            x = tl.load(x_rows[None, :] + index[:, None], index[:, None] < INPUTS, 0.0)
            total = tl.dot(tl.reshape(weights.to(x.dtype), (COLUMNS, BLOCKS * 16)), x, total, input_precision="ieee")
    return total
# fmt: on


@triton.jit
def _codes(codes_ptr, high_bits_ptr, outputs, block, HALF: tl.constexpr, BITS: tl.constexpr, INPUTS: tl.constexpr):
    """Returns [outputs, blocks, 16]. The halves load the same bytes, and the compiler keeps one load of the two."""
    ROW_BLOCKS: tl.constexpr = (INPUTS + 31) // 32
    number = outputs[:, None, None] * ROW_BLOCKS + block[None, :, None]
    present = block[None, :, None] < ROW_BLOCKS
    byte = tl.arange(0, 16)[None, None, :]
    if BITS == 8:
        codes = tl.load(codes_ptr + number * 32 + HALF * 16 + byte, present, 0).to(tl.int32)
    else:
        codes = tl.load(codes_ptr + number * 16 + byte, present, 0).to(tl.int32) >> HALF * 4 & 15
    if high_bits_ptr is not None:
        HIGH: tl.constexpr = BITS - 4
        plane = tl.load(high_bits_ptr + number * (4 * HIGH) + byte % (4 * HIGH), present, 0).to(tl.int32)
        codes |= (plane >> (HALF * 4 + byte // (4 * HIGH) * HIGH) & (1 << HIGH) - 1) << 4
    return codes


@triton.jit
def _values(codes, table_ptr, ENCODING: tl.constexpr, ZERO: tl.constexpr):
    if ENCODING == "fp8":
        values = from_float8(codes)
    elif ENCODING == "fp4":
        values = from_float4(codes)
    elif ENCODING == "iq4":
        values = tl.load(table_ptr + codes)
    else:  # A code in the mantissa of 2 ** 23 is added to it. A conversion would take several times as long.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO)
    return values


@triton.jit
def _factor(own_ptr, super_ptr, outputs, start, INPUTS: tl.constexpr, GROUP: tl.constexpr, SUPER_GROUP: tl.constexpr):
    """Returns [outputs, blocks, 1], for the 16 inputs from each start on."""
    factor = _load_factor(own_ptr, outputs, start, INPUTS, GROUP)
    if super_ptr is not None:
        factor *= _load_factor(super_ptr, outputs, start, INPUTS, SUPER_GROUP)
    return factor


@triton.jit
def _load_factor(pointer, outputs, start, INPUTS: tl.constexpr, GROUP: tl.constexpr):
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    stored = tl.load(pointer + outputs[:, None, None] * GROUPS + tl.minimum(start // GROUP, GROUPS - 1)[None, :, None])
    return from_float8(stored) if stored.dtype == tl.uint8 else stored.to(tl.float32)
