"""EAGLE-3, saved in the authors' layout.

It is trained as it drafts ("training-time test"): each further token is predicted from the drafter's own last state,
and attends to the text so far and to the drafter's own earlier steps.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.models import DecoderConfig
from sdjax.models.attention import AttentionView
from sdjax.models.blocks import LayerContext
from sdjax.models.layers import Source
from sdjax.models.rope import Rope
from sdjax.models.specs import AttentionSpec, LayerSpec, MLPSpec, NormSpec
from sdjax.ops.heads import Heads
from sdjax.ops.layout import MASKED
from sdjax.spec.proposers.eagle3 import Eagle3Config, Eagle3Layers, trained_layers
from sdjax.train.students.base import Borrowed, Lesson, Params, Student, ahead, flat, thinned

_Entries = list[tuple[Array, Array]]  # keys and values of each step so far


class Eagle3Student(Student):
    @property
    def feature_layers(self) -> tuple[int, ...]:
        return trained_layers(self.target)

    def init(self, rng: np.random.Generator, hidden_scales: np.ndarray) -> Params:
        params = self.random(self._build, rng)
        # The token reaches the state only through attention, so each slot starts out attending to itself.
        params["layers.0.self_attn.k_proj.weight"] = params["layers.0.self_attn.q_proj.weight"].copy()
        return params | {"norm.weight": hidden_scales / 4}

    def predict(self, params: Params, lesson: Lesson, thin: bool) -> list[Array]:
        layers, batch = self._build(self.source(params)), len(lesson.positions)
        state = layers.fuse(flat(lesson.features), None).reshape(lesson.embedded.shape)
        index = jnp.arange(lesson.positions.shape[1])
        same = lesson.conversation[:, :, None] == lesson.conversation[:, None, :]
        seen, readouts, entries = same & (index[:, None] >= index[None, :])[None], [], []  # type: ignore[var-annotated]
        for step in range(self.depth):
            state, stride = thinned(state, len(index), step, thin)
            embedded, positions = ahead(lesson.embedded, step)[:, ::stride], lesson.positions[:, ::stride] + step
            attend: Any = functools.partial(_attend, seen[:, ::stride])
            context = LayerContext(AttentionView(layers.config.rope.angles(flat(positions)), attend), None)
            state, (entries,) = layers(flat(embedded), flat(state), [context], [entries])  # type: ignore[assignment]
            readouts.append(layers.readout(state).reshape(batch, -1, state.shape[1]))
            state = state.reshape(readouts[-1].shape)
        return readouts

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

    def _build(self, source: Source) -> Eagle3Layers:
        """Its layer is Llama's, whatever the target's are."""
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
        """It is the target's, from the first layer that has one and whose heads are as large. It turns whole heads."""
        size = self.target.head_size
        ropes = [mixer.rope for mixer in self.target.attention_specs if mixer.head_size == size]
        fields = next((rope for rope in ropes if any(rope.frequencies)), ropes[0]).fields
        return Rope.from_settings(fields["rope_parameters"], size, fields["max_position_embeddings"])


def _attend(seen: Array, heads: Heads, earlier: _Entries) -> tuple[Array, _Entries]:
    """Over the first step's entries of the text so far, and the later steps' entries of the query's own slot."""
    batch, count, _ = seen.shape
    q, k, v = heads.finished()
    queries, k, v = (x.reshape(batch, count, *x.shape[1:]).swapaxes(1, 2) for x in (q, k, v))
    (keys, values), *later = entries = [*earlier, (k, v)]
    own = [tuple(x[:, :, :: x.shape[2] // count] for x in entry) for entry in later]
    queries *= q.shape[-1] ** -0.5
    text = jnp.where(seen[:, None], jnp.einsum("bhtd,bhsd->bhts", queries, keys).astype(jnp.float32), MASKED)
    scores = [text, *((queries * key).sum(-1, keepdims=True).astype(jnp.float32) for key, _ in own)]
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, (part.max(-1, keepdims=True) for part in scores)))
    weights = [jnp.exp(part - top) for part in scores]
    out = jnp.einsum("bhts,bhsd->bhtd", weights[0].astype(v.dtype), values)
    out += sum(weight * value for weight, (_, value) in zip(weights[1:], own, strict=True))
    out /= sum(weight.sum(-1, keepdims=True) for weight in weights)
    return out.swapaxes(1, 2).reshape(q.shape).astype(q.dtype), entries
