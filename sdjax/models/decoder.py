"""One configurable decoder for Llama, Mistral, Qwen2 and Qwen3. Modules nest as Hugging Face's do."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models.config import DecoderConfig
from sdjax.models.layers import Linear, RMSNorm, Source
from sdjax.models.named import NamedWeights
from sdjax.ops.attention import KVPool, paged_attention, tile_tokens
from sdjax.ops.backend import Backend, precision
from sdjax.ops.control import once
from sdjax.ops.heads import Heads
from sdjax.ops.layout import MASKED, Layout
from sdjax.ops.linear import Matrix
from sdjax.ops.norm import Residual


class Attend(Protocol):
    """How a layer attends: through its pool, or over whole sequences with none."""

    def __call__(self, heads: Heads, pool: KVPool | None) -> tuple[Array, KVPool | None]: ...


class _Paged(struct.PyTreeNode):
    slots: Array
    layout: Layout
    tile: int = struct.field(pytree_node=False)

    def __call__(self, heads: Heads, pool: KVPool | None) -> tuple[Array, KVPool | None]:
        assert pool is not None
        q, pool = pool.write(self.slots, heads)
        return paged_attention(q, pool, self.layout, self.tile), pool


class _Whole(struct.PyTreeNode):
    length: int = struct.field(pytree_node=False)
    window: int | None = struct.field(pytree_node=False)

    def __call__(self, heads: Heads, pool: KVPool | None) -> tuple[Array, KVPool | None]:
        q, k, v = heads.finished()
        kv_heads, size = k.shape[1:]
        k, v = (x.reshape(-1, self.length, kv_heads, size) for x in (k, v))
        queries = q.reshape(len(k), self.length, kv_heads, -1, size)
        product = functools.partial(jnp.einsum, precision=precision(q.dtype), preferred_element_type=jnp.float32)
        behind = jnp.arange(self.length)[:, None] - jnp.arange(self.length)[None, :]
        seen = (behind >= 0) & (behind < (self.window or self.length))
        scores = jnp.where(seen[None, None, None], product("bthgd,bshd->bhgts", queries, k) * size**-0.5, MASKED)
        out = product("bhgts,bshd->bthgd", jax.nn.softmax(scores).astype(v.dtype), v)
        return out.reshape(q.shape).astype(q.dtype), None


def paged_attends(config: DecoderConfig, backend: Backend, cache: KVCache, batch: TokenBatch) -> list[Attend]:
    """For each layer: writes the batch into the layer's pool, and attends over that."""
    group = config.heads // backend.held_heads(config.kv_heads)
    tile = tile_tokens(backend, group, config.head_size, len(batch.tokens))
    slots = cache.slots(batch.table, batch.runs.row, batch.indices, batch.runs.live)
    attends = {window: _Paged(slots, batch.layout(tile, window), tile) for window in dict.fromkeys(config.windows)}
    return [attends[window] for window in config.windows]


