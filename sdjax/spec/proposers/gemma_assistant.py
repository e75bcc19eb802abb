"""Gemma 4's assistant, which vLLM calls "mtp": a few narrow layers that attend to the target's own keys and values.

It has no cache, so there is nothing to fill or to roll back. Every level of a draft stands at the last token's
position, and sees only the text before that token. A node knows its ancestors by its state alone.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.models import DecoderConfig
from sdjax.models.families import complete
from sdjax.models.families.gemma4 import gemma4_layer
from sdjax.models.family import decoder_config, size_of
from sdjax.models.layers.decoder_layer import make_layers, paged_contexts
from sdjax.models.layers.weights import Linear, RMSNorm, WeightSource
from sdjax.models.loading.tensors import Tensors
from sdjax.models.specs import AttentionSpec
from sdjax.ops.norm import Residual
from sdjax.platform.control import map_rows
from sdjax.spec.draft import Draft
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.expansion import Expansion, Level, Reads
from sdjax.spec.proposers.features import BoundHead, DraftVocabulary, Head, LastFeatureProposer
from sdjax.spec.requests import Requests

_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


@dataclasses.dataclass(frozen=True)
class Clusters:
    """The vocabulary in clusters. The small assistants score only the few whose centroids are nearest."""

    tokens: DraftVocabulary  # They stand cluster by cluster.
    count: int
    chosen: int


class AssistantLayers(Head):
    def __init__(
        self, config: DecoderConfig, target: DecoderConfig, clusters: Clusters | None, source: WeightSource
    ) -> None:
        super().__init__(source, target.hidden_size)
        size = config.hidden_size
        self.config = config
        self.clusters = clusters
        self.embedding_scale = target.embedding_scale
        self.pre_projection = Linear(source, 2 * target.hidden_size, {"pre_projection": size})
        self.layers = nnx.List(make_layers(config, source))
        self.norm = RMSNorm(source, "norm", size, config.norm_eps)
        self.post_projection = Linear(source, size, {"post_projection": target.hidden_size})
        self.output = Linear(source, size, {"embed_tokens" if config.tied else "lm_head": config.vocab_size})
        self.centroids = Linear(source, size, {"masked_embedding.centroids": clusters.count}) if clusters else None

    def __call__(self, embedded: Array, feature: Array, requests: Requests, runs: Runs) -> Float[Array, "n size"]:
        """Returns each node's state, from the target's embedding of its token and from its parent's feature."""
        cache = requests.cache
        assert cache is not None
        last = requests.length - 1
        position = last[runs.row]
        no_bits = jnp.zeros((len(embedded), 2), jnp.int32)
        # The runs end where the text does, and nothing is written there.
        batch = TokenBatch(runs, requests.table, last - runs.counts, position, position, position, no_bits, 0, True)
        embedded = embedded * jnp.asarray(self.embedding_scale, self.dtype).astype(embedded.dtype)
        x = self.pre_projection(jnp.concatenate([embedded, feature], axis=1), runs.total)
        stream = Residual.start(x, self.backend)
        for layer, context in zip(self.layers, paged_contexts(self.config, cache, batch), strict=True):
            assert layer.spec.mixer.kv_from is not None
            stream, _ = layer(stream, context, cache.layers[layer.spec.mixer.kv_from])
        return self.norm.after(stream)[1]

    def logits(self, state: Array, live: Array) -> Float[Array, "n vocab"]:
        if self.clusters is None or self.centroids is None:
            return self.output.matrix.apply(state, live)
        members = jnp.asarray(self.clusters.tokens.ids.reshape(self.clusters.count, -1), jnp.int32)
        nearest = jax.lax.top_k(self.centroids.matrix.apply(state, live), self.clusters.chosen)[1]

        def score(state: Array, tokens: Array) -> Array:
            rows = self.output.embed(tokens.reshape(-1)).reshape(*tokens.shape, -1)
            scores = (rows.astype(jnp.float32) * state[:, None].astype(jnp.float32)).sum(2)
            none = jnp.full((len(state), self.config.vocab_size), -jnp.inf)
            return none.at[jnp.arange(len(state))[:, None], tokens].set(scores)

        return map_rows(score, live, state, members[nearest].reshape(len(state), -1))

    @property
    def borrows_projection(self) -> bool:
        return False

    def own_name(self, name: str) -> str | None:
        return None if name == "masked_embedding.token_ordering" else _rename(name, self.config.tied)


