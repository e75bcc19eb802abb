"""`convolve_batch` as one kernel.

A program takes one head's channels for all the tokens, since each token needs the sums of those before it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from sdjax.ops.convolution import Neighbours, PendingInputs, Projected, RawInputs
from sdjax.ops.dispatch import WHOLE, Backend
from sdjax.ops.recurrence import DeltaInputs
from sdjax.ops.triton.launch import InPlace, launch

_VALUES_PER_WARP = 512
_MOST_WARPS = 16


def convolve_batch(
    source: Projected | Array,
    history: Array,
    pending: PendingInputs,
    neighbours: Neighbours,
    key_size: int,
    value_size: int,
    backend: Backend,
) -> tuple[DeltaInputs, Array, PendingInputs]:
    tokens, heads = len(neighbours.in_batch), pending.raw.g.shape[1]
    channels, taps = pending.taps.shape
    key_heads = (channels - heads * value_size) // (2 * key_size)
    dims = triton.next_power_of_2(max(key_size, value_size))
    block = min(triton.next_power_of_2(tokens), _MOST_WARPS * _VALUES_PER_WARP // dims)
    keys, gates = (tokens, key_heads, key_size), (tokens, heads)
    shapes = keys, keys, (*gates, value_size), gates, gates

    def on_one_device(source: Any, history: Array, pending: PendingInputs, neighbours: Neighbours) -> Any:
        is_new = isinstance(source, Projected)
        kept = [*pending.raw, pending.taps]
        *inputs, own_channels, kept_channels, g, beta, kept_taps = launch(
            convolve_heads,
            backend,
            (2 * key_heads + heads, 1, 1),
            [*(source if is_new else [None] * 4), None if is_new else source, history, *neighbours, tuple(kept)],
            [
                *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes),
                jax.ShapeDtypeStruct((tokens, channels), history.dtype),
                *map(InPlace, kept),
            ],
            warps=max(1, block * dims // _VALUES_PER_WARP),
            TERMS=len(source.terms) if is_new else 0,
            OUTPUTS=source.terms.shape[2] if is_new else 0,
            TOKENS=tokens,
            SLOTS=len(history),
            NODES=len(pending.raw.g),
            KEY_HEADS=key_heads,
            HEADS=heads,
            KEY=key_size,
            VALUE=value_size,
            TAPS=taps,
            DIMS=dims,
            BLOCK=block,
        )
        return DeltaInputs(*inputs), own_channels, PendingInputs(RawInputs(kept_channels, g, beta), kept_taps)

    return backend.on_each_device(on_one_device, WHOLE, WHOLE)(source, history, pending, neighbours)


@triton.jit
def convolve_heads(
    terms_ptr,
    log_rate_ptr,
    step_bias_ptr,
    taps_ptr,
    accepted_ptr,
    history_ptr,
    in_batch_ptr,
    in_history_ptr,
    in_pending_ptr,
    to_pending_ptr,
    old_pending_ptrs,
    q_ptr,
    k_ptr,
    v_ptr,
    g_ptr,
    beta_ptr,
    channels_ptr,
    pending_ptr,
    pending_g_ptr,
    pending_beta_ptr,
    pending_taps_ptr,
    TERMS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    NODES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TAPS: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The programs are the query heads, the key heads and then the value heads. Those also make their gates."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    program = tl.program_id(0)
    head = program - 2 * KEY_HEADS
    is_value = head >= 0
    dim = tl.arange(0, DIMS)[None, :]
    channel = tl.where(is_value, 2 * KEY_HEADS * KEY + head * VALUE, program * KEY) + dim
    inside = dim < tl.where(is_value, VALUE, KEY)

    for first in range(0, TOKENS, BLOCK):
        token = first + tl.arange(0, BLOCK)[:, None]
        has_channels, has_gates = (token < TOKENS) & inside, (token < TOKENS) & is_value
        if terms_ptr is not None:
            outputs = terms_ptr + token.to(tl.int64) * OUTPUTS
            own = _sum_terms(outputs + channel, has_channels, TERMS, TOKENS * OUTPUTS)
            b = _sum_terms(outputs + OUTPUTS - 2 * HEADS + head, has_gates, TERMS, TOKENS * OUTPUTS)
            a = _sum_terms(outputs + OUTPUTS - HEADS + head, has_gates, TERMS, TOKENS * OUTPUTS)
            rate = tl.exp(tl.load(log_rate_ptr + head, is_value, 0.0))
            g, beta = -rate * _softplus(a + tl.load(step_bias_ptr + head, is_value, 0.0)), tl.sigmoid(b)
        else:
            node = tl.load(accepted_ptr + token, token < TOKENS, NODES)
            own = _rows(pending_ptr, node, channel, has_channels, NODES, CHANNELS)
            g = _rows(pending_g_ptr, node, head, has_gates, NODES, HEADS)
            beta = _rows(pending_beta_ptr, node, head, has_gates, NODES, HEADS)
        tl.store(channels_ptr + token * CHANNELS + channel, own, has_channels)
        tl.store(g_ptr + token * HEADS + head, g, has_gates)
        tl.store(beta_ptr + token * HEADS + head, beta, has_gates)
        if to_pending_ptr is not None:
            node = tl.load(to_pending_ptr + token, token < TOKENS, NODES)
            tl.store(pending_ptr + node * CHANNELS + channel, own, has_channels & (node < NODES))
            tl.store(pending_g_ptr + node * HEADS + head, g, has_gates & (node < NODES))
            tl.store(pending_beta_ptr + node * HEADS + head, beta, has_gates & (node < NODES))

    if to_pending_ptr is not None:
        for tap in tl.static_range(TAPS):
            tl.store(pending_taps_ptr + channel * TAPS + tap, tl.load(taps_ptr + channel * TAPS + tap, inside), inside)
    weights_ptr = (pending_taps_ptr if taps_ptr is None else taps_ptr) + channel * TAPS + TAPS - 1
    tl.debug_barrier()  # The threads now read each other's tokens.

    for first in range(0, TOKENS, BLOCK):
        token = first + tl.arange(0, BLOCK)[:, None]
        is_token = token < TOKENS
        mixed = _rows(channels_ptr, token, channel, inside, TOKENS, CHANNELS) * tl.load(weights_ptr, inside, 0.0)
        for age in tl.static_range(1, TAPS):
            at = token * (TAPS - 1) + age - 1
            before = _rows(
                channels_ptr, tl.load(in_batch_ptr + at, is_token, TOKENS), channel, inside, TOKENS, CHANNELS
            )
            before += _rows(
                history_ptr, tl.load(in_history_ptr + at, is_token, SLOTS), channel, inside, SLOTS, CHANNELS
            )
            if in_pending_ptr is not None:
                node = tl.load(in_pending_ptr + at, is_token, NODES)
                before += _rows(pending_ptr, node, channel, inside, NODES, CHANNELS)
            mixed += before * tl.load(weights_ptr - age, inside, 0.0)
        mixed *= tl.sigmoid(mixed)

        if is_value:
            tl.store(v_ptr + (token * HEADS + head) * VALUE + dim, mixed, is_token & inside)
        else:
            mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1) + 1e-6)[:, None]
            place = (token * KEY_HEADS + program % KEY_HEADS) * KEY + dim
            tl.store(q_ptr + place, mixed * KEY**-0.5, is_token & inside & (program < KEY_HEADS))
            tl.store(k_ptr + place, mixed, is_token & inside & (program >= KEY_HEADS))


@triton.jit
def _sum_terms(pointers, mask, TERMS: tl.constexpr, STRIDE: tl.constexpr):
    total = tl.load(pointers, mask, 0.0)
    for term in tl.static_range(1, TERMS):
        total += tl.load(pointers + term * STRIDE, mask, 0.0)
    return total


@triton.jit
def _rows(pointer, row, column, mask, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Returns these columns of some rows in float32, with zeros for a row past the end."""
    return tl.load(pointer + row * WIDTH + column, mask & (row < ROWS), 0.0).to(tl.float32)


@triton.jit
def _softplus(x):
    """Returns log(1 + exp(x)). Where the sum would round its smaller part away, a series takes over."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))
