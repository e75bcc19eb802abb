"""The loss, the optimiser's step, and acceptance on held-out text: pure functions of a student's parameters."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from sdjax.ops.linear import Matrix
from sdjax.ops.unembedding import capped
from sdjax.train.corpus import Sequences
from sdjax.train.students.base import Params, Predictor, TrainingBatch, ahead, flat

_DEPTH_WEIGHT = 0.7  # of each depth's loss against the one before
_WEIGHT_DECAY = 0.05
_VECTOR_RATE = 0.25  # Adam's, against Muon's
_LONGEST_JUMP = 2048
_COMMON_TOKENS = 3072


class Frozen(NamedTuple):
    """The arrays that the loss reads and that are not trained."""

    embedding: Matrix
    vocabulary: Int[Array, " draft_vocab"]
    head: Float[Array, "draft_vocab hidden"]  # the target's rows for it
    scales: Float[Array, " features"]
    own_head: Array | None = None  # The drafter has these rows in place of the target's.
    constants: Mapping[str, Any] = {}  # These tensors of the drafter are not trained.

    @property
    def drafters_head(self) -> Array:
        return self.head if self.own_head is None else self.own_head


def usual_sizes(states: np.ndarray) -> np.ndarray:
    """Returns each feature's usual size. It is a quantile, since a few tokens' states are thousands of times larger."""
    sizes = np.abs(states.astype(np.float32))
    return np.maximum(np.quantile(sizes, 0.68, axis=0), 1e-2 * np.median(sizes) + 1e-12).astype(np.float32)


def _optimizer() -> optax.GradientTransformation:
    """Returns Muon for matrices, which learns more from each token than Adam, and Adam for vectors."""

    def axes(params: Params) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(1, 0), params)

    parts = {
        "matrix": optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=axes),
        "vector": optax.scale_by_adam(b2=0.99),
    }
    kinds = optax.partition(parts, lambda params: {n: "matrix" if p.ndim == 2 else "vector" for n, p in params.items()})
    return optax.chain(optax.clip_by_global_norm(1.0), kinds)


def optimizer_state(params: Params, step: int = 0, moments: dict[str, Params] | None = None) -> Any:
    """Returns the optimiser's state at this step, with the `moments` that `moments_of` gave, if any."""

    def restore(state: Any) -> Any:
        if not _has_moments(state):
            return state
        state = state._replace(count=jnp.asarray(step, jnp.int32))
        for kind, name in _moment_names(state):
            if moments:
                getattr(state, kind)[name] = jnp.asarray(moments[kind][name])
        return state

    return jax.tree.map(restore, _optimizer().init(params), is_leaf=_has_moments)


def moments_of(state: Any) -> dict[str, Params]:
    """Returns the optimiser's running means by parameter, apart from how optax nests them."""
    moments: dict[str, Params] = {"mu": {}, "nu": {}}
    for part in filter(_has_moments, jax.tree.leaves(state, is_leaf=_has_moments)):
        for kind, name in _moment_names(part):
            moments[kind][name] = getattr(part, kind)[name]
    return moments


