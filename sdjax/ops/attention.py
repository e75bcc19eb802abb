"""One layer's pool of keys and values, and paged attention over it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.ops import native
from sdjax.ops.backend import COLUMNS, WHOLE, Backend, precision
from sdjax.ops.layout import MASK_BITS, MASKED, Layout

_REFERENCE_BLOCK = 128


class KVPool(struct.PyTreeNode):
    """Slots past the end are padding: writes to them are dropped."""

    data: Array  # [slots, kv heads, 2, head size], in the backend's storage type
    dtype: np.dtype = struct.field(pytree_node=False)
    page_size: int = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)

    def write(
        self, slots: Int[Array, " n"], keys: Float[Array, "n heads size"], values: Float[Array, "n heads size"]
    ) -> "KVPool":
        if self.backend.mesh:
            return self.replace(data=self._each(lambda own, at, kv: own.write(at, *kv).data, slots, (keys, values)))
        # A weight of 0 does not hide a value that is not finite, but the mask hides any key: so the fault goes there.
        finite = jnp.abs(values) <= float(jnp.finfo(self.dtype).max)
        entries = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], axis=2).astype(self.dtype)
        entries = jax.lax.bitcast_convert_type(entries, self.data.dtype)
        return self.replace(data=self.data.at[slots].set(entries, mode="drop"))

    def move(self, source: Int[Array, " n"], destination: Int[Array, " n"]) -> "KVPool":
        if self.backend.mesh:
            return self.replace(data=self._each(lambda own, slots, _: own.move(*slots).data, (source, destination), ()))
        return self.replace(data=self.data.at[destination].set(self.data.at[source].get(mode="clip"), mode="drop"))

    def _each(self, function: Callable[["KVPool", Any, Any], Array], whole: Any, by_head: Any) -> Array:
        """Runs on each device of the mesh, with its own heads of the pool, of `by_head` and of the result."""
        specs: dict[str, Any] = {"in_specs": (COLUMNS, WHOLE, COLUMNS), "out_specs": COLUMNS}
        own = self.replace(backend=self.backend.unsharded)
        return jax.shard_map(function, mesh=self.backend.mesh, check_vma=False, **specs)(own, whole, by_head)


def tile_tokens(backend: Backend, group: int, tokens: int) -> int:
    """How many tokens share a pass over the keys, given `group` query heads to a KV head."""
    if backend.kernels == "pallas":  # Triton wants 16 to 64 rows, in powers of two
        padded_group = 1 << (group - 1).bit_length()
        return max(1, (16 if tokens * padded_group <= 16 else 64) // padded_group)
    return min(tokens, 32 if backend.is_native else 16)


def paged_attention(
    q: Float[Array, "tokens heads size"], pool: KVPool, layout: Layout, tile: int
) -> Float[Array, "tokens heads size"]:
    """Attention of each token over what the layout lets it see. Tokens in no tile come back undefined."""
    backend = pool.backend
    if backend.mesh:
        return pool._each(lambda own, layout, q: paged_attention(q, own, layout, tile), layout, q)
    if backend.is_native:
        kernel = jax.ffi.ffi_call(f"sdjax_attention_{backend.kernels}", jax.ShapeDtypeStruct(q.shape, jnp.float32))
        storage, page_size = native.storage_code(pool.dtype), np.int32(pool.page_size)
        return kernel(q.astype(jnp.float32), pool.data, *layout, storage=storage, page_size=page_size).astype(q.dtype)
    if backend.kernels == "pallas":
        from sdjax.ops import pallas_attention

        data = jax.lax.bitcast_convert_type(pool.data, pool.dtype)
        out = pallas_attention.attention(q.astype(pool.dtype), data, layout, tile, pool.page_size, backend.on_cpu)
        return out.astype(q.dtype)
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
        entries = jax.lax.bitcast_convert_type(pool.data[slots], pool.dtype).astype(q.dtype)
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
