"""Medusa heads, saved in vLLM's layout. Each head's projection is the target's, times a square matrix of its own."""

from typing import Any

import numpy as np
from jax import Array

from sdjax.models.layers.weights import WeightSource
from sdjax.spec.proposers.features import BoundHead
from sdjax.spec.proposers.medusa import MedusaConfig, MedusaHeads, head_logits
from sdjax.train.students.base import Borrowed, Params, Sample, Student, TrainingBatch, flat


class MedusaStudent(Student):
    def input_scales(self, usual: np.ndarray) -> np.ndarray:
        return np.ones_like(usual)  # no scaling can be folded into the residual path

    def init(self, rng: np.random.Generator, sample: Sample) -> Params:
        params = self.random(self._build, rng)
        return {name: 0.1 * value if name.startswith("lm_heads") else value for name, value in params.items()}

    def predict(self, params: Params, inputs: TrainingBatch, thin: bool) -> list[Array]:
        weights = BoundHead(self._build(self.source(params)), None, None)  # type: ignore[arg-type]
        hidden = flat(inputs.features)
        return [head_logits(weights, head, hidden).reshape(inputs.features.shape) for head in range(self.depth)]

    def publish(self, params: Params, borrowed: Borrowed) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        head = borrowed.head()[borrowed.vocabulary]
        tensors = {name: head @ value if name.startswith("lm_heads") else value for name, value in params.items()}
        config = {
            "model_type": "medusa",
            "architectures": ["MedusaModel"],
            "base_model_name_or_path": borrowed.name,
            "hidden_size": self.target.hidden_size,
            "vocab_size": self.target.vocab_size,
            "truncated_vocab_size": len(head),
            "num_heads": self.depth,
            "num_hidden_layers": 1,
            "medusa_fc_bias": True,
        }
        return config, tensors | ({"token_map": borrowed.vocabulary} if len(head) < self.target.vocab_size else {})

    def _build(self, source: WeightSource) -> MedusaHeads:
        size = self.target.hidden_size
        return MedusaHeads(MedusaConfig(size, outputs=size, heads=self.depth, layers=1, bias=True), source)
