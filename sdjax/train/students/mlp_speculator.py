"""An MLPSpeculator with tied stages, saved in IBM's layout. Its embedding and head are the target's, times a matrix."""

from typing import Any

import numpy as np
from jax import Array

from sdjax.models.layers.weights import WeightSource
from sdjax.spec.proposers.mlp_speculator import MLPConfig, MLPStages
from sdjax.train.students.base import Borrowed, Params, Sample, Student, TrainingBatch, ahead, flat, thinned

_EMBEDDING, _HEAD = "emb.0.weight", "head.0.weight"


class MLPStudent(Student):
    def init(self, rng: np.random.Generator, sample: Sample) -> Params:
        return self.random(self._build, rng)

    def predict(self, params: Params, inputs: TrainingBatch, thin: bool) -> list[Array]:
        stages = self._build(self.source(params))
        state, readouts = inputs.features, []
        embedded = (inputs.embedded @ params[_EMBEDDING].astype(self.dtype)).astype(self.dtype)
        for stage in range(self.depth):
            state, stride = thinned(state, embedded.shape[1], stage, thin)
            state = stages.mix(stage, flat(state), flat(ahead(embedded, stage)[:, ::stride])).reshape(state.shape)
            readouts.append(stages.logits(stage, flat(state)).reshape(state.shape))
        return readouts

    def publish(self, params: Params, borrowed: Borrowed) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        config = {
            "model_type": "mlp_speculator",
            "architectures": ["MLPSpeculatorPreTrainedModel"],
            "base_model_name_or_path": borrowed.name,
            "vocab_size": self.target.vocab_size,
            "emb_dim": self.target.hidden_size,
            "inner_dim": self.target.hidden_size,
            "n_predict": self.depth,
            "top_k_tokens_per_head": [max(2, 5 - stage) for stage in range(self.depth)],
            "n_candidates": 5,
            "tie_weights": self.depth > 1,
            "scale_input": False,
        }
        # The layout has no reduced vocabulary. A token that was not learned gets the mean logit, so it is not drafted.
        learned = borrowed.head()[borrowed.vocabulary] @ params[_HEAD]
        head = np.tile(learned.mean(0), (self.target.vocab_size, 1))
        head[borrowed.vocabulary] = learned
        return config, params | {
            "proj.0.weight": params["proj.0.weight"] / borrowed.scales[None, :],
            _EMBEDDING: borrowed.embedding() @ params[_EMBEDDING],
            _HEAD: head,
        }

    def _build(self, source: WeightSource) -> MLPStages:
        size = self.target.hidden_size
        return MLPStages(MLPConfig(size, size, vocab_size=size, stages=self.depth, tied=True), source)
