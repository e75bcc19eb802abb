"""EAGLE (Li et al. 2024): a decoder layer that predicts the target's next hidden state, and feeds on its own.

Slot t of its cache is made from the feature of position t - 1 and token t, so a page depends only on its own prefix.
Slot 0 has no feature, and nothing attends to it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx, struct
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import NO_ROW, TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models import DecoderConfig
from sdjax.models.layers.decoder_layer import (
    DecoderLayer,
    LayerContext,
    empty_cache,
    make_layers,
    paged_contexts,
    run_layers,
)
from sdjax.models.layers.weights import Linear, WeightSource
from sdjax.models.loading.tensors import Tensors
from sdjax.ops.attention import KVPool
from sdjax.ops.norm import Residual
from sdjax.spec.draft import Draft
from sdjax.spec.proposer import News, per_request_state
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.expansion import Expansion, Level, Reads
from sdjax.spec.proposers.features import BoundHead, FeatureProposer, Head
from sdjax.spec.requests import Requests


class EagleHead(Head):
    """The base of the weights that `Eagle` drafts with. Calling one on a token and a state gives the next state."""

    def fuse(self, features: Array, live: Array | None) -> Array:
        """Turns the target's features into a state."""
        return features

    @property
    def fusing_modules(self) -> list[Any]:
        """The large modules that only `fuse` uses."""
        return []

    def readout(self, state: Array) -> Array:
        """Returns what goes to the output projection."""
        return state


class EagleLayers(EagleHead):
    def __init__(self, config: DecoderConfig, source: WeightSource, bias: bool, embeds: bool, projects: bool) -> None:
        size, vocab = config.hidden_size, config.vocab_size
        super().__init__(source, size, vocab if embeds else None, vocab if projects else None)
        self.config, self.feature_size = config, size
        self.fc = Linear(source, 2 * size, {"fc": size}, bias)
        later = make_layers(config, source, first=1)
        self.layers = nnx.List([DecoderLayer(config.layers[0], size, source / "layers.0", input_norm=False), *later])

    def __call__(
        self, embedded: Array, state: Array, contexts: Sequence[LayerContext], pools: Sequence[Any]
    ) -> tuple[Array, tuple[KVPool, ...]]:
        x = self.fc(jnp.concatenate([embedded, state], axis=1), contexts[0].live)
        streams, written = run_layers(self.config, self.layers, Residual.start(x, self.backend), contexts, pools)
        return streams[-1].total(), written

    def own_name(self, name: str) -> str | None:
        return _rename(name)


class State(struct.PyTreeNode):
    cache: KVCache
    absorbed: Int[Array, " rows"]  # how many of the request's slots are filled
    hidden: Float[Array, "rows hidden"]  # the state of the last of them
    # A step's first slot needs the feature before it: the request's own last one, or that which ends a shared page.
    last_feature: Float[Array, "rows features"]
    page_feature: Float[Array, "pages features"]


