"""The gated delta rule. `ops/recurrence.py` has its maths.

A state's columns are independent, so a program takes one value head and a block of columns. That part of the state
stays in its registers. A grid has only as many programs as fill the card, and those share the spans that have work.

There are three kernels: for short spans token by token, for prompts chunk by chunk, and for trees.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import triton
import triton.language as tl
from jax import Array

from sdjax.ops.dispatch import Backend
from sdjax.ops.triton.launch import InPlace, launch
from sdjax.ops.triton.tilings import tile_size

_CHUNK = 16  # A span of this many tokens or more can be read in chunks.
_LEAST_BATCH_FOR_CHUNKS = 128  # In a smaller batch, they would not save what their launch costs.
_ANY_LENGTH = 2**30


def advance_spans(
    states: Array, inputs: Sequence[Array], spans: Array, operand_dtype: np.dtype, backend: Backend
) -> tuple[Array, Array]:
    values = inputs[2]
    has_chunks = operand_dtype.itemsize == 2 and len(values) >= _LEAST_BATCH_FOR_CHUNKS
    # One warp sums over a state's keys without waiting for any other.
    grid, sizes = _plan(states, inputs, spans, backend, columns=16, per_core=16)
    outputs = [jax.ShapeDtypeStruct(values.shape, values.dtype), InPlace(states)]
    longest = _CHUNK - 1 if has_chunks else _ANY_LENGTH
    operands = [states, *inputs, spans]
    out, states = launch(advance_states, backend, grid, operands, outputs, warps=1, stages=3, LONGEST=longest, **sizes)
    if has_chunks:
        grid, sizes = _plan(states, inputs, spans, backend, columns=32, per_core=4)
        sizes |= {"CHUNK": _CHUNK, "DTYPE": getattr(tl, operand_dtype.name)}
        operands, outputs = [out, states, *inputs, spans], [InPlace(out), InPlace(states)]
        out, states = launch(advance_by_chunks, backend, grid, operands, outputs, warps=2, **sizes)
    return out, states


def score_spans(
    states: Array, inputs: Sequence[Array], bits: Array, spans: Array, width: int, backend: Backend
) -> Array:
    values = inputs[2]
    nodes = tile_size(min(width, len(values)))
    grid, sizes = _plan(states, inputs, spans, backend, columns=32, per_core=4)
    out = jax.ShapeDtypeStruct(values.shape, values.dtype)
    operands = [states, *inputs, spans, bits]
    return launch(solve_nodes, backend, grid, operands, [out], warps=max(4, nodes // 8), NODES=nodes, **sizes)[0]


def _plan(
    states: Array, inputs: Sequence[Array], spans: Array, backend: Backend, columns: int, per_core: int
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """Returns a grid of blocks of columns, heads, and the spans that are taken at once."""
    assert backend.arch
    _, heads, key_size, value_size = states.shape
    columns = min(columns, tile_size(value_size))
    blocks = triton.cdiv(value_size, columns)
    at_once = min(len(spans), triton.cdiv(per_core * backend.arch.cores, heads * blocks))
    sizes = {"HEADS": heads, "KEY_HEADS": inputs[1].shape[1], "KEY": key_size, "VALUE": value_size}
    sizes |= {"DIMS": tile_size(key_size), "COLUMNS": columns, "SPANS": len(spans), "AT_ONCE": at_once}
    return (blocks, heads, at_once), sizes


@triton.jit
def _count_spans(spans_ptr, shortest, longest, SPANS: tl.constexpr):
    """Returns how many spans of such a length there are up to each span, and in all."""
    span = tl.arange(0, triton.next_power_of_2(SPANS))
    count = tl.load(spans_ptr + 4 * span + 2, span < SPANS, 0)
    fits = ((count >= shortest) & (count <= longest)).to(tl.int32)
    return tl.cumsum(fits, 0), tl.sum(fits, 0)


@triton.jit
def _span_at(spans_ptr, counted, rank):
    """Returns the row, first token and length of a span that `_count_spans` counted, and whether it is new."""
    span = spans_ptr + 4 * tl.sum((counted <= rank).to(tl.int32), 0)
    return tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3) != 0


@triton.jit
def advance_states(
    old_states_ptr,
    q_ptr,
    k_ptr,
    v_ptr,
    g_ptr,
    beta_ptr,
    spans_ptr,
    out_ptr,
    states_ptr,
    LONGEST: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    head, dim = tl.program_id(1), tl.arange(0, DIMS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (dim < KEY) & (column < VALUE)
    counted, spans = _count_spans(spans_ptr, 1, LONGEST, SPANS)
    for rank in range(tl.program_id(2), spans, AT_ONCE):
        row, first, count, is_new = _span_at(spans_ptr, counted, rank)
        entries = states_ptr + ((row * HEADS + head) * KEY + dim) * VALUE + column
        state = tl.load(entries, inside & ~is_new, 0.0)
        for token in tl.range(first, first + count, num_stages=3):
            key_at = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY + dim
            value_at = (token * HEADS + head) * VALUE + column
            k, q = tl.load(k_ptr + key_at, dim < KEY, 0.0), tl.load(q_ptr + key_at, dim < KEY, 0.0)
            v = tl.load(v_ptr + value_at, column < VALUE, 0.0)
            state *= tl.exp(tl.load(g_ptr + token * HEADS + head))
            u = tl.load(beta_ptr + token * HEADS + head) * (v - tl.sum(state * k, 0, keep_dims=True))
            state = tl.fma(k, u, state)
            tl.store(out_ptr + value_at, tl.sum(state * q, 0, keep_dims=True), column < VALUE)
        tl.store(entries, state, inside)


@triton.jit
def advance_by_chunks(
    old_out_ptr,
    old_states_ptr,
    q_ptr,
    k_ptr,
    v_ptr,
    g_ptr,
    beta_ptr,
    spans_ptr,
    out_ptr,
    states_ptr,
    CHUNK: tl.constexpr,
    DTYPE: tl.constexpr,
    CAPABILITY: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    """Solves each chunk as a tree with one path, on tensor cores, and then takes the state to its end."""
    NARROW: tl.constexpr = DTYPE if CAPABILITY else tl.float16  # The interpreter has no bfloat16.
    head, dim, index = tl.program_id(1), tl.arange(0, DIMS), tl.arange(0, CHUNK)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (dim[:, None] < KEY) & (column < VALUE)
    counted, spans = _count_spans(spans_ptr, CHUNK, 2**30, SPANS)
    for rank in range(tl.program_id(2), spans, AT_ONCE):
        row, first, count, is_new = _span_at(spans_ptr, counted, rank)
        entries = states_ptr + ((row * HEADS + head) * KEY + dim[:, None]) * VALUE + column
        state = tl.load(entries, inside & ~is_new, 0.0)
        for done in range(0, count, CHUNK):
            token, live = first + done + index, done + index < count  # The others are zeros, which change nothing.
            key_at = (token[:, None] * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY + dim[None, :]
            value_at = (token[:, None] * HEADS + head) * VALUE + column
            has_key, has_value = live[:, None] & (dim[None, :] < KEY), live[:, None] & (column < VALUE)
            k = _narrowed(tl.load(k_ptr + key_at, has_key, 0.0), NARROW, CAPABILITY)
            q = _narrowed(tl.load(q_ptr + key_at, has_key, 0.0), NARROW, CAPABILITY)
            g = tl.load(g_ptr + token * HEADS + head, live, 0.0)
            beta = tl.load(beta_ptr + token * HEADS + head, live, 0.0)[:, None]

            total, last = tl.cumsum(g, 0), tl.sum(g, 0)
            decay = tl.exp(tl.where(index[None, :] <= index[:, None], total[:, None] - total[None, :], -1e30))
            from_start = tl.exp(total)[:, None]
            solver = _inverse(beta * decay * tl.dot(k, tl.trans(k)), CHUNK)
            start = state.to(NARROW)
            wanted = beta * (tl.load(v_ptr + value_at, has_value, 0.0) - from_start * tl.dot(k, start))
            u = tl.dot(solver.to(NARROW), wanted.to(NARROW))
            among_tokens = (decay * tl.dot(q, tl.trans(k))).to(NARROW)
            tl.store(out_ptr + value_at, tl.dot(among_tokens, u.to(NARROW), from_start * tl.dot(q, start)), has_value)
            state = tl.dot(tl.trans(k), (tl.exp(last - total)[:, None] * u).to(NARROW), tl.exp(last) * state)
        tl.store(entries, state, inside)


@triton.jit
def _narrowed(x, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr):
    """Rounds what was loaded, once. Unless an impure step follows, Triton has each product round its own copy."""
    x = x.to(DTYPE)
    if CAPABILITY:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], DTYPE.value, False, 2)
    return x


@triton.jit
def _inverse(system, SIZE: tl.constexpr):
    """Inverts the matrix that has ones on its diagonal, and the system's entries below that.

    It doubles the size of the inverted blocks on the diagonal. That is substitution by blocks, and just as stable.
    No entry is much above 1, so the products can have the digits of float16.
    """
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row % 2 == 1) & (column == row - 1), -system, 0.0))
    for level in tl.static_range(1, SIZE.bit_length() - 1):
        joins_two_blocks = ((row >> level) % 2 == 1) & (column >> level == (row >> level) - 1)
        blocks, between = inverse.to(tl.float16), tl.where(joins_two_blocks, system, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, between).to(tl.float16), blocks)
    return inverse


@triton.jit
def solve_nodes(
    states_ptr,
    q_ptr,
    k_ptr,
    v_ptr,
    g_ptr,
    beta_ptr,
    spans_ptr,
    bits_ptr,
    out_ptr,
    NODES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    head, node = tl.program_id(1), tl.arange(0, NODES)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    counted, spans = _count_spans(spans_ptr, 1, NODES, SPANS)
    for rank in range(tl.program_id(2), spans, AT_ONCE):
        row, first, count, _ = _span_at(spans_ptr, counted, rank)
        token, live = first + node, node < count

        # The products over the key's dimensions are taken 16 at a time, which bounds the shared memory.
        state_ptr = states_ptr + (row * HEADS + head) * KEY * VALUE
        key_at = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY
        by_k, by_q = tl.zeros((NODES, COLUMNS), tl.float32), tl.zeros((NODES, COLUMNS), tl.float32)
        with_k, with_q = tl.zeros((NODES, NODES), tl.float32), tl.zeros((NODES, NODES), tl.float32)
        for start in range(0, DIMS, 16):
            dim = start + tl.arange(0, 16)
            inside = (dim[:, None] < KEY) & (column[None, :] < VALUE)
            state = tl.load(state_ptr + dim[:, None] * VALUE + column[None, :], inside, 0.0)
            k = tl.load(k_ptr + key_at[:, None] + dim[None, :], live[:, None] & (dim[None, :] < KEY), 0.0)
            q = tl.load(q_ptr + key_at[:, None] + dim[None, :], live[:, None] & (dim[None, :] < KEY), 0.0)
            by_k = tl.dot(k, state, by_k, input_precision="ieee")
            by_q = tl.dot(q, state, by_q, input_precision="ieee")
            with_k = tl.dot(k, tl.trans(k), with_k, input_precision="ieee")
            with_q = tl.dot(q, tl.trans(k), with_q, input_precision="ieee")

        low_bits, high_bits = tl.load(bits_ptr + 2 * token, live, 0), tl.load(bits_ptr + 2 * token + 1, live, 0)
        words = tl.where(node[None, :] < 32, low_bits[:, None], high_bits[:, None])
        on_path = ((words >> (node[None, :] & 31)) & 1) == 1
        g = tl.load(g_ptr + token * HEADS + head, live, 0.0)
        beta = tl.load(beta_ptr + token * HEADS + head, live, 0.0)[:, None]
        total = tl.sum(tl.where(on_path, g[None, :], 0.0), 1)
        decay = tl.exp(tl.where(on_path, total[:, None] - total[None, :], -1e30))
        from_root = tl.exp(total)[:, None]

        value_at = (token[:, None] * HEADS + head) * VALUE + column[None, :]
        present = live[:, None] & (column[None, :] < VALUE)
        u = beta * (tl.load(v_ptr + value_at, present, 0.0) - from_root * by_k)
        system = tl.where(node[None, :] < node[:, None], beta * decay * with_k, 0.0)
        for solved in range(count - 1):  # Each node's u is final by its turn, and is taken out of its descendants'.
            own = tl.sum(tl.where(node[:, None] == solved, u, 0.0), 0)
            shares = tl.sum(tl.where(node[None, :] == solved, system, 0.0), 1)
            u -= shares[:, None] * own[None, :]
        tl.store(out_ptr + value_at, tl.dot(decay * with_q, u, from_root * by_q, input_precision="ieee"), present)
