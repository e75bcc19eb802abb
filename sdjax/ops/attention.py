"""One layer's pool of keys and values, and paged attention over it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, UInt8

from sdjax.ops.dispatch import AXIS, COLUMNS, WHOLE, Backend, operation, precision
from sdjax.ops.heads import Heads
from sdjax.ops.layout import MASK_BITS, MASKED, Layout

FLOAT8 = jnp.dtype("float8_e4m3fn")
_KEYS_AT_ONCE = 128
_FLOAT8_BINADES = 7  # A head is scaled so that its largest number is 2 ** 7 or more, and less than twice that.


class KVPool(struct.PyTreeNode):
    """One layer's keys and values. Slots past the end are padding, and writes to them are dropped."""

    data: Array  # [slots, kv heads, 2, head size], in the backend's storage type
    dtype: np.dtype = struct.field(pytree_node=False)
    page_size: int = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    slides: bool = struct.field(pytree_node=False, default=False)  # Its pages are window pages; see `KVCache`.
    # In float8, each key and each value has a power of two as its scale. These are a float32's bits of its exponent.
    exponents: UInt8[Array, "slots kv_heads 2"] | None = None

    def write(self, slots: Int[Array, " n"], heads: Heads) -> tuple[Float[Array, "n heads size"], "KVPool"]:
        """Finishes the heads, and stores their keys and values. Returns the queries and the new pool."""
        own = functools.partial(rotate_and_write, backend=self.backend)
        return self.backend.on_each_device(own, (COLUMNS, WHOLE, heads.partitions()), COLUMNS)(self, slots, heads)

    def queries(self, heads: Heads) -> Float[Array, "n heads size"]:
        """Finishes the heads of a layer that reads this pool, and has no keys of its own."""
        return rotate_queries(self, heads, self.backend)

    @property
    def values(self) -> Array:
        """The keys and values in their own type. float8 is scaled, to float32."""
        values = jax.lax.bitcast_convert_type(self.data, self.dtype)
        return values if self.exponents is None else values.astype(jnp.float32) * _powers_of_two(self.exponents)

    @property
    def for_kernels(self) -> Array:
        """The data as Triton's kernels take it: in its own type, but float8 as its bits."""
        return self.data if self.dtype == FLOAT8 else self.values

    def stored(self, values: Array) -> Array:
        """Returns values of the pool's own type in the backend's storage type."""
        return jax.lax.bitcast_convert_type(values, self.data.dtype)

    def largest_value(self, query_dtype: np.dtype) -> float:
        """Returns the size above which a value is a fault. Rounded up to float8, it must fit the queries' type."""
        if self.exponents is None:
            return float(jnp.finfo(self.dtype).max)
        return 0.9375 * float(jnp.finfo(query_dtype).max)


class PathMoves(NamedTuple):
    """The moves that bring accepted paths into line: each row's entry root + path[d] goes to root + d, up to its depth.

    They are also listed slot by slot, for a kernel that does not walk the paths. No move overwrites a slot that a later
    one reads.
    """

    table: Int[Array, "rows pages"]
    root: Int[Array, " rows"]
    path: Int[Array, "rows nodes"]
    depth: Int[Array, " rows"]
    source: Int[Array, " moves"]
    destination: Int[Array, " moves"]


@operation
def untouched_zeros(shape: tuple[int, ...], dtype: np.dtype, backend: Backend) -> Array:
    """Returns zeros for a pool. With the CPU's kernel they take memory, and time, only as they are written."""
    return jnp.zeros(shape, dtype)


@operation
def rotate_and_write(pool: KVPool, slots: Array, heads: Heads, backend: Backend) -> tuple[Array, KVPool]:
    """Does `KVPool.write` for one device's heads."""
    q, keys, values = heads.finished()
    # A weight of 0 does not hide a value that is not finite, but the mask hides any key: so the fault goes there.
    finite = jnp.abs(values) <= pool.largest_value(heads.dtype)
    entries = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], axis=2)
    exponents = None
    if pool.exponents is not None:
        entries, exponents = _scaled_for_float8(entries.astype(jnp.float32))
    new = pool.replace(data=pool.stored(entries.astype(pool.dtype)), exponents=exponents)
    return q, jax.tree.map(lambda old, part: old.at[slots].set(part, mode="drop"), pool, new)


@operation
def rotate_queries(pool: KVPool, heads: Heads, backend: Backend) -> Array:
    """Returns the finished queries of heads that have no keys."""
    return heads.queries()


