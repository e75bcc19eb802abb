"""The gated delta rule (Yang et al. 2024). Each value head has a state S of [key, value], and for each token:

    S = exp(g) S;    u = beta (v - S'k);    S = S + k u';    o = S'q

`advance` takes a state through committed tokens. `score_nodes` gives the outputs of a whole draft tree from the state
at its root, and writes no state. Unrolling the rule along a path, with G the sum of g and D[i, j] = exp(G_i - G_j):

    u_i = beta_i (v_i - exp(G_i) S'k_i - sum of D[i, j] (k_i . k_j) u_j over the ancestors j of i)
    o_i = exp(G_i) S'q_i + sum of D[i, j] (q_i . k_j) u_j over i and its ancestors j

Parents come before their children, so that is a triangular system. It is solved by substitution, which is stable.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.ops.dispatch import COLUMNS, WHOLE, Backend, operation
from sdjax.ops.layout import unpack_bits

_EXACT = jax.lax.Precision.HIGHEST


class DeltaInputs(NamedTuple):
    """The rule's inputs for each token, in float32. Value head h uses key head h // (value_heads / key_heads)."""

    q: Float[Array, "n key_heads key"]
    k: Float[Array, "n key_heads key"]
    v: Float[Array, "n value_heads value"]
    g: Float[Array, "n value_heads"]
    beta: Float[Array, "n value_heads"]


class States(struct.PyTreeNode):
    """One layer's S for each row, with the backend that says how they lie on a mesh."""

    data: Array  # [rows, value heads, key, value], in float32
    backend: Backend = struct.field(pytree_node=False)


def make_spans(row: Array, first: Array, count: Array, is_new: Array | bool = False) -> Int[Array, "spans 4"]:
    """Returns spans, each of `count` consecutive inputs for one row's state. If it `is_new`, that state is zero."""
    return jnp.stack([row, first, count, jnp.broadcast_to(is_new, count.shape)], axis=1).astype(jnp.int32)


def advance(
    states: States, inputs: DeltaInputs, spans: Int[Array, "spans 4"], operand_dtype: Any = jnp.float32
) -> tuple[Float[Array, "n value_heads value"], States]:
    """Takes each span's state through its inputs. Returns the outputs, which are undefined outside the spans.

    A kernel may round the operands of a long span's products to `operand_dtype`. The state stays in float32.
    """
    own = functools.partial(advance_spans, operand_dtype=jnp.dtype(operand_dtype), backend=states.backend)
    out, data = states.backend.on_each_device(own, (COLUMNS, COLUMNS, WHOLE), COLUMNS)(states.data, inputs, spans)
    return out, states.replace(data=data)


def score_nodes(
    states: States, inputs: DeltaInputs, bits: Int[Array, "n 2"], spans: Int[Array, "spans 4"], width: int
) -> Float[Array, "n value_heads value"]:
    """Returns the outputs of draft trees, each from the state at its root.

    A span is a tree of at most `width` nodes. A node's bit j says that the span's node j is itself or an ancestor.
    """
    own = functools.partial(score_spans, width=width, backend=states.backend)
    on_each = states.backend.on_each_device(own, (COLUMNS, COLUMNS, WHOLE, WHOLE), COLUMNS)
    return on_each(states.data, inputs, bits, spans)


def scan_sequences(inputs: DeltaInputs, starts: Bool[Array, "batch length"]) -> Float[Array, "n value_heads value"]:
    """Returns the outputs of whole rows, from an empty state that is emptied again at each of `starts`.

    A gradient keeps one state for each chunk of tokens, and computes those within a chunk again.
    """
    batch, length = starts.shape
    _, heads, value_size = inputs.v.shape
    inputs = _for_each_value_head(inputs)
    size = math.isqrt(length)

    def in_chunks(array: Array) -> Array:
        by_position = array.reshape(batch, length, *array.shape[1:]).swapaxes(0, 1)
        padded = jnp.pad(by_position, [(0, -length % size)] + [(0, 0)] * array.ndim)
        return padded.reshape(-1, size, *padded.shape[1:])

    @jax.checkpoint
    def scan_chunk(states: Array, chunk: tuple[DeltaInputs, Array]) -> tuple[Array, Array]:
        return jax.lax.scan(jax.vmap(_rule), states, chunk)

    empty = jnp.zeros((batch, heads, inputs.k.shape[2], value_size), jnp.float32)
    _, out = jax.lax.scan(scan_chunk, empty, jax.tree.map(in_chunks, (inputs, starts.reshape(-1))))
    return out.reshape(-1, batch, heads, value_size)[:length].swapaxes(0, 1).reshape(inputs.v.shape)