def empty_cache(config: DecoderConfig, dtype: np.dtype, backend: Backend, paging: Paging) -> KVCache:
    return KVCache.empty(paging, config.num_layers, config.kv_heads, config.head_size, dtype, backend)


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig, source: Source, inputs: int | None = None) -> None:
        config.check_shards(source.backend.shards)
        self.config, size = config, config.head_size
        heads = {"q_proj": config.heads, "k_proj": config.kv_heads, "v_proj": config.kv_heads}
        parts = {name: count * size for name, count in heads.items()}
        self.qkv_proj = Linear(source, inputs or config.hidden_size, parts, config.qkv_bias, heads=heads)
        self.o_proj = Linear(
            source, parts["q_proj"], {"o_proj": config.hidden_size}, config.output_bias, by_inputs=True
        )
        self.q_norm = RMSNorm(source, "q_norm", size, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(source, "k_norm", size, config.norm_eps) if config.qk_norm else None

    def __call__(
        self, x: Array, angles: Array, attend: Attend, pool: KVPool | None, live: Array | None, backend: Backend
    ) -> tuple[Array, KVPool | None]:
        """Returns an update of the residual stream, and the new pool."""
        out, pool = attend(self.project(x, angles, live, backend), pool)
        return self.o_proj.update(out.reshape(len(x), -1), live, backend), pool

    def project(self, x: Array, angles: Array, live: Array | None, backend: Backend) -> Heads:
        norms = tuple(norm.weight[...] for norm in (self.q_norm, self.k_norm) if norm is not None)
        parts, biases = self.qkv_proj.products(x, live, backend), self.qkv_proj.biases()
        return Heads(parts, biases, norms, angles, self.config.norm_eps, x.dtype)


class MLP(nnx.Module):
    def __init__(self, config: DecoderConfig, source: Source) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_up_proj = Linear(source, hidden, {"gate_proj": inner, "up_proj": inner}, config.mlp_bias)
        self.down_proj = Linear(source, inner, {"down_proj": hidden}, config.mlp_bias, by_inputs=True)

    def __call__(self, x: Array, live: Array | None, backend: Backend) -> Array:
        """Returns an update of the residual stream."""
        gate, up = (part.astype(jnp.float32) for part in self.gate_up_proj.each(x, live))
        return self.down_proj.update((jax.nn.silu(gate) * up).astype(x.dtype), live, backend)


class Block(nnx.Module):
    def __init__(self, config: DecoderConfig, source: Source, input_norm: bool = True) -> None:
        size, eps = config.hidden_size, config.norm_eps
        self.input_layernorm = RMSNorm(source, "input_layernorm", size, eps) if input_norm else None
        self.self_attn = Attention(config, source / "self_attn")
        self.post_attention_layernorm = RMSNorm(source, "post_attention_layernorm", size, eps)
        self.mlp = MLP(config, source / "mlp")

    @jax.jit  # so that a model's layers are traced once between them
    def __call__(
        self, stream: Residual, angles: Array, attend: Attend, pool: KVPool | None, live: Array | None
    ) -> tuple[Residual, KVPool | None]:
        x, normed = self.input_layernorm.after(stream) if self.input_layernorm else (stream.total(),) * 2
        attended, pool = self.self_attn(normed, angles, attend, pool, live, stream.backend)
        x, normed = self.post_attention_layernorm.after(Residual(x, attended, stream.backend))
        return Residual(x, self.mlp(normed, live, stream.backend), stream.backend), pool


def run_layers(
    layers: Iterable[Any],
    stream: Residual,
    angles: Array,
    attends: Sequence[Attend],
    pools: Sequence[Any],
    live: Array | None,
) -> tuple[list[Residual], tuple[Any, ...]]:
    """The input and each layer's output, and the pools as the layers leave them."""
    streams, written = [stream], []
    for layer, attend, pool in zip(layers, attends, pools, strict=True):
        stream, pool = layer(stream, angles, attend, pool, live)
        streams.append(stream)
        written.append(pool)
    return streams, tuple(written)


class SharedWeights(NamedTuple):
    """The parts of a target that its drafter may borrow."""

    embedding: Matrix
    head: Matrix


class Decoder(NamedWeights):
    """A causal language model."""

    def __init__(self, config: DecoderConfig, source: Source) -> None:
        super().__init__(source)
        self.config = config
        body = source / "model"
        self.embed_tokens = Linear(body, config.hidden_size, {"embed_tokens": config.vocab_size})
        self.layers = nnx.List([Block(config, body / f"layers.{i}") for i in range(config.num_layers)])
        self.norm = RMSNorm(body, "norm", config.hidden_size, config.norm_eps)
        self.lm_head = None if config.tied else Linear(source, config.hidden_size, {"lm_head": config.vocab_size})

    def __call__(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length vocab"]:
        """Logits for whole sequences, with no cache. Differentiable when loaded with kernels="reference"."""
        batch, length = tokens.shape
        angles = self.config.rope.angles(jnp.tile(jnp.arange(length), batch))
        stream = Residual.start(self._embed(tokens.reshape(-1)), self.backend.reference)
        for layer, window in zip(self.layers, self.config.windows, strict=True):
            stream, _ = layer(stream, angles, _Whole(length, window), None, None)
        return self.logits(self.norm(stream.total())).reshape(batch, length, -1)

    def extend(
        self, cache: KVCache, batch: TokenBatch, feature_layers: Sequence[int] = ()
    ) -> tuple[Float[Array, "size hidden"], Float[Array, "size features"], KVCache]:
        """Adds the batch to the cache. Returns the final hidden states, the features and the new cache.

        The features are the inputs of `feature_layers`, joined; layer `num_layers` is the final hidden state.
        """
        attends = paged_attends(self.config, self.backend, cache, batch)
        angles, live = once(self.config.rope.angles, batch.positions), batch.runs.total
        embedded = Residual.start(self._embed(batch.tokens), self.backend)
        streams, pools = run_layers(self.layers, embedded, angles, attends, cache.layers, live)
        _, hidden = self.norm.after(streams[-1])
        features = [hidden if i == self.config.num_layers else streams[i].total() for i in feature_layers]
        return hidden, jnp.concatenate([hidden[:, :0], *features], axis=1), KVCache(pools)

    def logits(self, hidden: Float[Array, "rows hidden"], live: Array | None = None) -> Float[Array, "rows vocab"]:
        """In float32. Rows from `live` on are padding."""
        return self.head.apply(hidden, live)

    @property
    def head(self) -> Matrix:
        return (self.lm_head or self.embed_tokens).matrix

    @property
    def shared(self) -> SharedWeights:
        return SharedWeights(self.embed_tokens.matrix, self.head)

    def make_cache(self, paging: Paging) -> KVCache:
        return empty_cache(self.config, self.dtype, self.backend, paging)

    def own_name(self, name: str) -> str:
        return "model.embed_tokens.weight" if name == "lm_head.weight" and self.config.tied else name

    def _prefix(self, path: tuple[object, ...]) -> str:
        return "" if path == ("lm_head",) else "model." + super()._prefix(path)

    def _embed(self, tokens: Array) -> Array:
        return self.embed_tokens.embed(tokens).astype(self.activation_dtype)