@operation
def keep_paths(pools: list[KVPool], moves: PathMoves, backend: Backend) -> list[KVPool]:
    """Makes the moves in each of these pools, which have one shape."""

    def move(data: Array, source: Array, destination: Array) -> Array:
        return data.at[destination].set(data.at[source].get(mode="clip"), mode="drop")

    move_on_each = backend.on_each_device(move, (COLUMNS, WHOLE, WHOLE), COLUMNS)
    return jax.tree.map(lambda array: move_on_each(array, moves.source, moves.destination), pools)


@operation
def tile_tokens(backend: Backend, group: int, size: int, tokens: int) -> int:
    """Returns how many tokens share a pass over the keys, given `group` query heads of this size to a KV head."""
    return min(tokens, 16)


def _scaled_for_float8(entries: Float[Array, "n heads 2 size"]) -> tuple[Array, UInt8[Array, "n heads 2"]]:
    """Returns the entries divided by their scales, and the scales' exponents.

    To divide by a power of two is exact, so only float8 itself rounds.
    """
    largest = (jax.lax.bitcast_convert_type(entries, jnp.int32) >> 23 & 0xFF).max(-1)
    exponents = jnp.clip(largest, _FLOAT8_BINADES + 1, 254) - _FLOAT8_BINADES
    return entries * _powers_of_two(254 - exponents), exponents.astype(jnp.uint8)


def _powers_of_two(exponents: Array) -> Array:
    return jax.lax.bitcast_convert_type(exponents.astype(jnp.int32) << 23, jnp.float32)[..., None]


def paged_attention(
    q: Float[Array, "tokens heads size"],
    pool: KVPool,
    layout: Layout,
    tile: int,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "tokens heads size"]:
    """Returns each token's attention over what the layout lets it see. Tokens in no tile are undefined.

    A head's sink is one more score in its softmax, which is not scaled and has no value.
    """
    attend = functools.partial(attention, tile=tile, backend=pool.backend)
    given = COLUMNS, COLUMNS, WHOLE, PartitionSpec(AXIS)
    return pool.backend.on_each_device(attend, given, COLUMNS)(q, pool, layout, sinks)


@operation
def attention(q: Array, pool: KVPool, layout: Layout, sinks: Array | None, tile: int, backend: Backend) -> Array:
    """Does `paged_attention` for one device's heads.

    The reference gathers a chunk of keys at a time, so its cost follows the longest sequence and not the table's width.
    """
    tokens, heads, size = q.shape
    kv_heads = pool.data.shape[1]
    sequence, first, count, end = (column[:, None] for column in layout.tiles.T)
    local = jnp.arange(tile)[None, :]
    token = jnp.where(local < count, first + local, tokens)
    queries = q.at[token].get(mode="clip").reshape(*token.shape, kv_heads, heads // kv_heads, size)
    low, base, low_bits, high_bits = (
        field.at[token].get(mode="clip")[..., None] for field in (layout.low, layout.base, *layout.bits.T)
    )

    def product(subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a, b, precision=precision(q.dtype), preferred_element_type=jnp.float32)

    def fold(chunk: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        acc, top, total = carry
        index = chunk * _KEYS_AT_ONCE + jnp.arange(_KEYS_AT_ONCE)[None, :]
        owned = jnp.clip(index, 0, jnp.maximum(end - 1, 0))  # Another request's slots may hold NaN.
        slots = layout.table[sequence, owned // pool.page_size] * pool.page_size + owned % pool.page_size
        entries = jax.tree.map(lambda array: array[slots], pool).values.astype(q.dtype)
        node = index[:, None, :] - base
        ancestor = (jnp.where(node < 32, low_bits, high_bits) >> (node & 31)) & 1 == 1
        seen = ((index[:, None, :] >= low) & ((node < 0) | ((node < MASK_BITS) & ancestor)))[:, :, None, None, :]
        scores = jnp.where(seen, product("nthgd,nshd->nthgs", queries, entries[..., 0, :]) * size**-0.5, MASKED)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, decay = jnp.where(seen, jnp.exp(scores - new_top), 0.0), jnp.exp(top - new_top)
        acc = acc * decay + product("nthgs,nshd->nthgd", weights.astype(q.dtype), entries[..., 1, :])
        return acc, new_top, total * decay + weights.sum(-1, keepdims=True)

    column = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    top, total = column + MASKED, column
    if sinks is not None:
        top, total = column + sinks.reshape(1, 1, kv_heads, -1, 1), column + 1
    empty = jnp.zeros(queries.shape, jnp.float32), top, total
    acc, _, total = jax.lax.fori_loop(0, -(-end.max() // _KEYS_AT_ONCE), fold, empty)
    out = (acc / jnp.maximum(total, 1e-30)).astype(q.dtype).reshape(*token.shape, heads, size)
    return jnp.zeros_like(q).at[token].set(out, mode="drop")
