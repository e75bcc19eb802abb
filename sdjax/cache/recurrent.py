"""The state of a recurrent layer, which has a short convolution and then the gated delta rule.

A rejected draft cannot be forgotten by a shorter length here, so a state only ever takes in committed tokens. A
draft's nodes are scored from the state at their root, and their inputs are kept as pending. `replay` later takes the
state along the accepted path, by the very arithmetic of plain decoding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import NO_ROW, NodeRuns, Runs, TokenBatch, put_rows
from sdjax.ops.layout import unpack_bits
from sdjax.ops.recurrence import DeltaInputs, States, advance, make_spans, score_nodes
from sdjax.platform.control import after


class RawInputs(NamedTuple):
    """What a layer's first product gives for each token."""

    channels: Float[Array, "n channels"]  # The convolution makes the queries, keys and values from these.
    g: Float[Array, "n heads"]
    beta: Float[Array, "n heads"]


class Pending(NamedTuple):
    """The draft nodes that have been scored since the last commit."""

    raw: RawInputs
    taps: Float[Array, "channels taps"]  # These are the convolution's weights, which `commit` is not given.
    # A drafter adds its nodes level by level, so it also keeps their finished inputs and their bits.
    finished: tuple[DeltaInputs, Int[Array, "nodes 2"]] | None


class _NodePlaces(struct.PyTreeNode):
    own: Int[Array, " size"]  # This is each token's place among the pending, or NO_ROW.
    before: Int[Array, "size history"]  # These are its nearest ancestors', or NO_ROW.
    bits: Int[Array, "size 2"]
    spans_in_batch: Int[Array, "rows 4"]
    pending_spans: Int[Array, "rows 4"]
    width: int = struct.field(pytree_node=False)


class Places(struct.PyTreeNode):
    """Where a batch's tokens read and write. All recurrent layers share it."""

    spans: Int[Array, "rows 4"]  # These are the committed tokens.
    # The tokens before each one, the nearest first, lie in the batch or in the history. Elsewhere it says NO_ROW.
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
        left = known[runs.row] - runs.index
        is_among_last = runs.live & (left > 0) & (left <= history)
        return cls(
            spans=make_spans(state_row, runs.first, known, start == 0),
            in_batch=jnp.where(is_in_batch, runs.first[runs.row, None] + offset, NO_ROW),
            in_history=jnp.where(is_in_history, row[:, None] * history + before % history, NO_ROW),
            to_history=jnp.where(is_among_last, row * history + batch.positions % history, NO_ROW),
            nodes=_node_places(runs, nodes, state_row, history) if nodes else None,
        )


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
        self, places: Places, raw: RawInputs, taps: Float[Array, "channels taps"]
    ) -> tuple[Float[Array, "size heads value"], "RecurrentState"]:
        nodes, pending = places.nodes, self.pending
        before = _take(raw.channels, places.in_batch) + _take(self.raw, places.in_history)
        if nodes:
            pending = Pending(put_rows(pending.raw, nodes.own, raw), taps, pending.finished)
            before += _take(pending.raw.channels, nodes.before)
        inputs = convolve(raw, before, taps, *self.states.data.shape[2:])

        out, states = advance(self.states, inputs, places.spans)
        if nodes:
            if pending.finished is None:
                scored = score_nodes(states, inputs, nodes.bits, nodes.spans_in_batch, nodes.width)
            else:
                finished = put_rows(pending.finished, nodes.own, (inputs, nodes.bits))
                pending = pending._replace(finished=finished)
                all_scored = score_nodes(states, finished[0], finished[1], nodes.pending_spans, nodes.width)
                scored = _take(all_scored, nodes.own)
            out = jnp.where(nodes.own[:, None, None] == NO_ROW, out, scored)
        # Unless the write waits for what was read of the history, XLA copies all of it first.
        history = put_rows(self.raw, after(out, places.to_history), raw.channels)
        return out, RecurrentState(states, history, pending)

    def replay(self, places: Places, accepted: Int[Array, " size"]) -> "RecurrentState":
        """Takes in these pending nodes as committed tokens."""
        raw = RawInputs(*(_take(field, accepted) for field in self.pending.raw))
        return self.extend(places, raw, self.pending.taps)[1]

    def copy_row(self, source: Int[Array, ""], destination: Int[Array, ""]) -> "RecurrentState":
        def copied(array: Array, size: int) -> Array:
            row = jax.lax.dynamic_slice_in_dim(array, source * size, size)
            return jax.lax.dynamic_update_slice_in_dim(array, row, destination * size, 0)

        return self.replace(
            states=self.states.replace(data=copied(self.states.data, 1)), raw=copied(self.raw, self.history)
        )


def convolve(
    raw: RawInputs, before: Float[Array, "size history channels"], taps: Array, key_size: int, value_size: int
) -> DeltaInputs:
    """The last tap meets the token itself. Queries and keys then get a length of 1, and queries their scale."""
    size, heads = raw.g.shape
    by_age = taps[:, ::-1].astype(jnp.float32)
    recent = [raw.channels, *before.swapaxes(0, 1)]
    mixed = jax.nn.silu(sum(by_age[None, :, age] * tokens for age, tokens in enumerate(recent)))
    both = mixed[:, : -heads * value_size].reshape(size, 2, -1, key_size)
    both *= jax.lax.rsqrt((both * both).sum(-1, keepdims=True) + 1e-6)
    v = mixed[:, -heads * value_size :].reshape(size, heads, value_size)
    return DeltaInputs(both[:, 0] * key_size**-0.5, both[:, 1], v, raw.g, raw.beta)


def _take(array: Array, places: Array) -> Array:
    return array.at[places].get(mode="fill", fill_value=0)


def _node_places(runs: Runs, nodes: NodeRuns, state_row: Array, history: int) -> _NodePlaces:
    number = (nodes.earlier - nodes.known)[runs.row] + runs.index
    is_node = runs.live & (runs.index >= nodes.known[runs.row])
    on_path: Bool[Array, "size width"] = unpack_bits(nodes.bits, nodes.width) & is_node[:, None]
    steps_up = on_path.sum(1, keepdims=True) - on_path.cumsum(1)
    is_that_far = on_path[:, None, :] & (steps_up[:, None, :] == 1 + jnp.arange(history)[None, :, None])
    first = nodes.first[runs.row]
    new = runs.counts - nodes.known
    return _NodePlaces(
        own=jnp.where(is_node, first + number, NO_ROW),
        before=jnp.where(is_that_far.any(2), first[:, None] + is_that_far.argmax(2), NO_ROW),
        bits=nodes.bits,
        spans_in_batch=make_spans(state_row, runs.first + nodes.known, new),
        pending_spans=make_spans(state_row, nodes.first, jnp.where(new > 0, nodes.earlier + new, 0)),
        width=nodes.width,
    )
