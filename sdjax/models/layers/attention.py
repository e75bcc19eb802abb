"""The attention sublayer, and its two ways to attend: through the paged cache, or over whole sequences with none."""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jaxtyping import Array

from sdjax.cache.batch import TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models.layers.weights import Linear, RMSNorm, Vector, WeightSource
from sdjax.models.specs import AttentionSpec
from sdjax.ops.attention import FLOAT8, KVPool, paged_attention, tile_tokens, untouched_zeros
from sdjax.ops.backend import Backend
from sdjax.ops.dispatch import precision
from sdjax.ops.heads import Heads
from sdjax.ops.layout import MASKED, Layout


class Attend(Protocol):
    """Returns the heads' attention and the new state. Heads that have only queries read another layer's state."""

    def __call__(self, heads: Heads, state: Any, sinks: Array | None) -> tuple[Array, Any]: ...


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

    def __call__(self, heads: Heads, state: KVPool, sinks: Array | None) -> tuple[Array, KVPool]:
        q, pool = state.write(self.slots, heads) if heads.has_keys else (state.queries(heads), state)
        return paged_attention(q, pool, self.layout, self.tile, sinks), pool


class Whole(struct.PyTreeNode):
    """Attends within the sequences that whole rows hold. The state that it leaves is their keys and values."""

    positions: Array  # These are by row, and count from the start of each token's own sequence.
    window: int | None = struct.field(pytree_node=False)

    def __call__(self, heads: Heads, state: Any, sinks: Array | None) -> tuple[Array, Any]:
        q, *state = heads.finished() if heads.has_keys else (heads.queries(), *state)
        kv_heads, size = state[0].shape[1:]
        length = self.positions.shape[1]
        k, v = (x.reshape(-1, length, kv_heads, size) for x in state)
        queries = q.reshape(len(k), length, kv_heads, -1, size)
        product = functools.partial(jnp.einsum, precision=precision(q.dtype), preferred_element_type=jnp.float32)
        behind = jnp.arange(length)[None, :, None] - jnp.arange(length)[None, None, :]
        seen = (behind >= 0) & (behind <= self.positions[:, :, None]) & (behind < (self.window or length))
        scores = jnp.where(seen[:, None, None], product("bthgd,bshd->bhgts", queries, k) * size**-0.5, MASKED)
        if sinks is not None:
            column = jnp.broadcast_to(sinks.reshape(1, kv_heads, -1, 1, 1), (*scores.shape[:-1], 1))
            scores = jnp.concatenate([scores, column.astype(jnp.float32)], axis=-1)
        out = product("bhgts,bshd->bthgd", jax.nn.softmax(scores)[..., :length].astype(v.dtype), v)
        return out.reshape(q.shape).astype(q.dtype), state


class AttentionView(NamedTuple):
    angles: Array
    attend: Attend