@dataclasses.dataclass(frozen=True)
class GemmaAssistant(LastFeatureProposer):
    @property
    def reads_cache(self) -> bool:
        return True

    def reads(self, weights: BoundHead, requests: int) -> Reads:
        own = weights.own
        return Reads((own.pre_projection, own.layers, own.post_projection, own.centroids or own.output))

    def propose(self, weights: BoundHead, state: Array, requests: Requests) -> tuple[Draft, Array]:
        own = weights.own

        def advance(carry: Any, parent: Array, level: Level) -> tuple[Any, Array]:
            runs = level.batch.runs
            feature = own.post_projection(parent, runs.total)
            return carry, own(weights.embed(level.batch.tokens), feature, requests, runs)

        runs = Runs.of((~requests.done).astype(jnp.int32), requests.num_rows)
        root = own(weights.embed(requests.last_token), requests.rows_of(state), requests, runs)
        expansion = Expansion(root, lambda node, depth, live: own.logits(node, live), advance)
        return self.grow(requests, expansion)[0], state


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    return checkpoint.fields.get("model_type") in _TYPES


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    hf, target = complete(checkpoint.fields), checkpoint.target
    checkpoint.expect("backbone_hidden_size", hf.backbone_hidden_size, target.hidden_size)
    checkpoint.expect("vocab_size", hf.text_config.vocab_size, target.vocab_size)
    layers = [_layer(hf.text_config, index, target) for index in range(hf.text_config.num_hidden_layers)]
    config = dataclasses.replace(decoder_config(hf.text_config, layers), tied=hf.tie_word_embeddings)

    def build(tensors: Tensors, source: WeightSource) -> AssistantLayers:
        clusters = None
        if hf.use_ordered_embeddings:
            order = tensors.read_ids("masked_embedding.token_ordering", config.vocab_size)
            count, chosen = size_of(hf, "num_centroids"), size_of(hf, "centroid_intermediate_top_k")
            if config.vocab_size % count or chosen > count:
                raise ValueError(f"it cannot choose {chosen} of {count} equal clusters of {config.vocab_size} tokens")
            clusters = Clusters(DraftVocabulary(order, config.vocab_size), count, chosen)
        return AssistantLayers(config, target, clusters, source)

    proposer = GemmaAssistant(**checkpoint.proposer_settings(), layers=(target.num_layers,))
    return Drafter(proposer, checkpoint.loader(build, lambda name: _rename(name, config.tied)))


def _layer(hf: Any, index: int, target: DecoderConfig) -> Any:
    """Returns a layer's spec. It reads the target's last layer of its own type that has keys and values."""
    slides = hf.layer_types[index] == "sliding_attention"
    mixers = {
        number: layer.mixer
        for number, layer in enumerate(target.layers)
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.value_norm
        if layer.mixer.kv_from is None and (layer.mixer.window is not None) == slides
    }
    if not mixers:
        raise ValueError(f"its {hf.layer_types[index]} layers need a Gemma 4 target that has such layers")
    layer = gemma4_layer(hf, index, max(mixers))
    read = mixers[max(mixers)]
    if layer.attention.head_size != read.head_size:
        raise ValueError(f"its layer {index} has heads of {layer.attention.head_size}, and the target {read.head_size}")
    # As in transformers, it sees one cached token more than the window. A window also counts the token's own place.
    window = min(layer.mixer.window, read.window) + 2 if layer.mixer.window and read.window else None
    return layer.with_mixer(kv_heads=read.kv_heads, window=window)


def _rename(name: str, tied: bool) -> str | None:
    """Returns a tensor's name here, or None for an unused one. Its embedding serves only as its output projection."""
    name = name.removeprefix("model.")
    return None if name == ("lm_head.weight" if tied else "embed_tokens.weight") else name