@dataclasses.dataclass(frozen=True)
class Eagle(FeatureProposer):
    """Drafts with an `EagleHead`, which has a KV cache of its own."""

    logit_scale: float = 1.0

    @property
    def scratch(self) -> int:
        return self.expanded_nodes

    @per_request_state
    def init(self, weights: BoundHead, paging: Paging) -> State:
        own, dtype = weights.own, weights.own.activation_dtype
        return State(
            empty_cache(own.config, own.dtype, own.backend, paging),
            jnp.zeros(paging.rows, jnp.int32),
            jnp.zeros((paging.rows, own.hidden_size), dtype),
            jnp.zeros((paging.rows, own.feature_size), dtype),
            jnp.zeros((paging.num_pages, own.feature_size), dtype),
        )

    def reset(self, state: State, row: Array, cached: Array) -> State:
        return state.replace(absorbed=state.absorbed.at[row].set(cached))

    def absorb(self, weights: BoundHead, state: State, requests: Requests, news: News) -> State:
        news = weights.in_own_type(news)
        step = news.accepted.step
        page_size = state.cache.page_size
        each = jnp.arange(requests.num_rows)
        seen, position = news.committed(requests)
        page = requests.table.at[seen.row, position // page_size].get(mode="clip")
        ended = jnp.where(seen.live & (position % page_size == page_size - 1), page, NO_ROW)
        page_feature = state.page_feature.at[ended].set(news.features_at(seen.row, position), mode="drop")

        # Find the feature of the position before each request's first in this step.
        shared = page_feature[requests.table.at[each, (step.start - 1) // page_size].get(mode="clip")]
        before = jnp.where((step.start % page_size == 0)[:, None], shared, requests.rows_of(state.last_feature))
        before = jnp.where((step.start == 0)[:, None], 0, before)

        start = requests.rows_of(state.absorbed)
        runs = news.unabsorbed(requests, start)
        slot = start[runs.row] + runs.index
        first = (slot == step.start[runs.row])[:, None]
        features = jnp.where(first, before[runs.row], news.features_at(runs.row, slot - 1))
        batch = TokenBatch.causal(runs, requests.table, start, requests.tokens.at[runs.row, slot].get(mode="clip"))
        cache, hidden = _extend(weights, state.cache, weights.own.fuse(features, runs.total), batch)

        row, filled = (jnp.where(count > 0, requests.row, NO_ROW) for count in (seen.counts, runs.counts))
        return State(
            cache,
            state.absorbed.at[filled].set(start + runs.counts, mode="drop"),
            state.hidden.at[filled].set(hidden[runs.first + runs.counts - 1], mode="drop"),
            state.last_feature.at[row].set(news.features_at(each, requests.computed - 1), mode="drop"),
            page_feature,
        )

    def reads(self, weights: BoundHead, requests: int) -> Reads:
        projection, fusing = weights.projection_reads(requests), weights.own.fusing_modules
        layers = [module for module in weights.own.without_tables() if module not in fusing]
        return Reads((layers, projection.each_level), (fusing, projection.once))

    def propose(self, weights: BoundHead, state: State, requests: Requests) -> tuple[Draft, State]:
        weights = weights.for_requests(requests)

        def logits(hidden: Array, depth: Array, live: Array) -> Array:
            return weights.project(weights.own.readout(hidden), live) * self.logit_scale

        def advance(cache: KVCache, parent: Array, level: Level) -> tuple[KVCache, Array]:
            return _extend(weights, cache, parent, level.batch)

        absorbed, root = requests.rows_of((state.absorbed, state.hidden))
        expansion = Expansion(root, logits, advance, state.cache)
        draft, cache = self.grow(requests, expansion, ready=absorbed == requests.length)
        return draft, state.replace(cache=cache)


def _extend(weights: BoundHead, cache: KVCache, state: Array, batch: TokenBatch) -> tuple[KVCache, Array]:
    own = weights.own
    contexts = paged_contexts(own.config, cache, batch.replace(first_seen=1))
    hidden, pools = own(weights.embed(batch.tokens), state, contexts, cache.layers)
    return KVCache(pools), hidden


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    """Returns whether it is EAGLE's. The authors' config.json is that of an ordinary model with one layer."""
    fields = checkpoint.fields
    if fields.get("model_type") == "eagle" or "eagle" in str(fields.get("architectures")).lower():
        return True
    return fields.get("num_hidden_layers") == 1 and checkpoint.tensors(_rename).has("fc.weight", False)


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    config, target = checkpoint.layer_config(), checkpoint.target
    checkpoint.expect("hidden_size", config.hidden_size, target.hidden_size)

    def build(tensors: Tensors, source: WeightSource) -> EagleLayers:
        bias = tensors.has("fc.bias", bool(checkpoint.fields.get("bias", True)))
        embeds = tensors.has("embed_tokens.weight", False)
        projects = tensors.has("lm_head.weight", False)
        return EagleLayers(config, source, bias, embeds, projects)

    proposer = Eagle(**checkpoint.proposer_settings(), layers=(target.num_layers,), logit_scale=checkpoint.logit_scale)
    return Drafter(proposer, checkpoint.loader(build, _rename))


def _rename(name: str) -> str:
    return name.removeprefix("model.")