class Attention(nnx.Module):
    """A `Mixer`. Its state is a `KVPool`."""

    name = "self_attn"

    def __init__(
        self, spec: AttentionSpec, hidden_size: int, eps: float, source: WeightSource, inputs: int | None = None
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
        if spec.gate == "q_proj":
            parts["q_proj"] *= 2
        self.qkv_proj = Linear(source, inputs or hidden_size, parts, spec.qkv_bias, heads=heads)
        self.gate_proj = Linear(source, hidden_size, {"gate_proj": width}) if spec.gate == "gate_proj" else None
        self.o_proj = Linear(source, width, {"o_proj": hidden_size}, spec.output_bias, by_inputs=True)
        norm = functools.partial(RMSNorm, source, size=spec.head_size, eps=eps, offset=spec.norm_offset)
        self.q_norm = norm("q_norm") if spec.qk_norm == "weighted" else None
        self.k_norm = norm("k_norm") if spec.qk_norm == "weighted" and has_keys else None
        self.sinks = Vector(source, "sinks", spec.heads, wide=True) if spec.sinks else None

    @staticmethod
    def empty_state(spec: AttentionSpec, dtype: np.dtype, backend: Backend, paging: Paging) -> KVPool | None:
        if spec.kv_from is not None:
            return None
        slides = spec.window is not None and paging.window_pages is not None
        pages = paging.window_pages if slides and paging.window_pages else paging.num_pages
        shape = (pages * paging.page_size, backend.held_heads(spec.kv_heads), 2, spec.head_size)
        dtype = paging.kv_dtype or dtype
        data = untouched_zeros(shape, backend.storage_dtype(dtype), backend)
        exponents = untouched_zeros(shape[:-1], np.dtype(np.uint8), backend) if dtype == FLOAT8 else None
        return KVPool(data, dtype, paging.page_size, backend, slides, exponents)

    @staticmethod
    def paged_view(spec: AttentionSpec, cache: KVCache, state: KVPool, batch: TokenBatch) -> AttentionView:
        angles = spec.rope.shared_angles(batch.rope_positions, spec.head_size)
        if spec.window:
            batch = batch.seeing_whole_images()
        return AttentionView(angles, Paged.of(spec, cache, state, batch))

    @staticmethod
    def whole_view(spec: AttentionSpec, positions: Array) -> AttentionView:
        angles = spec.rope.angles(positions.reshape(-1), spec.head_size)
        return AttentionView(angles, Whole(positions, spec.window))

    def __call__(
        self, x: Array, view: AttentionView, state: Any, live: Array | None, backend: Backend
    ) -> tuple[Array, Any]:
        heads, gate = self.project(x, view.angles, live, backend)
        out, state = view.attend(heads, state, self.sinks() if self.sinks else None)
        out = out.reshape(len(x), -1)
        if gate is not None:
            out = (out * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)
        return self.o_proj.update(out, live, backend), state

    def project(self, x: Array, angles: Array, live: Array | None, backend: Backend) -> tuple[Heads, Array | None]:
        """Returns the unfinished heads, and the output's gate if it has one."""
        spec = self.spec
        parts = list(self.qkv_proj.products(x, live, backend))
        biases = list(self.qkv_proj.biases())
        if spec.keys_as_values:
            parts += parts[1:]
            biases += biases[1:]
        norms = [norm.scales() for norm in (self.q_norm, self.k_norm) if norm is not None]
        if spec.qk_norm == "plain":
            norms = [jnp.ones(spec.head_size, x.dtype)] * 2

        gate = self.gate_proj.each(x, live)[0] if self.gate_proj else None
        if spec.gate == "q_proj":
            parts[0], gate = _queries_and_gates(parts[0], spec.head_size)
            gate = gate.sum(0)
            if biases:
                biases[0], gate_bias = _queries_and_gates(biases[0], spec.head_size)
                gate += gate_bias[None, :]
        if spec.rotary_size:
            for arrays in (parts, biases, norms):
                arrays[:2] = [_pairs_apart(array, spec.rotary_size, spec.head_size) for array in arrays[:2]]
        settings = self.eps, x.dtype, spec.query_scale, spec.value_norm
        return Heads(tuple(parts), tuple(biases), tuple(norms), angles, *settings), gate


def _queries_and_gates(array: Array, head_size: int) -> list[Array]:
    heads = array.reshape(*array.shape[:-1], -1, 2, head_size)
    return [heads[..., half, :].reshape(*array.shape[:-1], -1) for half in range(2)]


def _pairs_apart(array: Array, rotary_size: int, head_size: int) -> Array:
    """Moves each head's turning pairs to dimensions i and i + head_size / 2, where the kernels expect them.

    Queries and keys get the same new order, which changes no score.
    """
    heads = array.reshape(*array.shape[:-1], -1, head_size)
    cuts = [rotary_size // 2, rotary_size, (rotary_size + head_size) // 2]
    first, second, still, also_still = jnp.split(heads, cuts, axis=-1)
    return jnp.concatenate([first, still, second, also_still], axis=-1).reshape(array.shape)
