"""Paged attention over prompts, chains and trees. `Layout` says what each token sees.

One program takes a tile of tokens and one KV head. Its rows are those tokens times the query heads of that KV head, so
they share one pass over the keys. When that leaves cores idle, the keys are split between several programs, and a
second kernel merges their results (flash decoding: Dao et al. 2023).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array

from sdjax.ops.attention import FLOAT8, KVPool
from sdjax.ops.dispatch import Backend
from sdjax.ops.layout import Layout
from sdjax.ops.triton.launch import LEAST_TILE, launch, tile_size
from sdjax.ops.triton.minifloats import from_float8, power_of_two
from sdjax.platform.gpu_specs import GpuArch

_MOST_ROWS = 64
_MOST_ACCUMULATED = 8192  # More values than this no longer fit in a program's registers.
_MOST_SPLITS = 16


class Tiling(NamedTuple):
    rows: int
    group: int  # This many rows belong to each token.
    dims: int  # This is the head size, padded.
    block: int  # This many keys are taken at a time.
    stages: int  # This many blocks are in flight.

    @classmethod
    def choose(cls, tile: int, group: int, size: int, dtype: np.dtype, arch: GpuArch) -> "Tiling":
        """Returns the tiling with the most keys at a time that the GPU's shared memory can hold."""
        dims, group = tile_size(size), min(triton.next_power_of_2(group), _most_rows(size))
        rows = max(LEAST_TILE, tile * group)
        largest = min(64, max(LEAST_TILE, 16384 // (dims * dtype.itemsize)))
        for block, stages in [(largest, 2), (max(LEAST_TILE, largest // 2), 2), (LEAST_TILE, 1)]:
            queries, entries, weights = rows * dims, stages * 2 * block * dims, rows * block
            if (queries + entries) * dtype.itemsize + 4 * (weights + rows) <= arch.shared_bytes:
                return cls(rows, group, dims, block, stages)
        raise ValueError(f"heads of size {size} in {dtype} need more than {arch.shared_bytes} bytes of shared memory")


def tile_tokens(backend: Backend, group: int, size: int, tokens: int) -> int:
    """Returns how many tokens share a program. The smallest tile is a little faster, if it holds them all."""
    group = triton.next_power_of_2(group)
    rows = LEAST_TILE if tokens * group <= LEAST_TILE else _most_rows(size)
    return max(1, rows // group)


def attention(q: Array, pool: KVPool, layout: Layout, tile: int, backend: Backend) -> Array:
    assert backend.arch
    result_dtype = q.dtype
    if pool.dtype != FLOAT8:  # The kernel widens float8 to the queries' type, and takes any other as it is.
        q = q.astype(pool.dtype)
    tokens, heads, size = q.shape
    kv_heads, tiles = pool.data.shape[1], len(layout.tiles)
    tiling = Tiling.choose(tile, heads // kv_heads, size, q.dtype, backend.arch)
    shares = triton.cdiv(heads // kv_heads, tiling.group)  # A group with more heads than a tile has rows is shared out.
    splits = max(1, min(_MOST_SPLITS, 2 * backend.arch.cores // (tiles * kv_heads * shares)))

    whole = jax.ShapeDtypeStruct(q.shape, q.dtype)
    parts = jax.ShapeDtypeStruct((splits, *q.shape), jnp.float32)
    log_sums = jax.ShapeDtypeStruct((splits, tokens, heads), jnp.float32)
    sizes = {"TOKENS": tokens, "HEADS": heads, "SIZE": size, "DIMS": tiling.dims, "SPLITS": splits}
    outputs = launch(
        paged_attention,
        backend,
        (tiles, kv_heads * shares, splits),
        [q, pool.for_kernels, pool.exponents, *layout],
        [whole, None] if splits == 1 else [parts, log_sums],
        stages=tiling.stages,
        KV_HEADS=kv_heads,
        SHARES=shares,
        TABLE_WIDTH=layout.table.shape[1],
        PAGE=pool.page_size,
        ROWS=tiling.rows,
        GROUP=tiling.group,
        BLOCK=tiling.block,
        **sizes,
    )
    if splits > 1:
        most = triton.next_power_of_2(splits)
        at_once = max(1, min(triton.next_power_of_2(heads), 2048 // (most * tiling.dims)))
        grid = (triton.cdiv(tokens * heads, at_once), 1, 1)
        outputs = launch(merge_splits, backend, grid, outputs, [whole], MOST_SPLITS=most, AT_ONCE=at_once, **sizes)
    return outputs[0].astype(result_dtype)


def _most_rows(size: int) -> int:
    return max(LEAST_TILE, min(_MOST_ROWS, _MOST_ACCUMULATED // tile_size(size)))


@triton.jit
def paged_attention(
    q_ptr,
    pool_ptr,
    exponents_ptr,
    table_ptr,
    low_ptr,
    base_ptr,
    bits_ptr,
    tiles_ptr,
    out_ptr,
    log_sums_ptr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARES: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tile = tiles_ptr + 4 * tl.program_id(0)
    sequence, first, count, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    kv_head, share, split = tl.program_id(1) // SHARES, tl.program_id(1) % SHARES, tl.program_id(2)

    # A row that is not live repeats the tile's first, and is not stored.
    row, dim = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    member = share * GROUP + row % GROUP
    live = (row // GROUP < count) & (member < HEADS // KV_HEADS)
    token = tl.where(live, first + row // GROUP, first)
    place = (token * HEADS + kv_head * (HEADS // KV_HEADS) + tl.where(live, member, 0)).to(tl.int64)
    q = tl.load(q_ptr + place[:, None] * SIZE + dim, dim < SIZE, 0.0)
    low, base = tl.load(low_ptr + token), tl.load(base_ptr + token)
    low_bits, high_bits = tl.load(bits_ptr + 2 * token), tl.load(bits_ptr + 2 * token + 1)

    # Every reduction names its axis, since jax 0.12 cannot parse one that does not.
    start, stop = tl.min(low, 0) // BLOCK, tl.cdiv(end, BLOCK)
    blocks = tl.cdiv(tl.maximum(stop - start, 0), SPLITS)
    weighted = tl.zeros((ROWS, DIMS), tl.float32)
    top = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for block in range(start + split * blocks, tl.minimum(start + (split + 1) * blocks, stop)):
        index = block * BLOCK + tl.arange(0, BLOCK)
        owned = tl.minimum(index, end - 1)  # Another request's slots may hold NaN.
        page = tl.load(table_ptr + sequence * TABLE_WIDTH + owned // PAGE)
        slot = page.to(tl.int64) * PAGE + owned % PAGE  # A pool can hold more than 2**31 values.
        entry = pool_ptr + (slot[:, None] * KV_HEADS + kv_head) * 2 * SIZE + dim
        keys, values = tl.load(entry, dim < SIZE, 0), tl.load(entry + SIZE, dim < SIZE, 0)
        if exponents_ptr is not None:
            exponents = exponents_ptr + (slot * KV_HEADS + kv_head) * 2
            keys = (from_float8(keys) * power_of_two(tl.load(exponents))[:, None]).to(q.dtype)
            values = (from_float8(values) * power_of_two(tl.load(exponents + 1))[:, None]).to(q.dtype)

        node = index[None, :] - base[:, None]
        ancestor = ((tl.where(node < 32, low_bits[:, None], high_bits[:, None]) >> (node & 31)) & 1) == 1
        seen = (index[None, :] >= low[:, None]) & ((node < 0) | ((node < 64) & ancestor))
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * SIZE**-0.5

        new_top = tl.maximum(top, tl.max(tl.where(seen, scores, -1e30), 1))
        weights = tl.exp(tl.where(seen, scores - new_top[:, None], -1e30))
        decay = tl.exp(top - new_top)
        weighted = weighted * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        top = new_top

    total = tl.maximum(total, 1e-30)
    place += split * TOKENS * HEADS
    tl.store(out_ptr + place[:, None] * SIZE + dim, weighted / total[:, None], live[:, None] & (dim < SIZE))
    if SPLITS > 1:
        tl.store(log_sums_ptr + place, top + tl.log(total), live)


@triton.jit
def merge_splits(
    parts_ptr,
    log_sums_ptr,
    out_ptr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    """Averages the splits' results for some heads, each weighted by its share of the softmax."""
    head = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)
    split, dim = tl.arange(0, MOST_SPLITS), tl.arange(0, DIMS)
    place = split[None, :] * TOKENS * HEADS + head[:, None]
    present = (split[None, :] < SPLITS) & (head[:, None] < TOKENS * HEADS)

    log_sums = tl.load(log_sums_ptr + place, present, -1e30)
    weights = tl.exp(log_sums - tl.max(log_sums, 1)[:, None])
    inside = present[:, :, None] & (dim[None, None, :] < SIZE)
    parts = tl.load(parts_ptr + place[:, :, None] * SIZE + dim[None, None, :], inside, 0.0)
    merged = tl.sum(parts * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    stored = (head[:, None] < TOKENS * HEADS) & (dim[None, :] < SIZE)
    tl.store(out_ptr + head[:, None] * SIZE + dim[None, :], merged, stored)
