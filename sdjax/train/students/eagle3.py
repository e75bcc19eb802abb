"""EAGLE-3, saved in the authors' layout."""

from typing import Any

import numpy as np
from jax import Array

from sdjax.models import DecoderConfig
from sdjax.models.layers.weights import WeightSource
from sdjax.models.rope import Rope
from sdjax.models.specs import AttentionSpec, LayerSpec, MLPSpec, NormSpec
from sdjax.spec.proposers.eagle3 import Eagle3Config, Eagle3Layers, trained_layers
from sdjax.train.students.base import Borrowed, Params, Sample, Student, TrainingBatch
from sdjax.train.students.copying import with_copying_heads
from sdjax.train.students.unrolling import unroll


class Eagle3Student(Student):
    @property
    def feature_layers(self) -> tuple[int, ...]:
        return trained_layers(self.target)

    @property
    def usual_vocab_size(self) -> int:
        """A larger vocabulary than the others', since it attends to the text and can copy rare tokens from there."""
        return min(self.target.vocab_size, 2**15)

    def init(self, rng: np.random.Generator, sample: Sample) -> Params:
        params = self.random(self._build, rng)
        # The token reaches the state only through attention, so each slot starts out attending to itself.
        params["layers.0.self_attn.k_proj.weight"] = params["layers.0.self_attn.q_proj.weight"].copy()
        params["norm.weight"] = sample.hidden_scales / 4
        copying = self.target.heads // 3
        return with_copying_heads(params, sample, copying, self.target.head_size, rng) if copying else params

    def predict(self, params: Params, inputs: TrainingBatch, thin: bool) -> list[Array]:
        return unroll(self._build(self.source(params)), inputs, self.depth, thin)

    def publish(self, params: Params, borrowed: Borrowed) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        target, ids = self.target, borrowed.vocabulary
        config = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLMEagle3"],
            "base_model_name_or_path": borrowed.name,
            "num_hidden_layers": 1,
            "hidden_size": target.hidden_size,
            "intermediate_size": target.intermediate_size,
            "num_attention_heads": target.heads,
            "num_key_value_heads": target.heads,
            "head_dim": target.head_size,
            "hidden_act": "silu",
            "rms_norm_eps": target.norm_eps,
            "vocab_size": target.vocab_size,
            "draft_vocab_size": len(ids),
            "tie_word_embeddings": False,
            "eagle_aux_hidden_state_layer_ids": self.feature_layers,
            "eagle_config": {"use_aux_hidden_state": True},
            **self._rope.fields,
        }
        return config, {name.replace("layers.0.", "midlayer."): value for name, value in params.items()} | {
            "fc.weight": params["fc.weight"] / borrowed.scales[None, :],
            "lm_head.weight": borrowed.head()[ids],
            "d2t": ids - np.arange(len(ids)),
            "t2d": np.isin(np.arange(target.vocab_size), ids),
        }

    def _build(self, source: WeightSource) -> Eagle3Layers:
        """Returns its modules. Its layer is Llama's, whatever the target's are."""
        target = self.target
        mixer = AttentionSpec(heads=target.heads, kv_heads=target.heads, head_size=target.head_size, rope=self._rope)
        config = DecoderConfig(
            vocab_size=target.vocab_size,
            hidden_size=target.hidden_size,
            layers=(LayerSpec(mixer=mixer, mlp=MLPSpec(target.intermediate_size), norm=NormSpec(target.norm_eps)),),
            max_length=target.max_length,
            norm_eps=target.norm_eps,
            tied=False,
        )
        return Eagle3Layers(Eagle3Config(config, len(self.feature_layers), target.hidden_size, outputs=None), source)

    @property
    def _rope(self) -> Rope:
        """The target's rope, from the first layer that has one and whose heads are as large. It turns whole heads."""
        size = self.target.head_size
        ropes = [mixer.rope for mixer in self.target.attention_specs if mixer.head_size == size]
        fields = next((rope for rope in ropes if any(rope.frequencies)), ropes[0]).fields
        return Rope.from_settings(fields["rope_parameters"], size, fields["max_position_embeddings"])
