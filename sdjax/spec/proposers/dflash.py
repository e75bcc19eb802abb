"""DFlash (Chen et al. 2026): one pass over the last token and a row of mask tokens drafts a whole block.

Each layer's keys and values for the text so far come straight from the target's features.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from sdjax._utils.checks import check_float, check_int
from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models import DecoderConfig
from sdjax.models.families import complete
from sdjax.models.layers.decoder_layer import empty_cache, make_layers, paged_contexts, run_layers
from sdjax.models.layers.weights import Linear, RMSNorm, WeightSource
from sdjax.models.loading.tensors import Tensors
from sdjax.ops.norm import Residual
from sdjax.ops.unembedding import Unembedding
from sdjax.spec.draft import MAX_NODES, Draft
from sdjax.spec.proposer import News, per_request_state
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.expansion import Expansion, Reads
from sdjax.spec.proposers.features import BoundHead, DraftVocabulary, FeatureProposer, Head
from sdjax.spec.requests import Requests

# These have a `dflash_config` too, and modules that DFlash lacks.
_OTHER_METHODS = ("Domino", "DSpine", "LiLiCorr", "XPress", "DFlash2Beam", "DFlash2Ricursive")
_UNREAD = ("verifier_", "confidence_head.", "confidence_proj.")  # These are copies of the target's, and DSpark's.
# The first of these keys that a config has names the target's layers. Its shift makes them count layers' inputs.
_LAYER_KEYS = {
    "aux_hidden_state_layer_ids": 0,
    "target_layer_ids": 1,
    "dspark_target_layer_ids": 1,
    "eagle_aux_hidden_state_layer_ids": 0,
}
_MUSE = "muse_glimmer_assistant"
_MUSE_NAMES = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}


class DFlashLayers(Head):
    def __init__(
        self,
        config: DecoderConfig,
        source: WeightSource,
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
        self.layers = nnx.List(make_layers(config, source))
        self.norm = RMSNorm(source, "norm", size, config.norm_eps)

    def own_name(self, name: str) -> str | None:
        return _rename(name)


@dataclasses.dataclass(frozen=True)
class DFlash(FeatureProposer):
    """Drafts with `DFlashLayers`, and its state is their KV cache.

    The paper's "block" is the last token and the masks. It is always as long as in training, however few are drafted.
    """

    block: int = 16
    first_slot: int = 1  # This slot of the block guesses the next token: the first mask's, or the last token's own.
    mask_token: int = 0
    causal: tuple[bool, ...] = ()  # for each layer; otherwise the block's tokens all see each other
    embedding_scale: float = 1.0
    logit_scale: float = 1.0  # These two are its own, whatever the target's are.
    logit_cap: float | None = None

    @property
    def scratch(self) -> int:
        return self.block - 1

    @property
    def logits_per_request(self) -> int:
        # It also holds the logits of every slot. The engine counts on four arrays for each row that is sampled from.
        return self.width + self.depth // 4

    @per_request_state
    def init(self, weights: BoundHead, paging: Paging) -> KVCache:
        return empty_cache(weights.own.config, weights.own.dtype, weights.own.backend, paging)

    def absorb(self, weights: BoundHead, state: KVCache, requests: Requests, news: News) -> KVCache:
        own = weights.own
        runs, position = news.committed(requests)
        features = weights.in_own_type(news).features_at(runs.row, position)
        context = own.hidden_norm(own.fc(features, runs.total))
        slots = state.slots(requests.table, runs.row, position, runs.live)
        position = jnp.where(runs.live, position, 0)
        ropes = [(spec.rope, spec.head_size) for spec in own.config.attention_specs]
        angles = {(rope, size): rope.shared_angles(position, size) for rope, size in dict.fromkeys(ropes)}
        layers = zip(own.layers, ropes, strict=True)
        heads = (layer.mixer.project(context, angles[rope], runs.total, own.backend)[0] for layer, rope in layers)
        pools: Any = state.layers
        return KVCache(tuple(pool.write(slots, one)[1] for pool, one in zip(pools, heads, strict=True)))

    def reads(self, weights: BoundHead, requests: int) -> Reads:
        own = weights.own
        absorbing = own.fc, [layer.mixer.qkv_proj for layer in own.layers]
        return Reads((), once=(absorbing, own.layers, weights.projection_reads(requests)))

    def propose(self, weights: BoundHead, state: KVCache, requests: Requests) -> tuple[Draft, KVCache]:
        weights = weights.for_requests(requests)
        own, rows = weights.own, requests.num_rows
        alive = (~requests.done).astype(jnp.int32)
        runs = Runs.of(alive * self.block, rows * self.block)
        tokens = jnp.where(runs.index == 0, requests.last_token[runs.row], self.mask_token)
        batch = TokenBatch.causal(runs, requests.table, requests.length - 1, tokens)
        batches = {True: batch, False: batch.seeing_whole_runs()}
        kinds = {causal: paged_contexts(own.config, state, batches[causal]) for causal in set(self.causal)}
        contexts = [kinds[causal][index] for index, causal in enumerate(self.causal)]
        embedded = Residual.start(weights.embed(tokens) * self.embedding_scale, own.backend)
        streams, pools = run_layers(own.config, own.layers, embedded, contexts, state.layers)
        states = streams[-1].total().reshape(rows, self.block, -1)
        hidden = own.norm(states[:, : self.first_slot + self.depth])
        guessing = hidden[:, self.first_slot :].reshape(rows * self.depth, -1)
        head = Unembedding.of(own.lm_head.matrix if own.lm_head else weights.head, self.logit_scale, self.logit_cap)
        logits = own.spread(head.apply(guessing, alive.sum() * self.depth))
        expansion = self.expansion(own, requests, hidden, logits.reshape(rows, self.depth, -1))
        return self.grow(requests, expansion)[0], KVCache(pools)

    def expansion(self, own: Any, requests: Requests, hidden: Array, logits: Array) -> Expansion:
        """Returns how drafts grow from each request's states by slot and logits by depth. No parent matters."""
        return Expansion(None, lambda _, depth, __: logits[:, depth])


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    fields = checkpoint.fields
    is_named = fields.get("speculators_model_type") == "dflash" or fields.get("model_type") == _MUSE
    return is_named or "dflash_config" in fields


