"""The state of a recurrent layer, which has a short convolution and then the gated delta rule.

A rejected draft cannot be forgotten by a shorter length here, so a state only ever takes in committed tokens. A
draft's nodes are scored from the state at their root, and their inputs are kept as pending. `replay` later takes the
state along the accepted path, by the very arithmetic of plain decoding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import NodeRuns, Runs, TokenBatch
from sdjax.ops.recurrence import DeltaInputs, States, advance, make_spans, score_nodes, unpack_bits

_NOWHERE = 2**30  # It is past the end of any array, so a write to it is dropped.


class Pending(NamedTuple):
    """The draft nodes that have been scored since the last commit."""

    raw: Float[Array, "nodes channels"]  # These are the convolution's inputs.
    inputs: DeltaInputs
    bits: Int[Array, "nodes 2"]


class _NodePlaces(struct.PyTreeNode):
    own: Int[Array, " size"]  # This is each token's place among the pending, or _NOWHERE.
    before: Int[Array, "size history"]  # These are its nearest ancestors', or _NOWHERE.
    bits: Int[Array, "size 2"]
    spans: Int[Array, "rows 4"]
    width: int = struct.field(pytree_node=False)


class Places(struct.PyTreeNode):
    """Where a batch's tokens read and write. All recurrent layers share it."""

    spans: Int[Array, "rows 4"]  # These are the committed tokens.
    # The tokens before each one, the nearest first, lie in the batch or in the history. Elsewhere it says _NOWHERE.
    in_batch: Int[Array, "size history"]
    in_history: Int[Array, "size history"]
    to_history: Int[Array, " size"]
    nodes: _NodePlaces | None

    @classmethod
    def of(cls, batch: TokenBatch, history: int) -> "Places":
        runs, nodes = batch.runs, batch.nodes
        state_row = jnp.arange(len(runs.counts)) if batch.state_row is None else batch.state_row
        known = nodes.known if nodes else runs.counts
        start = batch.start - nodes.earlier if nodes else batch.start
        row = state_row[runs.row]

        before = batch.positions[:, None] - 1 - jnp.arange(history)[None, :]
        offset = before - start[runs.row, None]
        is_in_batch = (offset >= 0) & (offset < known[runs.row, None])
        is_in_history = (offset < 0) & (before >= 0) & runs.live[:, None]
        return cls(
            spans=make_spans(state_row, runs.first, known, start == 0),
            in_batch=jnp.where(is_in_batch, runs.first[runs.row, None] + offset, _NOWHERE),
            in_history=jnp.where(is_in_history, row[:, None] * history + before % history, _NOWHERE),
            to_history=_history_slots(runs, known, row, batch.positions, history),
            nodes=_node_places(runs, nodes, state_row, history) if nodes else None,
        )


class AcceptedNodes(NamedTuple):
    """The nodes that a step commits, as a run for each request."""

    runs: Runs
    state_row: Int[Array, " rows"]
    place: Int[Array, " size"]  # Each lies here among the pending.
    position: Int[Array, " size"]


class RecurrentState(struct.PyTreeNode):
    """It has a row for each running request, and then one for each saved state."""

    states: States
    # The convolution's last inputs. That of position p is at row * history + p % history, so none has to be moved.
    raw: Float[Array, "slots channels"]
    pending: Pending

    @property
    def history(self) -> int:
        return len(self.raw) // len(self.states.data)

    def extend(
        self, places: Places, raw: Float[Array, "size channels"], convolve: Callable[[list[Array]], DeltaInputs]
    ) -> tuple[Float[Array, "size heads value"], "RecurrentState"]:
        """`convolve` takes each token's own raw input and then those before it."""
        nodes, pending = places.nodes, self.pending
        if nodes:
            pending = pending._replace(raw=pending.raw.at[nodes.own].set(raw, mode="drop"))
        before = _take(raw, places.in_batch) + _take(self.raw, places.in_history)
        if nodes:
            before += _take(pending.raw, nodes.before)
        inputs = convolve([raw, *before.swapaxes(0, 1)])

        out, states = advance(self.states, inputs, places.spans)
        if nodes:
            old = pending.inputs, pending.bits
            new = jax.tree.map(lambda old, new: old.at[nodes.own].set(new, mode="drop"), old, (inputs, nodes.bits))
            pending = Pending(pending.raw, *new)
            scored = score_nodes(states, pending.inputs, pending.bits, nodes.spans, nodes.width)
            out = jnp.where(nodes.own[:, None, None] == _NOWHERE, out, _take(scored, nodes.own))
        return out, RecurrentState(states, self.raw.at[places.to_history].set(raw, mode="drop"), pending)

    def replay(self, accepted: AcceptedNodes) -> "RecurrentState":
        runs = accepted.runs
        raw, inputs = jax.tree.map(lambda field: _take(field, accepted.place), self.pending[:2])
        _, states = advance(self.states, inputs, make_spans(accepted.state_row, runs.first, runs.counts))
        slots = _history_slots(runs, runs.counts, accepted.state_row[runs.row], accepted.position, self.history)
        return self.replace(states=states, raw=self.raw.at[slots].set(raw, mode="drop"))

    def copy_row(self, source: Int[Array, ""], destination: Int[Array, ""]) -> "RecurrentState":
        def copied(array: Array, size: int) -> Array:
            row = jax.lax.dynamic_slice_in_dim(array, source * size, size)
            return jax.lax.dynamic_update_slice_in_dim(array, row, destination * size, 0)

        return self.replace(
            states=self.states.replace(data=copied(self.states.data, 1)), raw=copied(self.raw, self.history)
        )


def _take(array: Array, places: Array) -> Array:
    return array.at[places].get(mode="fill", fill_value=0)


def _history_slots(runs: Runs, known: Array, row: Array, position: Array, history: int) -> Int[Array, " size"]:
    """Only the last of a run's committed tokens are written."""
    left = known[runs.row] - runs.index
    return jnp.where(runs.live & (left > 0) & (left <= history), row * history + position % history, _NOWHERE)


def _node_places(runs: Runs, nodes: NodeRuns, state_row: Array, history: int) -> _NodePlaces:
    number = (nodes.earlier - nodes.known)[runs.row] + runs.index
    is_node = runs.live & (runs.index >= nodes.known[runs.row])
    on_path: Bool[Array, "size width"] = unpack_bits(nodes.bits, nodes.width) & is_node[:, None]
    steps_up = on_path.sum(1, keepdims=True) - on_path.cumsum(1)
    is_that_far = on_path[:, None, :] & (steps_up[:, None, :] == 1 + jnp.arange(history)[None, :, None])
    first = nodes.first[runs.row]
    new = runs.counts - nodes.known
    return _NodePlaces(
        own=jnp.where(is_node, first + number, _NOWHERE),
        before=jnp.where(is_that_far.any(2), first[:, None] + is_that_far.argmax(2), _NOWHERE),
        bits=nodes.bits,
        spans=make_spans(state_row, nodes.first, jnp.where(new > 0, nodes.earlier + new, 0)),
        width=nodes.width,
    )
