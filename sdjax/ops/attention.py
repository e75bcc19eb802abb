"""One layer's pool of keys and values, and paged attention over it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, UInt8

from sdjax.ops.backend import COLUMNS, WHOLE, Backend, precision
from sdjax.ops.cpu import native
from sdjax.ops.heads import Heads
from sdjax.ops.layout import MASK_BITS, MASKED, Layout

FLOAT8 = jnp.dtype("float8_e4m3fn")
_REFERENCE_BLOCK = 128
_FLOAT8_BINADES = 7  # A head is scaled so that its largest number is 2 ** 7 or more, and less than twice that.


class KVPool(struct.PyTreeNode):
    """Slots past the end are padding: writes to them are dropped."""

    data: Array  # [slots, kv heads, 2, head size], in the backend's storage type
    dtype: np.dtype = struct.field(pytree_node=False)
    page_size: int = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    slides: bool = struct.field(pytree_node=False, default=False)  # Its pages are window pages; see `KVCache`.
    # In float8, each key and each value has a power of two as its scale. These are a float32's bits of its exponent.
    exponents: UInt8[Array, "slots kv_heads 2"] | None = None

    def write(self, slots: Int[Array, " n"], heads: Heads) -> tuple[Float[Array, "n heads size"], "KVPool"]:
        """Finishes the heads, and stores their keys and values. Returns the queries and the new pool."""
        specs = (COLUMNS, WHOLE, heads.partitions()), COLUMNS
        return self.backend.on_each_device(KVPool._write, *specs)(self, slots, heads)

    def queries(self, heads: Heads) -> Float[Array, "n heads size"]:
        """Finishes the heads of a layer that reads this pool, and has no keys of its own."""
        if not self.backend.fixes_order:
            return heads.queries()
        no_heads = jax.tree.map(lambda array: array[:0, :0], self)
        return _rotate_and_write(no_heads, jnp.zeros(heads.angles.shape[1], jnp.int32), heads)[0]

    def move(self, source: Int[Array, " n"], destination: Int[Array, " n"]) -> "KVPool":
        def move(data: Array, source: Array, destination: Array) -> Array:
            return data.at[destination].set(data.at[source].get(mode="clip"), mode="drop")

        move_on_each = self.backend.on_each_device(move, (COLUMNS, WHOLE, WHOLE), COLUMNS)
        return jax.tree.map(lambda array: move_on_each(array, source, destination), self)

    @property
    def values(self) -> Array:
        """The data in its own type. float8 is scaled, to float32."""
        values = jax.lax.bitcast_convert_type(self.data, self.dtype)
        return values if self.exponents is None else values.astype(jnp.float32) * _powers_of_two(self.exponents)

    @property
    def for_kernels(self) -> Array:
        """Triton's kernels take float8 as its bits."""
        return self.data if self.dtype == FLOAT8 else self.values

    def stored(self, values: Array) -> Array:
        """Values of the pool's own type in the backend's storage type."""
        return jax.lax.bitcast_convert_type(values, self.data.dtype)

    def _write(self, slots: Array, heads: Heads) -> tuple[Array, "KVPool"]:
        if self.backend.fixes_order:
            return _rotate_and_write(self, slots, heads)
        # In float8, a value must still fit the type of the queries when it has been rounded up.
        largest = (
            float(jnp.finfo(self.dtype).max) if self.exponents is None else 0.9375 * float(jnp.finfo(heads.dtype).max)
        )
        if self.backend.kernels == "triton":
            from sdjax.ops.triton.rotary import rotate_and_write

            q, data, exponents = rotate_and_write(heads, slots, self.for_kernels, self.exponents, largest, self.backend)
            return q, self.replace(data=self.stored(data), exponents=exponents)
        q, keys, values = heads.finished()
        # A weight of 0 does not hide a value that is not finite, but the mask hides any key: so the fault goes there.
        finite = jnp.abs(values) <= largest
        entries = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], axis=2)
        exponents = None
        if self.exponents is not None:
            entries, exponents = _scaled_for_float8(entries.astype(jnp.float32))
        new = self.replace(data=self.stored(entries.astype(self.dtype)), exponents=exponents)
        return q, jax.tree.map(lambda old, part: old.at[slots].set(part, mode="drop"), self, new)


def move_slots(pools: list[KVPool], source: Int[Array, " n"], destination: Int[Array, " n"]) -> list[KVPool]:
    """`KVPool.move` in each of these pools. No move may overwrite a slot that a later one reads."""
    backend = pools[0].backend
    if not backend.is_native or backend.mesh:
        return [pool.move(source, destination) for pool in pools]
    arrays, structure = jax.tree.flatten(pools)
    aliases = {2 + index: index for index in range(len(arrays))}
    kernel = native.kernel("move_slots", backend.kernels, *arrays, aliases=aliases)
    return jax.tree.unflatten(structure, jax.tree.leaves(kernel(source, destination, *arrays)))