def _rule(state: Array, token: tuple[DeltaInputs, Array]) -> tuple[Array, Array]:
    """Takes one token, and whether its sequence starts with it. Returns the new state and the output."""
    (q, k, v, g, beta), restart = token
    state = jnp.where(restart, 0, state) * jnp.exp(g)[:, None, None]
    u = beta[:, None] * (v - (state * k[:, :, None]).sum(1))
    state += k[:, :, None] * u[:, None, :]
    return state, (state * q[:, :, None]).sum(1)


@operation
def advance_spans(
    states: Array, inputs: DeltaInputs, spans: Array, operand_dtype: Any, backend: Backend
) -> Sequence[Array]:
    """Does `advance` for one device's heads. The reference takes one token at a time."""
    inputs = _for_each_value_head(inputs)
    row, first, count, is_new = spans.T
    offset = jnp.arange(len(inputs.v))[:, None] - first[None, :]
    is_within = (offset >= 0) & (offset < count[None, :])
    span = is_within.argmax(1)
    rows = jnp.where(is_within.any(1), row[span], len(states))
    restarts = (is_new[span] > 0) & (jnp.arange(len(span)) == first[span])

    def step(data: Array, token: tuple[DeltaInputs, Array, Array]) -> tuple[Array, Array]:
        own, row, restart = token
        state, out = _rule(data.at[row].get(mode="clip"), (own, restart))
        return data.at[row].set(state, mode="drop"), out

    states, out = jax.lax.scan(step, states, (inputs, rows, restarts))
    return out, states


@operation
def score_spans(states: Array, inputs: DeltaInputs, bits: Array, spans: Array, width: int, backend: Backend) -> Array:
    """Does `score_nodes` for one device's heads."""
    inputs = _for_each_value_head(inputs)

    def score_span(span: Array) -> tuple[Array, Array]:
        row, first, count, _ = span
        is_live = jnp.arange(width) < count
        place = jnp.where(is_live, first + jnp.arange(width), len(bits))
        q, k, v, g, beta = (x.at[place].get(mode="fill", fill_value=0).swapaxes(0, 1) for x in inputs)
        on_path = unpack_bits(bits.at[place].get(mode="fill", fill_value=0), width)[None]
        state = states.at[row].get(mode="clip")

        total = jnp.where(on_path, g[:, None, :], 0).sum(2)
        decay = jnp.exp(jnp.where(on_path, total[:, :, None] - total[:, None, :], -jnp.inf))
        from_root = jnp.exp(total)[..., None]
        system = beta[..., None] * decay * jnp.matmul(k, k.mT, precision=_EXACT)
        wanted = beta[..., None] * (v - from_root * jnp.matmul(k, state, precision=_EXACT))
        u = jax.lax.linalg.triangular_solve(system, wanted, left_side=True, lower=True, unit_diagonal=True)
        among_nodes = jnp.matmul(decay * jnp.matmul(q, k.mT, precision=_EXACT), u, precision=_EXACT)
        return place, (from_root * jnp.matmul(q, state, precision=_EXACT) + among_nodes).swapaxes(0, 1)

    places, outputs = jax.lax.map(score_span, spans)
    return jnp.zeros_like(inputs.v).at[places].set(outputs, mode="drop")


def _for_each_value_head(inputs: DeltaInputs) -> DeltaInputs:
    group = inputs.v.shape[1] // inputs.k.shape[1]
    return inputs._replace(q=inputs.q.repeat(group, 1), k=inputs.k.repeat(group, 1))
