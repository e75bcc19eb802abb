"""The gated delta rule. `ops/recurrence.py` has its maths.

A state's columns are independent, so a program takes one span, one value head and a block of columns. That part of the
state stays in its registers. The programs of an empty span end at once.
"""

from collections.abc import Sequence
from typing import Any

import jax
import triton
import triton.language as tl
from jax import Array

from sdjax.ops.dispatch import Backend
from sdjax.ops.triton.launch import InPlace, launch, tile_size

_MOST_COLUMNS = 32


def advance_spans(states: Array, inputs: Sequence[Array], spans: Array, backend: Backend) -> tuple[Array, Array]:
    grid, sizes = _plan(states, inputs, spans)
    out = jax.ShapeDtypeStruct(inputs[2].shape, inputs[2].dtype)
    result, states = launch(advance_states, backend, grid, [states, *inputs, spans], [out, InPlace(states)], **sizes)
    return result, states


def score_spans(
    states: Array, inputs: Sequence[Array], bits: Array, spans: Array, width: int, backend: Backend
) -> Array:
    grid, sizes = _plan(states, inputs, spans)
    out = jax.ShapeDtypeStruct(inputs[2].shape, inputs[2].dtype)
    operands = [states, *inputs, spans, bits]
    return launch(solve_nodes, backend, grid, operands, [out], warps=8, NODES=tile_size(width), **sizes)[0]


def _plan(states: Array, inputs: Sequence[Array], spans: Array) -> tuple[tuple[int, int, int], dict[str, Any]]:
    _, heads, key_size, value_size = states.shape
    columns = min(_MOST_COLUMNS, tile_size(value_size))
    sizes = {"HEADS": heads, "KEY_HEADS": inputs[1].shape[1], "KEY": key_size, "VALUE": value_size}
    grid = (len(spans), heads, triton.cdiv(value_size, columns))
    return grid, sizes | {"DIMS": tile_size(key_size), "COLUMNS": columns}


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
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    span = spans_ptr + 4 * tl.program_id(0)
    count = tl.load(span + 2)
    if count > 0:
        head, first = tl.program_id(1), tl.load(span + 1)
        dim = tl.arange(0, DIMS)
        column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        lines = (tl.load(span).to(tl.int64) * HEADS + head) * KEY + dim[:, None]
        entries = states_ptr + lines * VALUE + column[None, :]
        inside = (dim[:, None] < KEY) & (column[None, :] < VALUE)
        state = tl.load(entries, inside & (tl.load(span + 3) == 0), 0.0)
        for token in range(first, first + count):
            key_at = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY + dim
            value_at = (token * HEADS + head) * VALUE + column
            k = tl.load(k_ptr + key_at, dim < KEY, 0.0)[:, None]
            q = tl.load(q_ptr + key_at, dim < KEY, 0.0)[:, None]
            v = tl.load(v_ptr + value_at, column < VALUE, 0.0)
            state *= tl.exp(tl.load(g_ptr + token * HEADS + head))
            u = tl.load(beta_ptr + token * HEADS + head) * (v - tl.sum(state * k, 0))
            state += k * u[None, :]
            tl.store(out_ptr + value_at, tl.sum(state * q, 0), column < VALUE)
        tl.store(entries, state, inside)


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
):
    span = spans_ptr + 4 * tl.program_id(0)
    count = tl.load(span + 2)
    if count > 0:
        head = tl.program_id(1)
        node = tl.arange(0, NODES)
        token = tl.load(span + 1) + node
        live = node < count
        column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)

        # The products over the key's dimensions are taken 16 at a time, which bounds the shared memory.
        state_ptr = states_ptr + (tl.load(span).to(tl.int64) * HEADS + head) * KEY * VALUE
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
