"""IBM's MLPSpeculator (Wertheimer et al. 2024): a state that each draft token updates, with no attention."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from sdjax.models.layers.weights import Linear, RMSNorm, WeightSource
from sdjax.spec.draft import Draft
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.expansion import Expansion, Level, Reads
from sdjax.spec.proposers.features import BoundHead, Head, LastFeatureProposer
from sdjax.spec.requests import Requests

_EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class MLPConfig:
    hidden_size: int
    inner_size: int
    vocab_size: int
    stages: int
    tied: bool = False
    scale_input: bool = False


class MLPStages(Head):
    """The weights of each stage. With tied weights the lists are short, and later stages use their last entry."""

    def __init__(self, config: MLPConfig, source: WeightSource) -> None:
        super().__init__(source, config.hidden_size)
        self.config = config
        inner, vocab = config.inner_size, config.vocab_size
        stages = [str(i) for i in range(config.stages)]
        own, projections = (stages[:1], stages[:2]) if config.tied else (stages, stages)
        self.emb = nnx.List([Linear(source / "emb", inner, {i: vocab}) for i in own])
        inputs = {i: inner if int(i) else config.hidden_size for i in projections}
        self.proj = nnx.List([Linear(source / "proj", size, {i: inner}) for i, size in inputs.items()])
        self.ln = nnx.List([RMSNorm(source / "ln", i, inner, _EPS, bias=True) for i in own])
        self.head = nnx.List([Linear(source / "head", inner, {i: vocab}) for i in own])

    def advance(
        self, stage: int, state: Float[Array, "n size"], tokens: Int[Array, " n"], live: Array | None = None
    ) -> Float[Array, "n inner"]:
        """Returns the next state. Stage 0 takes the target's hidden state and the token that was sampled from it."""
        return self.mix(stage, state, _at(self.emb, stage).embed(tokens), live)

    def mix(self, stage: int, state: Array, embedded: Float[Array, "n inner"], live: Array | None = None) -> Array:
        """As `advance`, for tokens that are embedded already."""
        config = self.config
        if stage == 0 and config.scale_input:
            wide = state.astype(jnp.float32)
            state = (wide * jax.lax.rsqrt(2 * (jnp.mean(wide * wide, -1, keepdims=True) + _EPS))).astype(state.dtype)
        state_weight = 0.5 ** (0.5 / config.stages)
        token_weight = math.sqrt((1 - state_weight**2) * config.inner_size / 2) / state_weight
        mixed = _at(self.proj, stage).matrix.apply(state, live) + token_weight * embedded.astype(jnp.float32)
        return jax.nn.gelu(_at(self.ln, stage)(mixed), approximate=False).astype(state.dtype)

    def logits(self, stage: int, state: Float[Array, "n inner"], live: Array | None = None) -> Float[Array, "n vocab"]:
        return _at(self.head, stage).matrix.apply(state, live)

    @property
    def borrows_projection(self) -> bool:
        return False

    def own_name(self, name: str) -> str | None:
        return _rename(self.config, name)


@dataclasses.dataclass(frozen=True)
class MLPSpeculator(LastFeatureProposer):
    def reads(self, weights: BoundHead, requests: int) -> Reads:
        return Reads((weights.own.proj[-1], weights.own.head[-1]))

    def propose(self, weights: BoundHead, state: Array, requests: Requests) -> tuple[Draft, Array]:
        stages = weights.own
        root = stages.advance(0, requests.rows_of(state), requests.last_token, (~requests.done).sum())

        def advance(carry: None, parent: Array, level: Level) -> tuple[None, Array]:
            return None, stages.advance(level.depth, parent, level.batch.tokens, level.batch.runs.total)

        expansion = Expansion(root, lambda node, depth, live: stages.logits(depth, node, live), advance, unrolled=True)
        return self.grow(requests, expansion)[0], state


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    return checkpoint.fields.get("model_type") == "mlp_speculator"


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    target, size = checkpoint.target, checkpoint.size
    checkpoint.expect("emb_dim", size("emb_dim", 4096), target.hidden_size)
    checkpoint.expect("vocab_size", size("vocab_size", 32000), target.vocab_size)
    flags = (bool(checkpoint.fields.get(name)) for name in ("tie_weights", "scale_input"))
    inner = size("inner_dim", 0, low=0) or target.hidden_size
    config = MLPConfig(target.hidden_size, inner, target.vocab_size, size("n_predict", 3), *flags)
    load = checkpoint.loader(lambda _, source: MLPStages(config, source), functools.partial(_rename, config))
    return Drafter(MLPSpeculator(**checkpoint.proposer_settings(config.stages), layers=(target.num_layers,)), load)


def _rename(config: MLPConfig, name: str) -> str | None:
    """Returns a tensor's name here, or None for the copies of tied weights that a file may hold."""
    name = name.removeprefix("speculator.")
    found = re.match(r"(emb|head|ln|proj)\.(\d+)\.", name)
    if not config.tied or not found:
        return name
    first_copy = 2 if found[1] == "proj" else 1  # The first projection has a shape of its own.
    return None if first_copy <= int(found[2]) < config.stages else name


def _at(layers: nnx.List, stage: int) -> Linear:
    return layers[min(stage, len(layers) - 1)]
