"""The attention sublayer, and its two ways to attend: through the paged cache, or over whole sequences with none."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jaxtyping import Array

from sdjax.cache.batch import TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models.layers import Linear, RMSNorm, Source
from sdjax.models.specs import AttentionSpec
from sdjax.ops.attention import KVPool, paged_attention, tile_tokens
from sdjax.ops.backend import Backend, precision
from sdjax.ops.heads import Heads
from sdjax.ops.layout import MASKED, Layout


class Attend(Protocol):
    """Heads that have only queries read the state that another layer has left."""

    def __call__(self, heads: Heads, state: Any) -> tuple[Array, Any]: ...


class Paged(struct.PyTreeNode):
    """Writes a batch into a layer's pool, and attends over that."""

    slots: Array
    layout: Layout
    tile: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, spec: AttentionSpec, cache: KVCache, pool: KVPool, batch: TokenBatch) -> "Paged":
        group = spec.heads // pool.backend.held_heads(spec.kv_heads)
        tile = tile_tokens(pool.backend, group, spec.head_size, len(batch.tokens))
        batch = batch.replace(table=cache.table_for(pool, batch.table))
        slots = cache.slots(batch.table, batch.runs.row, batch.indices, batch.runs.live)
        return cls(slots, batch.layout(tile, spec.window), tile)

    def __call__(self, heads: Heads, state: KVPool) -> tuple[Array, KVPool]:
        q, pool = state.write(self.slots, heads) if heads.has_keys else (heads.queries(), state)
        return paged_attention(q, pool, self.layout, self.tile), pool


class Whole(struct.PyTreeNode):
    """Attends within sequences of one length. The state that it leaves is their keys and values."""

    length: int = struct.field(pytree_node=False)
    window: int | None = struct.field(pytree_node=False)

    def __call__(self, heads: Heads, state: Any) -> tuple[Array, Any]:
        q, *state = heads.finished() if heads.has_keys else (heads.queries(), *state)
        kv_heads, size = state[0].shape[1:]
        k, v = (x.reshape(-1, self.length, kv_heads, size) for x in state)
        queries = q.reshape(len(k), self.length, kv_heads, -1, size)
        product = functools.partial(jnp.einsum, precision=precision(q.dtype), preferred_element_type=jnp.float32)
        behind = jnp.arange(self.length)[:, None] - jnp.arange(self.length)[None, :]
        seen = (behind >= 0) & (behind < (self.window or self.length))
        scores = jnp.where(seen[None, None, None], product("bthgd,bshd->bhgts", queries, k) * size**-0.5, MASKED)
        out = product("bhgts,bshd->bthgd", jax.nn.softmax(scores).astype(v.dtype), v)
        return out.reshape(q.shape).astype(q.dtype), state


def empty_pool(spec: AttentionSpec, dtype: np.dtype, backend: Backend, paging: Paging) -> KVPool | None:
    """A layer that reads another's keys and values has none."""
    if spec.kv_from is not None:
        return None
    slides = spec.window is not None and paging.window_pages is not None
    pages = paging.window_pages if slides and paging.window_pages else paging.num_pages
    shape = (pages * paging.page_size, backend.held_heads(spec.kv_heads), 2, spec.head_size)
    return KVPool(jnp.zeros(shape, backend.storage_dtype(dtype)), dtype, paging.page_size, backend, slides)


class Attention(nnx.Module):
    def __init__(
        self, spec: AttentionSpec, hidden_size: int, eps: float, source: Source, inputs: int | None = None
    ) -> None:
        self.spec = spec
        self.eps = eps
        has_keys = spec.kv_from is None
        heads = {"q_proj": spec.heads}
        if has_keys:
            heads["k_proj"] = spec.kv_heads
        if has_keys and not spec.keys_as_values:
            heads["v_proj"] = spec.kv_heads
        parts = {name: count * spec.head_size for name, count in heads.items()}
        width = parts["q_proj"]
        self.qkv_proj = Linear(source, inputs or hidden_size, parts, spec.qkv_bias, heads=heads)
        self.gate_proj = Linear(source, hidden_size, {"gate_proj": width}) if spec.gated else None
        self.o_proj = Linear(source, width, {"o_proj": hidden_size}, spec.output_bias, by_inputs=True)
        is_weighted = spec.qk_norm == "weighted"
        self.q_norm = RMSNorm(source, "q_norm", spec.head_size, eps) if is_weighted else None
        self.k_norm = RMSNorm(source, "k_norm", spec.head_size, eps) if is_weighted and has_keys else None

    def __call__(
        self, x: Array, angles: Array, attend: Attend, state: Any, live: Array | None, backend: Backend
    ) -> tuple[Array, Any]:
        """Returns an update of the residual stream, and the new state."""
        out, state = attend(self.project(x, angles, live, backend), state)
        out = out.reshape(len(x), -1)
        if self.gate_proj:
            (gate,) = self.gate_proj.each(x, live)
            out = (out * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)
        return self.o_proj.update(out, live, backend), state

    def project(self, x: Array, angles: Array, live: Array | None, backend: Backend) -> Heads:
        spec = self.spec
        parts = self.qkv_proj.products(x, live, backend)
        biases = self.qkv_proj.biases()
        if spec.keys_as_values:
            parts += parts[1:]
            biases += biases[1:]
        norms = tuple(norm.scales() for norm in (self.q_norm, self.k_norm) if norm is not None)
        if spec.qk_norm == "plain":
            norms = (jnp.ones(spec.head_size, x.dtype),) * 2
        return Heads(parts, biases, norms, angles, self.eps, x.dtype, spec.query_scale, spec.value_norm)
