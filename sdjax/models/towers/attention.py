"""Attention in which every patch sees every other. It never holds more than a block of its scores."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sdjax.ops.attention import KVPool, paged_attention, tile_tokens
from sdjax.ops.backend import Backend
from sdjax.ops.layout import MASKED, Layout

BLOCK = 512  # Without a GPU's kernel, this many queries share a pass over the keys.


@functools.partial(jax.jit, static_argnames="backend")  # A tower's layers then share one trace.
def attend(
    q: Float[Array, "patches heads size"],
    k: Float[Array, "patches kv_heads size"],
    v: Float[Array, "patches kv_heads size"],
    live: Int[Array, ""],
    backend: Backend,
) -> Float[Array, "patches width"]:
    """Returns each patch's attention over the first `live`, with its heads joined. Later patches' is undefined."""
    result = _over_one_page(q, k, v, live, backend) if backend.like_gpu else _head_by_head(q, k, v, live)
    return result.reshape(len(q), -1)


def _over_one_page(q: Array, k: Array, v: Array, live: Array, backend: Backend) -> Array:
    """Runs the text models' attention, with all the patches as one page that each of them sees."""
    count, heads, size = q.shape
    entries = jnp.stack([k, v], axis=2)
    pool = KVPool(entries.view(backend.storage_dtype(entries.dtype)), entries.dtype, count, backend)
    tile = min(count, BLOCK)
    if backend.has_kernel("attention"):
        tile = tile_tokens(backend, heads // k.shape[1], size, count)
    first = jnp.arange(0, count, tile, dtype=jnp.int32)
    layout = Layout(
        table=jnp.zeros((1, 1), jnp.int32),
        low=jnp.zeros(count, jnp.int32),
        base=jnp.full(count, live, jnp.int32),
        bits=jnp.zeros((count, 2), jnp.int32),
        tiles=jnp.stack(jnp.broadcast_arrays(0, first, jnp.clip(live - first, 0, tile), live), axis=1),
    )
    return paged_attention(q, pool, layout, tile)


def _head_by_head(q: Array, k: Array, v: Array, live: Array) -> Array:
    """Multiplies blocks that stay in a CPU's cache. Its paged kernel takes a query at a time, and twice as long."""
    count, heads, size = q.shape
    block = min(count, BLOCK)
    is_live = jnp.arange(count) < live
    mask = jnp.where(is_live, 0, MASKED)[None, :]
    # Padding may hold NaN, which a weight of 0 would not hide.
    k, v = (jnp.where(is_live[:, None, None], one, 0).repeat(heads // one.shape[1], axis=1) for one in (k, v))

    def attend_head(head: tuple[Array, ...]) -> Array:
        queries, keys, values = head

        def fill(index: Array, result: Array) -> Array:
            start = jnp.minimum(index * block, count - block)
            scores = jax.lax.dynamic_slice_in_dim(queries, start, block) @ keys.T + mask
            weights = jnp.exp(scores - scores.max(1, keepdims=True))
            rows = weights @ values / weights.sum(1, keepdims=True)
            return jax.lax.dynamic_update_slice_in_dim(result, rows, start, 0)

        return jax.lax.fori_loop(0, -(-live // block), fill, jnp.zeros_like(queries))

    by_head = tuple(one.swapaxes(0, 1) for one in (q * size**-0.5, k, v))
    return jax.lax.map(attend_head, by_head).swapaxes(0, 1)