def _rotate_and_write(pool: KVPool, slots: Array, heads: Heads) -> tuple[Array, KVPool]:
    """The CPU's kernel. Where the parts were cut from one product, XLA copies nothing to join them."""
    size = pool.data.shape[-1]
    parts = jnp.concatenate(heads.parts, axis=2).sum(0)
    biases, norms = (jnp.concatenate(arrays) if arrays else jnp.zeros(0) for arrays in (heads.biases, heads.norms))
    query_shape = (len(parts), heads.parts[0].shape[2] // size, size)
    arrays, structure = jax.tree.flatten(pool)
    aliases = {5 + index: 1 + index for index in range(len(arrays))}
    kernel = native.kernel("rotate_and_write", pool.backend.kernels, query_shape, *arrays, aliases=aliases)
    q, *written = kernel(
        *(parts, biases, norms, heads.angles, slots, *arrays),
        storage=native.storage_code(pool.dtype),
        eps=np.float32(heads.eps),
        query_scale=np.float32(heads.query_scale),
        value_norm=heads.value_norm,
    )
    return q, jax.tree.unflatten(structure, written)


def _scaled_for_float8(entries: Float[Array, "n heads 2 size"]) -> tuple[Array, UInt8[Array, "n heads 2"]]:
    """Also returns the scales' exponents. To divide by a power of two is exact, so only float8 itself rounds."""
    largest = (jax.lax.bitcast_convert_type(entries, jnp.int32) >> 23 & 0xFF).max(-1)
    exponents = jnp.clip(largest, _FLOAT8_BINADES + 1, 254) - _FLOAT8_BINADES
    return entries * _powers_of_two(254 - exponents), exponents.astype(jnp.uint8)


def _powers_of_two(exponents: Array) -> Array:
    return jax.lax.bitcast_convert_type(exponents.astype(jnp.int32) << 23, jnp.float32)[..., None]


def tile_tokens(backend: Backend, group: int, size: int, tokens: int) -> int:
    """How many tokens share a pass over the keys, given `group` query heads of this size to a KV head."""
    if backend.kernels == "triton":
        from sdjax.ops.triton import attention

        return attention.tile_tokens(group, size, tokens)
    return min(tokens, 32 if backend.is_native else 16)


def paged_attention(
    q: Float[Array, "tokens heads size"], pool: KVPool, layout: Layout, tile: int
) -> Float[Array, "tokens heads size"]:
    """Attention of each token over what the layout lets it see. Tokens in no tile come back undefined."""
    attend = functools.partial(_on_one_device, tile=tile)
    return pool.backend.on_each_device(attend, (COLUMNS, COLUMNS, WHOLE), COLUMNS)(q, pool, layout)


def _on_one_device(q: Array, pool: KVPool, layout: Layout, tile: int) -> Array:
    backend = pool.backend
    if backend.is_native:
        kernel = native.kernel("attention", backend.kernels, q.shape)
        storage, page_size = native.storage_code(pool.dtype), np.int32(pool.page_size)
        arguments = q.astype(jnp.float32), *layout, *jax.tree.leaves(pool)
        return kernel(*arguments, storage=storage, page_size=page_size).astype(q.dtype)
    if backend.kernels == "triton":
        from sdjax.ops.triton.attention import attention

        narrow = q if pool.dtype == FLOAT8 else q.astype(pool.dtype)
        return attention(narrow, pool.for_kernels, pool.exponents, layout, tile, pool.page_size, backend).astype(
            q.dtype
        )
    return _reference(q, pool, layout, tile)


def _reference(q: Array, pool: KVPool, layout: Layout, tile: int) -> Array:
    """Gathers a block of keys at a time, so that its cost follows the longest sequence and not the table's width."""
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

    def fold(block: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        acc, top, total = carry
        index = block * _REFERENCE_BLOCK + jnp.arange(_REFERENCE_BLOCK)[None, :]
        owned = jnp.clip(index, 0, jnp.maximum(end - 1, 0))  # another request's slots may hold NaN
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
    empty = jnp.zeros(queries.shape, jnp.float32), column + MASKED, column
    acc, _, total = jax.lax.fori_loop(0, -(-end.max() // _REFERENCE_BLOCK), fold, empty)
    out = (acc / jnp.maximum(total, 1e-30)).astype(q.dtype).reshape(*token.shape, heads, size)
    return jnp.zeros_like(q).at[token].set(out, mode="drop")