def block_size(fields: Mapping[str, Any]) -> int:
    return check_int("block_size", fields.get("block_size", 8 if "speculators_model_type" in fields else 16), 2, 64)


def prepare(
    checkpoint: DrafterCheckpoint,
    kind: type[DFlash] = DFlash,
    make_layers: Callable[..., DFlashLayers] = DFlashLayers,
    projector: str | None = None,
) -> Drafter:
    """Sets up DFlash, or a method that extends it with a `kind` of proposer, its layers and its `projector_type`."""
    if checkpoint.fields.get("model_type") == _MUSE:
        checkpoint = dataclasses.replace(checkpoint, fields=_as_qwen3(checkpoint))
    fields = checkpoint.flat_fields
    _refuse_other_methods(checkpoint, projector)
    if "sliding_attention" in (checkpoint.fields.get("layer_types") or ()):  # As in vLLM, no switch is needed.
        checkpoint = dataclasses.replace(checkpoint, fields={**checkpoint.fields, "use_sliding_window": True})
    config, target = checkpoint.layer_config(allows_gemma=True), checkpoint.target
    checkpoint.expect("hidden_size", config.hidden_size, target.hidden_size)
    checkpoint.expect("number of target layers", fields.get("num_target_layers"), target.num_layers)
    checkpoint.expect("target_hidden_size", fields.get("target_hidden_size"), target.hidden_size)
    layers = _feature_layers(checkpoint)
    causal = _causal_layers(config, fields)
    config = _with_stated_windows(config, fields)

    def build(tensors: Tensors, source: WeightSource) -> DFlashLayers:
        if checkpoint.files.has_file("mask_embedding.pt"):
            raise ValueError("a mask_embedding.pt, which replaces the mask token's embedding, is not supported")
        outputs, vocabulary = checkpoint.vocabulary(tensors)
        embeds = tensors.has("embed_tokens.weight", bool(fields.get("has_embed_tokens")))
        projects = vocabulary or tensors.has("lm_head.weight", bool(fields.get("has_own_lm_head")))
        # Some releases of `speculators` say "llama" for layers that have Qwen3's norms.
        qk_norm = "weighted" if tensors.has("layers.0.self_attn.q_norm.weight", config.qk_norm) else None
        own = config.with_layers(layer.with_mixer(qk_norm=qk_norm) for layer in config.layers)
        return make_layers(own, source, len(layers), embeds, outputs if projects else None, vocabulary)

    block = block_size(fields)
    first_slot = 0 if fields.get("sample_from_anchor") else 1
    # `speculators` trains on a copy of the embedding's weights, and the authors on the target's own module.
    is_scaled = target.embedding_holds_scale and "speculators_model_type" not in fields
    usual_scale = target.embedding_scale if is_scaled else config.embedding_scale
    proposer = kind(
        **checkpoint.proposer_settings(min(block - first_slot, MAX_NODES)),
        layers=layers,
        block=block,
        first_slot=first_slot,
        mask_token=check_int("mask_token_id", fields.get("mask_token_id"), 0, target.vocab_size - 1),
        causal=causal,
        embedding_scale=check_float("input_embedding_scale", fields.get("input_embedding_scale") or usual_scale, 0),
        logit_scale=check_float("output_multiplier", fields.get("output_multiplier") or 1, 0) * checkpoint.logit_scale,
        logit_cap=check_float("final_logit_softcapping", fields.get("final_logit_softcapping") or 0, 0) or None,
    )
    return Drafter(proposer, checkpoint.loader(build, _rename))


