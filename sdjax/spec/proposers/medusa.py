"""Medusa (Cai et al. 2024): from the target's last hidden state, one small head for each further position."""

import dataclasses
import functools
import itertools
import re

import jax
from flax import nnx
from jaxtyping import Array, Float

from sdjax._utils.checks import check_float
from sdjax.models.layers.weights import Linear, WeightSource
from sdjax.models.loading.tensors import Tensors
from sdjax.ops.quant.block_weights import Weight
from sdjax.spec.draft import Draft
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.expansion import Expansion, Reads
from sdjax.spec.proposers.features import BoundHead, DraftVocabulary, Head, LastFeatureProposer
from sdjax.spec.requests import Requests

_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")


@dataclasses.dataclass(frozen=True)
class MedusaConfig:
    hidden_size: int
    outputs: int
    heads: int
    layers: int
    bias: bool
    projection: str = "each"  # or "shared", or "borrowed" from the target
    logit_scale: float = 1.0
    vocabulary: DraftVocabulary | None = None


class _ResidualLayers(nnx.Module):
    def __init__(self, config: MedusaConfig, source: WeightSource) -> None:
        size = config.hidden_size
        layers = [Linear(source / "layers", size, {str(j): size}, config.bias) for j in range(config.layers)]
        self.layers = nnx.List(layers)


class MedusaHeads(Head):
    def __init__(self, config: MedusaConfig, source: WeightSource) -> None:
        size, outputs = config.hidden_size, config.outputs
        super().__init__(source, size, None, outputs if config.projection == "shared" else None, config.vocabulary)
        self.config = config
        heads = range(config.heads)
        self.blocks = nnx.List([_ResidualLayers(config, source / f"blocks.{i}") for i in heads])
        own = heads if config.projection == "each" else ()
        self.lm_heads = nnx.List([Linear(source / "lm_heads", size, {str(i): outputs}) for i in own])

    @property
    def borrows_projection(self) -> bool:
        return self.config.projection == "borrowed"

    def own_name(self, name: str) -> str | None:
        return _rename(name, self.config.projection != "each")


def head_logits(weights: BoundHead, head: int, x: Float[Array, "n hidden"], live: Array | None = None) -> Array:
    """Returns the logits of the token `head` + 2 places after the one whose hidden state is x."""
    own = weights.own
    for layer in own.blocks[head].layers:
        x = x + jax.nn.silu(layer(x, live))
    logits = own.spread(own.lm_heads[head].matrix.apply(x, live)) if own.lm_heads else weights.project(x, live)
    return logits * own.config.logit_scale


@dataclasses.dataclass(frozen=True)
class Medusa(LastFeatureProposer):
    def reads(self, weights: BoundHead, requests: int) -> Reads:
        own = weights.own
        projection = Reads(own.lm_heads[0]) if own.lm_heads else weights.projection_reads(requests)
        return Reads((own.blocks[0], projection.each_level), projection.once)

    def propose(self, weights: BoundHead, state: Array, requests: Requests) -> tuple[Draft, Array]:
        weights = weights.for_requests(requests)
        hidden = requests.rows_of(state)
        live = (~requests.done).sum()
        expansion = Expansion(None, lambda _, depth, __: head_logits(weights, depth, hidden, live), unrolled=True)
        return self.grow(requests, expansion)[0], state


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    return checkpoint.fields.get("model_type") == "medusa" or "medusa_num_heads" in checkpoint.fields


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    fields, target = checkpoint.fields, checkpoint.target
    shared = bool(fields.get("original_lm_head"))
    rename = functools.partial(_rename, shared=shared)
    for name in ("hidden_size", "vocab_size"):
        checkpoint.expect(name, fields.get(name), getattr(target, name))

    def build(tensors: Tensors, source: WeightSource) -> MedusaHeads:
        config = _read_config(checkpoint, tensors, shared)

        def read(name: str, shape: tuple[int, ...]) -> Weight:
            whole = (target.vocab_size, target.hidden_size)
            if config.vocabulary and name.startswith("lm_head") and tensors.shape(name) == whole != shape:
                return tensors.read(name, whole)[config.vocabulary.ids]
            return tensors.read(name, shape)

        return MedusaHeads(config, dataclasses.replace(source, read=read))

    heads = _read_config(checkpoint, checkpoint.tensors(rename, _FILES), shared).heads
    proposer = Medusa(**checkpoint.proposer_settings(heads), layers=(target.num_layers,))
    return Drafter(proposer, checkpoint.loader(build, rename, _FILES))


def _read_config(checkpoint: DrafterCheckpoint, tensors: Tensors, shared: bool) -> MedusaConfig:
    """Returns the heads' sizes. The tensors outrank config.json: the authors' says two heads where there are five."""
    fields, target = checkpoint.fields, checkpoint.target
    original = "medusa_num_heads" in fields

    def count(pattern: str, key: str, default: int) -> int:
        stated = checkpoint.size(key, default)
        return next(i for i in itertools.count() if not tensors.has(pattern.format(i), i < stated))

    heads = count("blocks.{}.layers.0.weight", "medusa_num_heads" if original else "num_heads", 5)
    layers = count("blocks.0.layers.{}.weight", "medusa_num_layers" if original else "num_hidden_layers", 1)
    if not heads:
        raise ValueError("it has no Medusa heads")
    projection = "each" if not shared else "shared" if tensors.has("lm_head.weight", True) else "borrowed"
    outputs = checkpoint.size("truncated_vocab_size", target.vocab_size)
    vocabulary = None
    if outputs != target.vocab_size or tensors.has("token_map", False):
        vocabulary = DraftVocabulary(tensors.read_ids("token_map", outputs), target.vocab_size)
    bias = tensors.has("blocks.0.layers.0.bias", original or bool(fields.get("medusa_fc_bias")))
    scale = check_float("logit_scale", fields.get("logit_scale") or 1, 0, open_below=True)
    kept = None if projection == "borrowed" else vocabulary
    return MedusaConfig(target.hidden_size, outputs, heads, layers, bias, projection, scale, kept)


def _rename(name: str, shared: bool) -> str | None:
    """Returns vLLM's name for a tensor, or None for the target's own, which a whole model with heads on it has."""
    if name.startswith("model.") or (name == "lm_head.weight" and not shared):
        return None
    name = re.sub(r"^medusa_heads?\.", "", name)
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
    name = re.sub(r"^(\d+)\.\d+\.weight$", r"lm_heads.\1.weight", name)
    return "lm_head.weight" if shared and name == "lm_heads.0.weight" else name
