"""The drafter that an engine is running, as something to train."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.models import Decoder
from sdjax.ops.backend import Backend
from sdjax.spec.proposers.eagle3 import Eagle3Layers
from sdjax.spec.proposers.mtp import MTPLayers
from sdjax.train.learning import Frozen
from sdjax.train.students.base import Params, Predictor, TrainingBatch
from sdjax.train.students.unrolling import unroll

WRONG_DRAFTER = "refresh needs an engine whose drafter is EAGLE-3 or an MTP head in Qwen's layout"
_DEPTH = 3
_MOST_TOKENS = 2**15  # Of a larger vocabulary, the most frequent so many are learned.
_VOCABULARY_TENSORS = ("embed_tokens.weight", "lm_head.weight")


@dataclasses.dataclass(frozen=True)
class LiveDrafter(Predictor):
    """Describes an engine's drafter. It holds no weights, so a later refresh finds the programs of the first."""

    kind: Any
    settings: Any  # Its layers are `kind(settings, source)`.
    layers: tuple[int, ...]

    @classmethod
    def of(cls, target: Decoder, drafter: Any, proposer: Any) -> "LiveDrafter":
        if not isinstance(drafter, Eagle3Layers | MTPLayers):
            raise ValueError(WRONG_DRAFTER)
        if fixed := drafter.prequantized_tensors():
            raise ValueError(f"refresh cannot tune a pre-quantised drafter, and {fixed[0]} is stored quantised")
        settings: Any = drafter.config
        if isinstance(drafter, Eagle3Layers):
            settings = dataclasses.replace(drafter.settings, outputs=None, vocabulary=None, embeds=False)
        backend = Backend(target.backend.platform, "reference")
        return cls(target.config, _DEPTH, backend, type(drafter), settings, proposer.feature_layers)

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.layers

    def predict(self, params: Params, inputs: TrainingBatch, thin: bool) -> list[Array]:
        return unroll(self.kind(self.settings, self.source(params)), inputs, self.depth, thin)

    def split(self, target: Decoder, drafter: Any, counts: np.ndarray, sizes: np.ndarray) -> tuple[Params, Frozen]:
        """Returns what is trained, and what is not: embeddings, the output projection and experts.

        `counts` says how often the text has each token, and `sizes` how large each feature usually is.
        """
        tensors = {name: np.asarray(one) for name, one in drafter.tensors().items() if name not in _VOCABULARY_TENSORS}
        params = {name: value.astype(np.float32) for name, value in tensors.items() if value.ndim < 3}
        constants = {name: jnp.asarray(value, self.dtype) for name, value in tensors.items() if name not in params}
        scales = sizes if self._reads_raw_features else np.ones_like(sizes)
        if self._reads_raw_features:
            params["fc.weight"] *= scales[None, :]

        ids = drafter.vocabulary.ids if drafter.vocabulary else np.arange(target.config.vocab_size)
        rows = np.argsort(-counts[ids], kind="stable")[:_MOST_TOKENS]
        head = self._rows(target.head, ids[rows])
        own_head = self._rows(drafter.lm_head.matrix, rows) if drafter.lm_head else None
        embedding = (drafter.embed_tokens or target.embed_tokens).matrix
        return params, Frozen(embedding, jnp.asarray(ids[rows]), head, jnp.asarray(scales), own_head, constants)

    def tensors(self, params: Params, frozen: Frozen) -> dict[str, np.ndarray]:
        """Returns what `update_weights` takes."""
        tensors = {name: np.asarray(value) for name, value in params.items()}
        if self._reads_raw_features:
            tensors["fc.weight"] = tensors["fc.weight"] / np.asarray(frozen.scales)[None, :]
        return tensors

    @property
    def _reads_raw_features(self) -> bool:
        """Whether it has no norm before `fc`. It then trains on scaled features, since the optimiser suits size one."""
        return self.kind is Eagle3Layers and not (self.settings.norm_before_fc or self.settings.fc_norm)

    def _rows(self, matrix: Any, rows: np.ndarray) -> Array:
        return matrix.take(jnp.asarray(rows)).astype(self.dtype)
