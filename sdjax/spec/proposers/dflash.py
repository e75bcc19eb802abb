"""DFlash (Chen et al. 2026): one pass over the last token and a row of mask tokens drafts a whole block.

Each layer's keys and values for the text so far come straight from the target's features.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx

from sdjax._checks import check_int
from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models import DecoderConfig
from sdjax.models.decoder import Block, empty_cache, paged_attends, run_layers
from sdjax.models.layers import Linear, RMSNorm, Source
from sdjax.models.tensors import Tensors
from sdjax.ops.control import once
from sdjax.ops.norm import Residual
from sdjax.spec.draft import Draft
from sdjax.spec.proposer import News
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.expansion import Network
from sdjax.spec.proposers.features import BoundHead, DraftVocabulary, FeatureProposer, Head
from sdjax.spec.requests import Requests

# Settings that would change its arithmetic, and the values that do not.
_NEUTRAL = {
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "sample_from_anchor": False,
}


class DFlashLayers(Head):
    def __init__(
        self,
        config: DecoderConfig,
        source: Source,
        features: int,
        embeds: bool,
        outputs: int | None,
        vocabulary: DraftVocabulary | None,
    ) -> None:
        size = config.hidden_size
        super().__init__(source, size, config.vocab_size if embeds else None, outputs, vocabulary)
        self.config = config
        self.fc = Linear(source, features * size, {"fc": size})
        self.hidden_norm = RMSNorm(source, "hidden_norm", size, config.norm_eps)
        self.layers = nnx.List([Block(config, source / f"layers.{i}") for i in range(config.num_layers)])
        self.norm = RMSNorm(source, "norm", size, config.norm_eps)

    def own_name(self, name: str) -> str | None:
        return _rename(name)


@dataclasses.dataclass(frozen=True)
class DFlash(FeatureProposer):
    """Its state is its cache. The block is always as long as in training, however few of its tokens are drafted."""

    block: int = 16
    mask_token: int = 0
    causal: tuple[bool, ...] = ()  # for each layer; otherwise the block's tokens all see each other

    @property
    def scratch(self) -> int:
        return self.block - 1

    def init(self, weights: BoundHead, paging: Paging) -> KVCache:
        return empty_cache(weights.own.config, weights.own.dtype, weights.own.backend, paging)

    def absorb(self, weights: BoundHead, state: KVCache, requests: Requests, news: News) -> KVCache:
        own, (runs, position) = weights.own, news.committed(requests)
        context = own.hidden_norm(own.fc(news.features_at(runs.row, position), runs.total))
        slots = state.slots(requests.table, runs.row, position, runs.live)
        angles = once(own.config.rope.angles, jnp.where(runs.live, position, 0))
        heads = (layer.self_attn.project(context, angles, runs.total, own.backend) for layer in own.layers)
        return KVCache(tuple(pool.write(slots, each)[1] for pool, each in zip(state.layers, heads, strict=True)))

    def propose(self, weights: BoundHead, state: KVCache, requests: Requests) -> tuple[Draft, KVCache]:
        own, rows, alive = weights.own, requests.num_rows, (~requests.done).astype(jnp.int32)
        runs, last = Runs.of(alive * self.block, rows * self.block), requests.length - 1
        tokens = jnp.where(runs.index == 0, requests.tokens_at(last[:, None])[runs.row, 0], self.mask_token)
        batch = TokenBatch.causal(runs, requests.table, last, tokens)
        batches = {True: batch, False: batch.seeing_whole_runs()}
        kinds = {causal: paged_attends(own.config, own.backend, state, batches[causal]) for causal in set(self.causal)}
        attends = [kinds[causal][index] for index, causal in enumerate(self.causal)]
        angles = once(own.config.rope.angles, batch.positions)
        embedded = Residual.start(weights.embed(tokens), own.backend)
        streams, pools = run_layers(own.layers, embedded, angles, attends, state.layers, runs.total)
        states = streams[-1].total().reshape(rows, self.block, -1)
        drafted = states[:, 1 : 1 + self.depth].reshape(rows * self.depth, -1)
        logits = weights.project(own.norm(drafted), alive.sum() * self.depth).reshape(rows, self.depth, -1)
        return self.grow(requests, Network(None, lambda _, depth, __: logits[:, depth]))[0], KVCache(pools)


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    return "dflash_config" in checkpoint.fields or checkpoint.fields.get("speculators_model_type") == "dflash"


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    config, target, nested = checkpoint.layer_config(), checkpoint.target, checkpoint.fields.get("dflash_config")
    fields = {**checkpoint.fields, **(nested if isinstance(nested, dict) else {})}
    checkpoint.expect("hidden_size", config.hidden_size, target.hidden_size)
    checkpoint.expect("number of target layers", fields.get("num_target_layers"), target.num_layers)
    for name, neutral in _NEUTRAL.items():
        if fields.get(name) not in (None, neutral):
            raise ValueError(f"{name}={fields[name]!r} is not supported")
    if "speculators_model_type" in fields:
        layers = checkpoint.feature_layers("aux_hidden_state_layer_ids", fields.get("aux_hidden_state_layer_ids"))
    else:  # the authors count layers' outputs
        layers = checkpoint.feature_layers("target_layer_ids", fields.get("target_layer_ids"), shift=1)
    block = check_int("block_size", fields.get("block_size", 8 if "speculators_model_type" in fields else 16), 2, 64)
    mask_token = check_int("mask_token_id", fields.get("mask_token_id"), 0, target.vocab_size - 1)
    stated = False if fields.get("sliding_window_non_causal") else fields.get("is_causal")
    causal = tuple(window is not None if stated is None else bool(stated) for window in config.windows)

    def build(tensors: Tensors, source: Source) -> DFlashLayers:
        outputs, vocabulary = checkpoint.vocabulary(tensors)
        embeds, projects = tensors.has("embed_tokens.weight", False), vocabulary or tensors.has("lm_head.weight", False)
        return DFlashLayers(config, source, len(layers), embeds, outputs if projects else None, vocabulary)

    shape = checkpoint.proposer_settings(block - 1, config.max_length)
    proposer = DFlash(**shape, layers=layers, block=block, mask_token=mask_token, causal=causal)
    return Drafter(proposer, checkpoint.loader(build, _rename))


def _rename(name: str) -> str | None:
    return None if name.startswith("verifier_") else name
