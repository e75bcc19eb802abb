"""Attention in which every patch sees every other. It is paged attention over one page, so it has the same kernels."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sdjax.ops.attention import KVPool, paged_attention, tile_tokens
from sdjax.ops.backend import Backend
from sdjax.ops.layout import Layout

_REFERENCE_TILE = 256  # The reference copies the keys for each tile, so its tiles should be few.


def attend(
    q: Float[Array, "patches heads size"],
    k: Float[Array, "patches kv_heads size"],
    v: Float[Array, "patches kv_heads size"],
    live: Int[Array, ""],
    backend: Backend,
) -> Float[Array, "patches width"]:
    """Returns each patch's attention over the first `live`, with its heads joined. Later patches' is undefined."""
    count, heads, size = q.shape
    entries = jnp.stack([k, v], axis=2)
    pool = KVPool(entries.view(backend.storage_dtype(entries.dtype)), entries.dtype, count, backend)
    tile = min(count, _REFERENCE_TILE)
    if backend.has_kernel("attention"):
        tile = tile_tokens(backend, heads // k.shape[1], size, count)
    return paged_attention(q, pool, _seeing_all(count, live, tile), tile).reshape(count, -1)


def _seeing_all(count: int, live: Array, tile: int) -> Layout:
    first = jnp.arange(0, count, tile, dtype=jnp.int32)
    tiles = jnp.stack(jnp.broadcast_arrays(0, first, jnp.clip(live - first, 0, tile), live), axis=1)
    return Layout(
        table=jnp.zeros((1, 1), jnp.int32),
        low=jnp.zeros(count, jnp.int32),
        base=jnp.full(count, live, jnp.int32),
        bits=jnp.zeros((count, 2), jnp.int32),
        tiles=tiles,
    )
