"""All that lies between a layer's first product and its attention, as one kernel: biases, norms, rope, cache write."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from sdjax.ops.attention import KVPool
from sdjax.ops.dispatch import Backend
from sdjax.ops.heads import Heads
from sdjax.ops.triton.launch import InPlace, launch
from sdjax.ops.triton.minifloats import power_of_two, to_float8


def rotate_and_write(pool: KVPool, slots: Array, heads: Heads, backend: Backend) -> tuple[Array, KVPool]:
    data, exponents = pool.for_kernels, pool.exponents
    tokens = len(slots)
    capacity, kv_heads, _, size = data.shape
    query_heads = heads.parts[0].shape[2] // size
    # The parts are slices of one product, so XLA joins them again at no cost.
    projected = jnp.concatenate(heads.parts, axis=2)
    bias = jnp.concatenate(heads.biases) if heads.biases else None
    q, data, exponents = launch(
        rope_write,
        backend,
        (tokens, kv_heads, 1),
        [projected, bias, *(heads.norms or (None, None)), heads.angles, slots, data, exponents],
        [
            jax.ShapeDtypeStruct((tokens, query_heads, size), heads.dtype),
            InPlace(data),
            None if exponents is None else InPlace(exponents),
        ],
        warps=2,
        TERMS=len(projected),
        TOKENS=tokens,
        CAPACITY=capacity,
        HEADS=query_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        GROUP=triton.next_power_of_2(query_heads // kv_heads),
        PAIRS=triton.next_power_of_2(size // 2),
        EPS=heads.eps,
        QUERY_SCALE=heads.query_scale,
        VALUE_NORM=heads.value_norm,
        LARGEST=pool.largest_value(heads.dtype),
    )
    return q, pool.replace(data=pool.stored(data), exponents=exponents)


@triton.jit
def rope_write(
    projected_ptr,
    bias_ptr,
    q_norm_ptr,
    k_norm_ptr,
    angles_ptr,
    slots_ptr,
    old_pool_ptr,
    old_exponents_ptr,
    q_ptr,
    pool_ptr,
    exponents_ptr,
    TERMS: tl.constexpr,
    TOKENS: tl.constexpr,
    CAPACITY: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    LARGEST: tl.constexpr,
):
    """Finishes one token's KV head and its query heads. Each head is held as its two halves, a and b."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    projected = projected_ptr + token * (HEADS + 2 * KV_HEADS) * SIZE
    STRIDE: tl.constexpr = TOKENS * (HEADS + 2 * KV_HEADS) * SIZE
    pair = tl.arange(0, PAIRS)[None, :]
    inside = pair < SIZE // 2
    cos = tl.load(angles_ptr + token * (SIZE // 2) + pair, inside, 0.0)
    sin = tl.load(angles_ptr + (TOKENS + token) * (SIZE // 2) + pair, inside, 0.0)

    member = tl.arange(0, GROUP)[:, None]
    column = (kv_head * (HEADS // KV_HEADS) + member) * SIZE + pair
    live = inside & (member < HEADS // KV_HEADS)
    a, b = _load_halves(projected, bias_ptr, column, live, STRIDE, TERMS, SIZE)
    a, b = _norm_and_rotate(a, b, q_norm_ptr, cos * QUERY_SCALE, sin * QUERY_SCALE, pair, SIZE, EPS)
    tl.store(q_ptr + token * HEADS * SIZE + column, a, live)
    tl.store(q_ptr + token * HEADS * SIZE + column + SIZE // 2, b, live)

    key_column = (HEADS + kv_head) * SIZE + pair
    key_a, key_b = _load_halves(projected, bias_ptr, key_column, inside, STRIDE, TERMS, SIZE)
    key_a, key_b = _norm_and_rotate(key_a, key_b, k_norm_ptr, cos, sin, pair, SIZE, EPS)
    value_a, value_b = _load_halves(projected, bias_ptr, key_column + KV_HEADS * SIZE, inside, STRIDE, TERMS, SIZE)
    if VALUE_NORM:
        scale = tl.rsqrt(tl.sum(value_a * value_a + value_b * value_b, 1) / SIZE + EPS)[:, None]
        value_a *= scale
        value_b *= scale
    slot = tl.load(slots_ptr + token).to(tl.int64)
    entry = pool_ptr + (slot * KV_HEADS + kv_head) * 2 * SIZE + pair
    written = inside & (slot < CAPACITY)
    key_a, value_a = _with_faults_in_key(key_a, value_a, LARGEST)
    key_b, value_b = _with_faults_in_key(key_b, value_b, LARGEST)
    if exponents_ptr is not None:
        exponents = exponents_ptr + (slot * KV_HEADS + kv_head) * 2 + tl.arange(0, 1)
        key_a, key_b = _in_float8(key_a, key_b, exponents, slot < CAPACITY)
        value_a, value_b = _in_float8(value_a, value_b, exponents + 1, slot < CAPACITY)
    tl.store(entry, key_a, written)
    tl.store(entry + SIZE // 2, key_b, written)
    tl.store(entry + SIZE, value_a, written)
    tl.store(entry + SIZE + SIZE // 2, value_b, written)


@triton.jit
def _load_halves(projected, bias_ptr, column, live, STRIDE: tl.constexpr, TERMS: tl.constexpr, SIZE: tl.constexpr):
    a = tl.load(projected + column, live, 0.0)
    b = tl.load(projected + column + SIZE // 2, live, 0.0)
    for term in tl.static_range(1, TERMS):
        a += tl.load(projected + term * STRIDE + column, live, 0.0)
        b += tl.load(projected + term * STRIDE + column + SIZE // 2, live, 0.0)
    if bias_ptr is not None:
        a += tl.load(bias_ptr + column, live, 0.0).to(tl.float32)
        b += tl.load(bias_ptr + column + SIZE // 2, live, 0.0).to(tl.float32)
    return a, b


@triton.jit
def _norm_and_rotate(a, b, weight_ptr, cos, sin, pair, SIZE: tl.constexpr, EPS: tl.constexpr):
    if weight_ptr is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / SIZE + EPS)[:, None]
        a *= scale * tl.load(weight_ptr + pair, pair < SIZE // 2, 0.0).to(tl.float32)
        b *= scale * tl.load(weight_ptr + pair + SIZE // 2, pair < SIZE // 2, 0.0).to(tl.float32)
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def _with_faults_in_key(key, value, LARGEST: tl.constexpr):
    """Moves the fault of a value that is not finite into its key, as the reference does."""
    finite = tl.abs(value) <= LARGEST
    return tl.where(finite, key, float("nan")), tl.where(finite, value, 0.0)


@triton.jit
def _in_float8(a, b, exponent_ptr, is_written):
    """Stores the exponent of a head's scale, which is that of `KVPool.write`, and returns its halves' bits."""
    exponents = tl.maximum(a.to(tl.int32, bitcast=True) >> 23 & 0xFF, b.to(tl.int32, bitcast=True) >> 23 & 0xFF)
    exponent = tl.minimum(tl.maximum(tl.max(exponents, 1), 8), 254) - 7
    tl.store(exponent_ptr, exponent.to(tl.uint8), is_written)
    inverse = power_of_two(254 - exponent)[:, None]
    return to_float8(a * inverse), to_float8(b * inverse)