@dataclasses.dataclass(frozen=True)
class Learner:
    """The compiled functions that train and evaluate one student."""

    student: Predictor
    layers: tuple[int, ...]  # whose states the sequences hold

    @functools.partial(jax.jit, static_argnums=0)
    def update(
        self, params: Params, state: Any, frozen: Frozen, batch: Sequences, rate: Array, key: Array, columns: Array
    ) -> tuple[Params, Any, Array]:
        """Takes one step of the optimiser. Returns the parameters, its state and the loss."""
        loss, gradients = jax.value_and_grad(self.loss)(params, frozen, batch, key, columns)
        directions, state = _optimizer().update(gradients, state, params)

        def moved(value: Array, direction: Array) -> Array:
            if value.ndim == 1:
                return value - rate * _VECTOR_RATE * direction
            return value - rate * (max(1, value.shape[0] / value.shape[1]) ** 0.5 * direction + _WEIGHT_DECAY * value)

        loss += 0 * optax.tree.norm(gradients)  # It becomes NaN if they are not finite.
        return jax.tree.map(moved, params, directions), state, loss

    @functools.partial(jax.jit, static_argnums=0)
    def loss(self, params: Params, frozen: Frozen, batch: Sequences, key: Array, columns: Array) -> Array:
        """Returns the cross-entropy with the target over `columns` of the draft vocabulary, averaged over depths."""
        head = frozen.drafters_head[columns]
        inputs = self._inputs(frozen, batch)
        inputs = inputs._replace(positions=inputs.positions + _jumps(key, inputs.positions.shape))
        final = self.states_of(batch, [self.student.target.num_layers])
        # The student's logits are linear in its state, so the target's distribution enters only as its mean row.
        targets = jax.nn.softmax(capped(_logits(final, frozen.head[columns]), self.student.target.logit_cap))
        wanted = (targets.astype(head.dtype) @ head).reshape(*final.shape[:2], -1)
        total = jnp.float32(0)
        for depth, state in enumerate(self.student.predict({**params, **frozen.constants}, inputs, thin=True)):
            stride = final.shape[1] // state.shape[1]
            counts = flat(_counted(inputs, batch, depth)[:, ::stride])
            mean_row = flat(ahead(wanted, depth)[:, ::stride])
            losses = jax.nn.logsumexp(_logits(state, head), 1) - (flat(state) * mean_row).sum(1, dtype=jnp.float32)
            total += _DEPTH_WEIGHT**depth * jnp.where(counts, losses, 0).sum() / jnp.maximum(counts.sum(), 1)
        return total / sum(_DEPTH_WEIGHT**depth for depth in range(self.student.depth))

    @functools.partial(jax.jit, static_argnums=0)
    def hits(self, params: Params, frozen: Frozen, batch: Sequences) -> Int[Array, " depths"]:
        """Returns how many greedy chains start in the text, then how many of them are right down to each depth."""
        inputs = self._inputs(frozen, batch)
        right = _counted(inputs, batch, self.student.depth)
        counts = [right.sum()]
        for depth, state in enumerate(self.student.predict({**params, **frozen.constants}, inputs, thin=False)):
            drafted = frozen.vocabulary[_logits(state, frozen.drafters_head).argmax(1)].reshape(right.shape)
            right &= drafted == ahead(batch.tokens, depth + 1)
            counts.append(right.sum())
        return jnp.stack(counts)

    def states_of(self, batch: Sequences, layers: Any) -> Any:
        """Returns the stored states of these layers of the target, side by side."""
        stored = jnp.split(batch.states, len(self.layers), axis=-1)
        parts = [stored[self.layers.index(layer)] for layer in layers]
        return jnp.concatenate(parts, axis=-1).astype(self.student.dtype)

    def _inputs(self, frozen: Frozen, batch: Sequences) -> TrainingBatch:
        dtype = self.student.dtype
        first = (batch.positions == 0).at[:, 0].set(True)
        features = ahead(self.states_of(batch, self.student.feature_layers), -1) / frozen.scales[None, None, :]
        embedded = frozen.embedding.take(flat(batch.tokens)).reshape(*batch.tokens.shape, -1).astype(dtype)
        return TrainingBatch(features.astype(dtype), embedded, batch.positions, jnp.where(first, -1, first.cumsum(1)))


def columns_for(batch: Sequences, vocabulary: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Chooses the part of the draft vocabulary that a step's loss covers, since all of it would cost most of the step.

    It has the batch's own tokens, those with the highest `counts`, and random others.
    """
    common = max(_COMMON_TOKENS, len(counts) // 16)
    priority = rng.random(len(vocabulary))
    priority[np.argsort(-counts[vocabulary], kind="stable")[:common]] = 1
    priority[np.isin(vocabulary, batch.tokens)] = 1
    return np.sort(np.argsort(-priority)[: common + batch.tokens.size]).astype(np.int32)


def _logits(states: Float[Array, "batch n hidden"], head: Array) -> Float[Array, "rows draft_vocab"]:
    return jnp.einsum("nh,vh->nv", flat(states).astype(head.dtype), head, preferred_element_type=jnp.float32)


def _counted(inputs: TrainingBatch, batch: Sequences, depth: int) -> Bool[Array, "batch length"]:
    """Returns where a draft starts whose conversation goes on for `depth` more tokens."""
    within = (jnp.arange(batch.tokens.shape[1]) + depth < batch.tokens.shape[1])[None, :]
    goes_on = (inputs.conversation >= 0) & (ahead(inputs.conversation, depth) == inputs.conversation)
    return batch.learned & within & goes_on


def _jumps(key: Array, shape: tuple[int, ...]) -> Int[Array, "batch length"]:
    """Returns a gap for each sequence's positions, so that short texts teach attention over long distances too."""
    place, size = jax.random.uniform(key, (2, shape[0], 1))
    return jnp.where(jnp.arange(shape[1])[None, :] > place * shape[1], size * _LONGEST_JUMP, 0).astype(jnp.int32)


def _has_moments(state: Any) -> bool:
    return hasattr(state, "mu")


def _moment_names(state: Any) -> list[tuple[str, str]]:
    """Returns the kind and parameter of each moment that one optimiser keeps. The other's have placeholders."""
    means = {kind: getattr(state, kind, {}) for kind in ("mu", "nu")}
    return [(kind, name) for kind in means for name, value in means[kind].items() if isinstance(value, jax.Array)]
