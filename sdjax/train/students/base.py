"""A student is a drafter in training. It runs the modules that later draft, so the two cannot drift apart.

No student learns a matrix as large as the vocabulary. It learns a state that the target's own output projection turns
into logits, which takes far less data, and what it has learned is folded into the published layout on saving.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sdjax.models import DecoderConfig
from sdjax.models.layers.weights import WeightSource
from sdjax.ops.backend import Backend
from sdjax.ops.linear import DenseMatrix, Matrix

Params = dict[str, Any]

_MAX_STRIDE = 8


class TrainingBatch(NamedTuple):
    """A student's inputs: what a drafter knows when each token is the last of a request."""

    features: Float[Array, "batch length features"]  # of the token before it, each divided by its usual size
    embedded: Float[Array, "batch length hidden"]  # the target's embedding of the token
    positions: Int[Array, "batch length"]
    conversation: Int[Array, "batch length"]  # -1 for a first token, which has no features


class Sample(NamedTuple):
    """A little of the data and of the target, from which a student chooses its first parameters."""

    hidden_scales: np.ndarray  # This is the usual size of each value of the target's final hidden state.
    features: np.ndarray  # These are of some tokens of the text, and scaled as in a `TrainingBatch`.
    embedded: np.ndarray  # These are the same tokens' embeddings.
    embedding: np.ndarray  # These two are the target's rows for the draft vocabulary.
    head: np.ndarray


class Borrowed(NamedTuple):
    """What a student needs of its target to be saved."""

    name: str
    embedding: Callable[[], np.ndarray]
    head: Callable[[], np.ndarray]
    vocabulary: np.ndarray  # the ids that were learned, in order
    scales: np.ndarray  # what the features were divided by


@dataclasses.dataclass(frozen=True)
class Predictor(abc.ABC):
    """All that the loss needs of a drafter."""

    target: DecoderConfig
    depth: int
    backend: Backend

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return (self.target.num_layers,)

    @property
    def dtype(self) -> np.dtype:
        """The type of the arithmetic. The parameters are float32."""
        return jnp.dtype("float32" if self.backend.on_cpu else "bfloat16")

    @abc.abstractmethod
    def predict(self, params: Params, inputs: TrainingBatch, thin: bool) -> list[Float[Array, "batch n hidden"]]:
        """Returns each depth's states for the target's projection. With `thin`, of only every 2nd, 4th... token."""

    def source(self, params: Params) -> WeightSource:
        return _Traced(lambda name, shape: params[name], self.dtype, self.backend)


class Student(Predictor):
    """A kind of drafter that can be trained from nothing and saved."""

    @property
    def usual_vocab_size(self) -> int:
        return min(self.target.vocab_size, max(4096, self.target.vocab_size // 6))

    def input_scales(self, usual: np.ndarray) -> np.ndarray:
        """Returns what each feature is divided by, given its usual size. `publish` has to fold that in."""
        return usual

    @abc.abstractmethod
    def init(self, rng: np.random.Generator, sample: Sample) -> Params: ...

    @abc.abstractmethod
    def publish(self, params: Params, borrowed: Borrowed) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns config.json and the tensors, in the layout that other engines read."""

    def random(self, build: Callable[[WeightSource], Any], rng: np.random.Generator) -> Params:
        """Returns whatever `build` reads: matrices that keep their input's scale, norms of one and biases of zero."""
        params: Params = {}

        def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
            vector = np.full(shape[:1], name.endswith("weight"))
            params[name] = (rng.normal(0, shape[1] ** -0.5, shape) if shape[1:] else vector).astype(np.float32)
            return params[name]

        build(_Traced(read, self.dtype, self.backend))
        return params


class _Traced(WeightSource):
    """Builds modules from arrays under `jax.grad`."""

    def matrix(self, parts: Mapping[str, Any], by_inputs: bool) -> Matrix:
        return DenseMatrix(self.vector(list(parts.values())), self.backend.on_cpu)

    def vector(self, parts: Sequence[np.ndarray]) -> Array:
        return jnp.concatenate(parts).astype(self.dtype)


def ahead(values: Array, steps: int) -> Array:
    """Gives each place the value that lies this far along its sequence. The last few get ones that mean nothing."""
    return jnp.roll(values, -steps, axis=1)


def flat(values: Array) -> Array:
    return values.reshape(-1, *values.shape[2:])


def thinned(state: Array, length: int, step: int, thin: bool) -> tuple[Array, int]:
    """Returns the states of the drafts that take this step, and their stride.

    A draft's later steps need no other draft's, so with `thin` half as many take each.
    """
    stride = min(2**step, _MAX_STRIDE) if thin else 1
    return state[:, :: state.shape[1] * stride // length], stride
