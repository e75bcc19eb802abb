"""Paged attention over prompts, chains and trees. `Layout` says what each token sees.

One program takes a tile of tokens and one KV head. Its rows are those tokens times the query heads of that KV head, so
they share one pass over the keys. A tile that has more than its share of the step's keys is split between several
programs, and `merge_splits` joins their results (flash decoding: Dao et al. 2023). `share_out` decides that on the
device, from the lengths of the sequences that are there.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Int

from sdjax.ops.attention import FLOAT8, KVPool
from sdjax.ops.dispatch import Backend
from sdjax.ops.layout import Layout
from sdjax.ops.triton import pairs
from sdjax.ops.triton.launch import InPlace, launch
from sdjax.ops.triton.minifloats import from_float8, power_of_two
from sdjax.ops.triton.tilings import attention_tilings, attention_tokens

_PROGRAMS_PER_CORE = 2
_LEAST_KEYS = 64  # A split with fewer would cost more to merge than it saves.
_MERGED_AT_ONCE = 4096  # A program of `merge_splits` holds this many values,
_SPLITS_AT_ONCE = 16  # from this many splits.
_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are kept times this, since a card has only powers of two.
_FAULTY_EXPONENT = tl.constexpr(247)  # A key in float8 has this exponent if it is not finite.


class Shares(NamedTuple):
    """What each program does for one KV head. The splits come first, in order of their tiles."""

    # Each is a tile's four fields, then which of its splits this is, and how many it has. An idle one has no tokens.
    programs: Int[Array, "programs 8"]
    merges: Int[Array, " merges"]  # Each is the first program of a tile that is split, or -1.


def tile_tokens(backend: Backend, group: int, size: int, tokens: int) -> int:
    return attention_tokens(group, size, tokens)


def attention(q: Array, pool: KVPool, layout: Layout, sinks: Array | None, tile: int, backend: Backend) -> Array:
    assert backend.arch
    result_dtype = q.dtype
    if pool.dtype != FLOAT8:  # The kernel widens float8 to the queries' type, and takes any other as it is.
        q = q.astype(pool.dtype)
    _, heads, size = q.shape
    kv_heads = pool.data.shape[1]
    tiling = attention_tilings(tile, heads // kv_heads, size, q.dtype, pool.dtype, backend.arch).of(backend)
    # A group with more heads than a tile has rows takes several programs.
    head_groups = kv_heads * triton.cdiv(heads // kv_heads, tiling.group)
    splits = max(2, _PROGRAMS_PER_CORE * backend.arch.cores // head_groups)
    shares = plan_shares(layout, splits, backend)

    parts = jax.ShapeDtypeStruct((splits, head_groups, tiling.rows, tiling.dims), jnp.float32)
    log_sums = jax.ShapeDtypeStruct(parts.shape[:-1], jnp.float32)
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_GROUPS": head_groups, "SIZE": size}
    sizes |= {"DIMS": tiling.dims, "ROWS": tiling.rows, "GROUP": tiling.group}
    seen = layout.table, layout.low, layout.base, layout.bits
    out, parts, log_sums = launch(
        paged_attention,
        backend,
        (len(shares.programs) * head_groups, 1, 1),
        [q, pool.for_kernels, pool.exponents, sinks, *seen, shares.programs],
        [jax.ShapeDtypeStruct(q.shape, q.dtype), parts, log_sums],
        warps=tiling.warps,
        stages=tiling.stages,
        TABLE_WIDTH=layout.table.shape[1],
        PAGE=pool.page_size,
        BLOCK=tiling.block,
        **sizes,
    )
    at_once = max(1, _MERGED_AT_ONCE // (_SPLITS_AT_ONCE * tiling.dims))
    grid = (head_groups, len(shares.merges), tiling.rows // at_once)
    operands = [parts, log_sums, *shares, out]
    (out,) = launch(
        merge_splits, backend, grid, operands, [InPlace(out)], AT_ONCE=at_once, SPLITS=_SPLITS_AT_ONCE, **sizes
    )
    return out.astype(result_dtype)


def plan_shares(layout: Layout, splits: int, backend: Backend) -> Shares:
    """Deals this many splits to the tiles, by their numbers of keys. XLA keeps one call for all of a step's layers."""
    tiles = len(layout.tiles)
    programs, merges = splits + tiles - 1, min(tiles, splits // 2)
    outputs = [jax.ShapeDtypeStruct((programs, 8), jnp.int32), jax.ShapeDtypeStruct((merges,), jnp.int32)]
    sizes = {"TILES": tiles, "SPLITS": splits, "PROGRAMS": programs, "MERGES": merges, "LEAST_KEYS": _LEAST_KEYS}
    warps = min(max(triton.next_power_of_2(tiles) // 256, 4), 32)
    return Shares(*launch(share_out, backend, (1, 1, 1), [layout.tiles, layout.low], outputs, warps, **sizes))


@triton.jit
def share_out(
    tiles_ptr,
    low_ptr,
    programs_ptr,
    merges_ptr,
    TILES: tl.constexpr,
    SPLITS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    MERGES: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
):
    """Writes the `Shares`. Every reduction names its axis, since jax 0.12 cannot parse one that does not."""
    tile = tl.arange(0, triton.next_power_of_2(TILES))
    count = tl.load(tiles_ptr + 4 * tile + 2, tile < TILES, 0)
    is_live = count > 0
    sequence = tl.load(tiles_ptr + 4 * tile, is_live, 0)
    first = tl.load(tiles_ptr + 4 * tile + 1, is_live, 0)
    end = tl.load(tiles_ptr + 4 * tile + 3, is_live, 0)

    most = tl.cdiv(tl.maximum(end - tl.load(low_ptr + first, is_live, 0), 0), LEAST_KEYS)
    deserved = tl.minimum(most * SPLITS // tl.maximum(tl.sum(most, 0), 1), most)
    splits = tl.where(is_live, tl.maximum(deserved, 1), 0)
    is_split = splits > 1
    as_split, as_whole = tl.where(is_split, splits, 0), tl.where(is_split, 0, splits)
    ends = tl.where(is_split, tl.cumsum(as_split, 0), tl.sum(as_split, 0) + tl.cumsum(as_whole, 0))

    for split in range(tl.max(splits, 0)):
        fields, exists = programs_ptr + 8 * (ends - splits + split), split < splits
        tl.store(fields, sequence, exists)
        tl.store(fields + 1, first, exists)
        tl.store(fields + 2, count, exists)
        tl.store(fields + 3, end, exists)
        tl.store(fields + 4, split, exists)
        tl.store(fields + 5, splits, exists)
    tl.store(merges_ptr + tl.cumsum(is_split.to(tl.int32), 0) - 1, ends - splits, is_split)

    idle = tl.arange(0, triton.next_power_of_2(PROGRAMS))
    tl.store(programs_ptr + 8 * idle + 2, 0, (idle >= tl.sum(splits, 0)) & (idle < PROGRAMS))
    tl.store(merges_ptr + idle, -1, (idle >= tl.sum(is_split.to(tl.int32), 0)) & (idle < MERGES))


@triton.jit
def _rows_of(
    head_group,
    row,
    first,
    count,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
):
    """Returns which of a tile's rows are live, their tokens, and their places among all tokens' heads.

    A row that is not live repeats the tile's first.
    """
    PER_KV_HEAD: tl.constexpr = HEAD_GROUPS // KV_HEADS
    member = head_group % PER_KV_HEAD * GROUP + row % GROUP
    live = (row // GROUP < count) & (member < HEADS // KV_HEADS)
    token = tl.where(live, first + row // GROUP, first)
    head = head_group // PER_KV_HEAD * (HEADS // KV_HEADS) + tl.where(live, member, 0)
    return live, token, (token * HEADS + head).to(tl.int64)


@triton.jit
def paged_attention(
    q_ptr,
    pool_ptr,
    exponents_ptr,
    sinks_ptr,
    table_ptr,
    low_ptr,
    base_ptr,
    bits_ptr,
    programs_ptr,
    out_ptr,
    parts_ptr,
    log_sums_ptr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPABILITY: tl.constexpr,
):
    """Attends with one program of the `Shares`. A whole tile's result goes to `out`, and a split's to `parts`."""
    head_group = tl.program_id(0) % HEAD_GROUPS
    fields = programs_ptr + 8 * (tl.program_id(0) // HEAD_GROUPS)
    sequence, first, count, end = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    split, splits = tl.load(fields + 4), tl.load(fields + 5)
    if count == 0:
        return

    kv_head = head_group // (HEAD_GROUPS // KV_HEADS)
    row, dim = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    live, token, place = _rows_of(head_group, row, first, count, HEADS, KV_HEADS, HEAD_GROUPS, GROUP)
    q = tl.load(q_ptr + place[:, None] * SIZE + dim, dim < SIZE, 0.0)
    low, base = tl.load(low_ptr + token), tl.load(base_ptr + token)
    low_bits, high_bits = tl.load(bits_ptr + 2 * token), tl.load(bits_ptr + 2 * token + 1)

    start = tl.min(low, 0) // BLOCK
    blocks = tl.maximum(tl.cdiv(end, BLOCK) - start, 0)
    weighted = tl.zeros((ROWS, DIMS), tl.float32)
    top = tl.full((ROWS,), -1e30, tl.float32)
    totals = tl.zeros((ROWS, BLOCK), tl.float32)  # To sum them in the loop, the warps would have to meet.
    for block in range(start + split * blocks // splits, start + (split + 1) * blocks // splits):
        index = block * BLOCK + tl.arange(0, BLOCK)
        owned = tl.minimum(index, end - 1)  # Another request's slots may hold NaN.
        page = tl.load(table_ptr + sequence * TABLE_WIDTH + owned // PAGE)
        slot = page.to(tl.int64) * PAGE + owned % PAGE  # A pool can hold more than 2**31 values.
        head = slot[:, None] * KV_HEADS + kv_head
        entry = pool_ptr + head * 2 * SIZE + dim
        keys, values = tl.load(entry, dim < SIZE, 0), tl.load(entry + SIZE, dim < SIZE, 0)
        if exponents_ptr is not None:
            key_scale, value_scale = _scales(exponents_ptr, head, PAGE * KV_HEADS % 2 == 0)
            keys = _widened(keys, key_scale, q.dtype, CAPABILITY)

        node = index[None, :] - base[:, None]
        ancestor = ((tl.where(node < 32, low_bits[:, None], high_bits[:, None]) >> (node & 31)) & 1) == 1
        seen = (index[None, :] >= low[:, None]) & ((node < 0) | ((node < 64) & ancestor))
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * (SIZE**-0.5 * _LOG2_E)
        scores = tl.where(seen, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)[:, None]
        if exponents_ptr is not None:  # By now the values can have the shared memory of the widened keys.
            values = _widened(values, value_scale, q.dtype, CAPABILITY)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay, input_precision="ieee")
        totals = totals * decay + weights
        top = new_top

    total = tl.sum(totals, 1)
    if sinks_ptr is not None:  # Only a tile's first split counts them.
        sinks = tl.load(sinks_ptr + place.to(tl.int32) % HEADS).to(tl.float32) * _LOG2_E
        sinks = tl.where(split == 0, sinks, float("-inf"))
        top_of_all = tl.maximum(top, sinks)
        share = tl.exp2(top - top_of_all)
        weighted *= share[:, None]
        total = total * share + tl.exp2(sinks - top_of_all)
        top = top_of_all
    total = tl.maximum(total, 1e-30)
    weighted /= total[:, None]
    if splits == 1:
        tl.store(out_ptr + place[:, None] * SIZE + dim, weighted, live[:, None] & (dim < SIZE))
    else:
        part = tl.program_id(0) * ROWS + row
        tl.store(parts_ptr + part[:, None] * DIMS + dim, weighted, live[:, None])
        tl.store(log_sums_ptr + part, top + tl.log2(total), live)


@triton.jit
def _scales(exponents_ptr, head, IN_PAIRS: tl.constexpr):
    """Returns the scales of these heads' keys and values.

    Only whole words can be loaded ahead, so it takes two heads' exponents at once if the pool's heads come in pairs.
    """
    if IN_PAIRS:
        both = tl.load(exponents_ptr.to(tl.pointer_type(tl.int32)) + (head >> 1)) >> (head.to(tl.int32) & 1) * 16
    else:
        both = tl.load(exponents_ptr.to(tl.pointer_type(tl.int16)) + head).to(tl.int32)
    key, value = both & 0xFF, (both >> 8) & 0xFF
    return tl.where(key == _FAULTY_EXPONENT, float("nan"), power_of_two(key)), power_of_two(value)


@triton.jit
def _widened(bits, scale, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr):
    """Returns float8 times a power of two."""
    if tl.float32 == DTYPE or CAPABILITY < 80:
        values = (from_float8(bits) * scale).to(DTYPE)
    else:
        values = pairs.scaled_float8(bits, scale, DTYPE, CAPABILITY)
    return values


@triton.jit
def merge_splits(
    parts_ptr,
    log_sums_ptr,
    programs_ptr,
    merges_ptr,
    old_out_ptr,
    out_ptr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    AT_ONCE: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Averages the splits' results for some of a tile's rows, each weighted by its share of the softmax."""
    program = tl.load(merges_ptr + tl.program_id(1))
    if program < 0:
        return

    fields = programs_ptr + 8 * program
    first, count, splits = tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 5)
    row, dim = tl.program_id(2) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, DIMS)[None, :]
    live, _, place = _rows_of(tl.program_id(0), row, first, count, HEADS, KV_HEADS, HEAD_GROUPS, GROUP)
    weighted = tl.zeros((AT_ONCE, DIMS), tl.float32)
    top = tl.full((AT_ONCE,), -1e30, tl.float32)
    total = tl.zeros((AT_ONCE,), tl.float32)
    for done in range(0, splits, SPLITS):
        split = done + tl.arange(0, SPLITS)[None, :]
        part = ((program + split) * HEAD_GROUPS + tl.program_id(0)) * ROWS + row[:, None]
        present = live[:, None] & (split < splits)
        log_sums = tl.load(log_sums_ptr + part, present, -1e30)
        parts = tl.load(parts_ptr + part[:, :, None] * DIMS + dim[None, :, :], present[:, :, None], 0.0)

        new_top = tl.maximum(top, tl.max(log_sums, 1))
        weights, decay = tl.exp2(log_sums - new_top[:, None]), tl.exp2(top - new_top)
        weighted = weighted * decay[:, None] + tl.sum(parts * weights[:, :, None], 1)
        total = total * decay + tl.sum(weights, 1)
        top = new_top
    tl.store(out_ptr + place[:, None] * SIZE + dim, weighted / total[:, None], live[:, None] & (dim < SIZE))
