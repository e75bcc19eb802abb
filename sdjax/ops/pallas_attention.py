"""The GPU attention kernel: Pallas on Triton.

Interpret mode accepts code that Triton refuses. Keep to the constructs used here: power-of-two blocks, dots of
at least 16 rows, `lax.div` and `lax.rem`, gathers by index arrays, masked stores.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from sdjax.ops.layout import MASK_BITS, MASKED, Layout

_PROGRAMS = 264  # about two for each multiprocessor of an H100
_MAX_SPLITS = 16


def attention(q: Array, pool: Array, layout: Layout, tile_tokens: int, page_size: int, interpret: bool) -> Array:
    """q is [tokens, heads, size] and pool [slots, kv heads, 2, size].

    tile_tokens is a power of two; times the group size rounded up to one, it must be at least 16.
    A small batch splits each context over several programs, and their softmaxes are merged here.
    """
    splits = max(1, min(_MAX_SPLITS, _PROGRAMS // (layout.tiles.shape[0] * pool.shape[1])))
    out, lse = pl.pallas_call(
        functools.partial(_kernel, tile_tokens=tile_tokens, splits=splits, page_size=page_size),
        grid=(layout.tiles.shape[0], pool.shape[1], splits),
        out_shape=[
            jax.ShapeDtypeStruct((splits, *q.shape), q.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((splits, *q.shape[:2]), jnp.float32),
        ],
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
    )(q, pool, *layout)
    return out[0] if splits == 1 else (out * jax.nn.softmax(lse, 0)[..., None]).sum(0).astype(q.dtype)


def compile_probe() -> None:
    """Raises if the kernel does not compile for the default device."""
    layout = Layout(*(jnp.zeros(shape, jnp.int32) for shape in [(1, 4), (16,), (16,), (16, 2), (1, 4)]))
    q, pool = jnp.zeros((16, 1, 64), jnp.bfloat16), jnp.zeros((64, 1, 2, 64), jnp.bfloat16)
    jax.jit(attention, static_argnums=(3, 4, 5)).lower(q, pool, layout, 16, 16, False).compile()


def _kernel(*refs: Any, tile_tokens: int, splits: int, page_size: int) -> None:
    q_ref, pool_ref, table_ref, low_ref, base_ref, bits_ref, tiles_ref, out_ref, lse_ref = refs
    tile, head, split = pl.program_id(0), pl.program_id(1), pl.program_id(2)
    sequence, first, count, end = (tiles_ref[tile, i] for i in range(4))
    tokens, heads, size = q_ref.shape
    group = heads // pool_ref.shape[1]
    padded_group, padded_size = pl.next_power_of_2(group), max(16, pl.next_power_of_2(size))
    block = max(16, min(64, 16384 // (padded_size * q_ref.dtype.itemsize)))  # keeps shared memory small
    precision = lax.Precision.HIGHEST if q_ref.dtype == jnp.float32 else None  # the default is TF32

    row, dim = jnp.arange(tile_tokens * padded_group), jnp.arange(padded_size)[None, :]
    local, member = lax.div(row, padded_group), lax.rem(row, padded_group)
    live = (local < count) & (member < group)
    token, q_head = jnp.where(live, first + local, first), head * group + jnp.minimum(member, group - 1)

    def load(ref: Any, *index: Any) -> Array:
        if size == padded_size:
            return ref[(*index, dim)]
        mask = jnp.broadcast_to(dim < size, (index[0].shape[0], padded_size))
        return plt.load(ref.at[(*index, dim)], mask=mask, other=0.0)

    q = load(q_ref, token[:, None], q_head[:, None])
    low, base = low_ref[token][:, None], base_ref[token][:, None]
    low_bits, high_bits = bits_ref[token, 0][:, None], bits_ref[token, 1][:, None]
    start, stop = lax.div(jnp.min(low), block), lax.div(end + (block - 1), block)
    share = lax.div(stop - start + (splits - 1), splits)

    def fold(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        acc, top, total = carry
        index = i * block + jnp.arange(block)
        owned = jnp.minimum(index, end - 1)  # another request's slots may hold NaN
        slot = (table_ref[sequence, lax.div(owned, page_size)] * page_size + lax.rem(owned, page_size))[:, None]
        k, v = load(pool_ref, slot, head, 0), load(pool_ref, slot, head, 1)
        s = lax.dot_general(q, k, (((1,), (1,)), ((), ())), precision, jnp.float32) * size**-0.5
        node = index[None, :] - base
        ancestor = ((jnp.where(node < 32, low_bits, high_bits) >> (node & 31)) & 1) == 1
        seen = (index[None, :] >= low) & ((node < 0) | ((node < MASK_BITS) & ancestor))
        new_top = jnp.maximum(top, jnp.where(seen, s, MASKED).max(1))
        weight, decay = jnp.where(seen, jnp.exp(s - new_top[:, None]), 0.0), jnp.exp(top - new_top)
        update = jnp.dot(weight.astype(v.dtype), v, precision=precision, preferred_element_type=jnp.float32)
        return acc * decay[:, None] + update, new_top, total * decay + weight.sum(1)

    empty = jnp.zeros(q.shape, jnp.float32), jnp.full(row.shape, MASKED, jnp.float32), jnp.zeros(row.shape, jnp.float32)
    acc, top, total = lax.fori_loop(start + split * share, jnp.minimum(start + (split + 1) * share, stop), fold, empty)
    total = jnp.maximum(total, 1e-30)
    token = jnp.where(live, token, tokens)  # a masked row that aliases a live one races in interpret mode
    out = (acc / total[:, None]).astype(out_ref.dtype)
    plt.store(out_ref.at[split, token[:, None], q_head[:, None], dim], out, mask=live[:, None] & (dim < size))
    plt.store(lse_ref.at[split, token, q_head], top + jnp.log(total), mask=live)
