"""What all recurrent layers share: the interface of their state, and where a batch's tokens lie in it.

A rejected draft cannot be forgotten by a shorter length here, so a state only ever takes in committed tokens. A
draft's nodes are scored from the state at their root, and their inputs are kept as pending. `replay` later takes the
state along the accepted path, by the very arithmetic of plain decoding.
"""

import abc

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from sdjax.cache.batch import NO_ROW, NodeRuns, Runs, TokenBatch
from sdjax.ops.layout import unpack_bits
from sdjax.ops.recurrence import make_spans


class NodePlaces(struct.PyTreeNode):
    """Where a batch's draft nodes lie among the pending ones. A parent comes before its children."""

    own: Int[Array, " size"]  # This is each token's place among the pending, or NO_ROW.
    before: Int[Array, "size history"]  # These are the places of its nearest ancestors that are nodes, or NO_ROW.
    bits: Int[Array, "size 2"]
    spans_in_batch: Int[Array, "rows 4"]  # These say where each row's nodes lie in the batch,
    pending_spans: Int[Array, "rows 4"]  # and where they lie among the pending, with those of earlier batches.
    width: int = struct.field(pytree_node=False)


class Places(struct.PyTreeNode):
    """Where a batch's tokens read and write. Recurrent layers with equal specs share it.

    A layer's *history* has an entry for each of a row's last `history` committed tokens. That of position p lies at
    row * history + p % history, so none has to be moved. Each token before a token is in just one of three places:
    the batch's committed tokens, the history, or the pending nodes. The other two then say NO_ROW.
    """

    spans: Int[Array, "rows 4"]  # These are the committed tokens: see `make_spans` in `ops/recurrence.py`.
    in_batch: Int[Array, "size history"]  # These are the tokens before each one, the nearest first.
    in_history: Int[Array, "size history"]
    to_history: Int[Array, " size"]  # A token that is not among its row's last committed ones has NO_ROW.
    nodes: NodePlaces | None  # It is None if every token is committed.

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


class RecurrentState(abc.ABC):
    """The state of one recurrent layer, as a pytree. It has a row for each running request, then each saved state.

    Its mixer takes it through a batch. The engine calls only the members below.
    """

    @property
    @abc.abstractmethod
    def history(self) -> int:
        """How many tokens before each one the layer reads. `Places` finds them.

        It has to be at least 1 to find a node's parent, which is the root where `NodePlaces.before` says NO_ROW.
        """

    @abc.abstractmethod
    def replay(self, places: Places, accepted: Int[Array, " size"]) -> "RecurrentState":
        """Returns the state after a batch of committed tokens, whose inputs are the pending nodes at `accepted`."""

    @abc.abstractmethod
    def copy_row(self, source: Int[Array, ""], destination: Int[Array, ""]) -> "RecurrentState":
        """Returns the state with one row copied over another, which is how the prefix cache saves and restores."""


def _node_places(runs: Runs, nodes: NodeRuns, state_row: Array, history: int) -> NodePlaces:
    number = (nodes.earlier - nodes.known)[runs.row] + runs.index
    is_node = runs.live & (runs.index >= nodes.known[runs.row])
    on_path: Bool[Array, "size width"] = unpack_bits(nodes.bits, nodes.width) & is_node[:, None]
    steps_up = on_path.sum(1, keepdims=True) - on_path.cumsum(1)
    is_that_far = on_path[:, None, :] & (steps_up[:, None, :] == 1 + jnp.arange(history)[None, :, None])
    first = nodes.first[runs.row]
    new = runs.counts - nodes.known
    return NodePlaces(
        own=jnp.where(is_node, first + number, NO_ROW),
        before=jnp.where(is_that_far.any(2), first[:, None] + is_that_far.argmax(2), NO_ROW),
        bits=nodes.bits,
        spans_in_batch=make_spans(state_row, runs.first + nodes.known, new),
        pending_spans=make_spans(state_row, nodes.first, jnp.where(new > 0, nodes.earlier + new, 0)),
        width=nodes.width,
    )
