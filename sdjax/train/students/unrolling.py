"""Runs the layers of EAGLE-3, or of an MTP head, over whole sequences as they run when they draft.

This is EAGLE-3's "training-time test": each further token is predicted from the drafter's own last state, and attends
to the text so far and to the drafter's own earlier steps.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sdjax.models.layers.attention import AttentionView
from sdjax.models.layers.decoder_layer import LayerContext
from sdjax.ops.heads import Heads
from sdjax.ops.layout import MASKED
from sdjax.train.students.base import TrainingBatch, ahead, flat, thinned

_Entries = list[tuple[Array, Array]]  # These are the keys and values of each step so far.


def unroll(layers: Any, inputs: TrainingBatch, depth: int, thin: bool) -> list[Array]:
    """Returns each depth's states for the target's projection, as `Predictor.predict` does."""
    batch, length = inputs.positions.shape
    state = layers.fuse(flat(inputs.features), None).reshape(batch, length, -1)
    behind = (jnp.arange(length)[:, None] - jnp.arange(length)[None, :])[None]
    is_before = (inputs.conversation[:, :, None] == inputs.conversation[:, None, :]) & (behind >= 0)
    entries: Any = [[] for _ in layers.config.layers]
    readouts = []
    for step in range(depth):
        state, stride = thinned(state, length, step, thin)
        embedded = ahead(inputs.embedded, step)[:, ::stride]
        positions = flat(inputs.positions[:, ::stride] + step)
        contexts = []
        for spec in layers.config.attention_specs:
            seen = is_before & (behind + step < spec.window) if spec.window else is_before
            attend = jax.tree_util.Partial(_attend, seen[:, ::stride])
            contexts.append(LayerContext(AttentionView(spec.rope.angles(positions, spec.head_size), attend), None))
        state, entries = layers(flat(embedded), flat(state), contexts, entries)
        readouts.append(layers.readout(state).reshape(batch, -1, state.shape[1]))
        state = state.reshape(readouts[-1].shape)
    return readouts


def _attend(seen: Array, heads: Heads, earlier: _Entries, sinks: None) -> tuple[Array, _Entries]:
    """Attends to the first step's entries of the text so far, and the later steps' entries of the query's own slot."""
    batch, count, _ = seen.shape
    q, k, v = heads.finished()
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    queries, k, v = (x.reshape(batch, count, *x.shape[1:]).swapaxes(1, 2) for x in (q, k, v))
    entries = [*earlier, (k, v)]
    (keys, values), *later = entries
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