def _refuse_other_methods(checkpoint: DrafterCheckpoint, projector: str | None) -> None:
    fields = checkpoint.flat_fields
    checkpoint.refuse_unusual({"projector_type": projector, "use_aux_hidden_state": True})
    if fields.get("attention_mode") not in (None, "gqa", "mha"):
        raise ValueError(f"attention_mode={fields['attention_mode']!r} is not supported")
    for name in _OTHER_METHODS:
        if name.lower() in str(fields.get("architectures")).lower():
            raise ValueError(f"{name}, which extends DFlash, is not supported")


def _feature_layers(checkpoint: DrafterCheckpoint) -> tuple[int, ...]:
    """Returns the target's layers whose inputs it reads. The authors count layers' outputs."""
    fields = checkpoint.flat_fields
    for name, shift in _LAYER_KEYS.items():
        if fields.get(name):
            return checkpoint.feature_layers(name, fields[name], shift)
    raise ValueError("config.json must list the target's layers, as target_layer_ids or aux_hidden_state_layer_ids")


def _causal_layers(config: DecoderConfig, fields: Mapping[str, Any]) -> tuple[bool, ...]:
    """Returns whether each layer is causal. Unless the checkpoint says, those with a window are, as in vLLM."""
    stated = fields.get("causal") if fields.get("is_causal") is None else fields["is_causal"]
    if stated is None and fields.get("sliding_window_non_causal"):
        stated = False
    return tuple(window is not None if stated is None else bool(stated) for window in config.windows)


def _with_stated_windows(config: DecoderConfig, fields: Mapping[str, Any]) -> DecoderConfig:
    """Applies `use_swa`, which gives every layer a window if none has one, and `swa_window_size`, their width."""
    all_slide = fields.get("use_swa") and not any(config.windows)
    if not all_slide and fields.get("swa_window_size") is None:
        return config
    window = check_int("swa_window_size", fields.get("swa_window_size") or fields.get("sliding_window"), 1)
    return config.with_layers(
        layer.with_mixer(window=window) if all_slide or layer.mixer.window else layer for layer in config.layers
    )


def _as_qwen3(checkpoint: DrafterCheckpoint) -> dict[str, Any]:
    """Returns Muse Glimmer's fields as Qwen3's. It is not causal, and its window reaches both ways from a token."""
    fields = complete(checkpoint.fields).to_dict()
    return fields | {
        "model_type": "qwen3",
        "vocab_size": checkpoint.target.vocab_size,
        "use_sliding_window": True,
        "sliding_window": check_int("sliding_window", fields["sliding_window"], 1) + 1,
        "causal": False,
    }


def _rename(name: str) -> str | None:
    return None if name.startswith(_UNREAD) else _MUSE_NAMES.get(name, name)
