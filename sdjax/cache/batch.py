"""The flat, padded batch in which every request's new tokens go through a model together."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.ops.layout import Layout

NO_ROW = 2**30  # It is past the end of any array, so a write to it is dropped.

_Tree = TypeVar("_Tree")


def put_rows(whole: _Tree, index: Int[Array, " n"], rows: _Tree) -> _Tree:
    """Writes rows into each array of a pytree. An index past the end is dropped."""
    return jax.tree.map(lambda old, new: old.at[index].set(new.astype(old.dtype), mode="drop"), whole, rows)


def take_rows(array: Array, index: Array) -> Array:
    """Returns these rows of the array, with zeros for an index past the end."""
    return array.at[index].get(mode="fill", fill_value=0)


class Runs(struct.PyTreeNode):
    """One run of entries per row, laid end to end, with all padding after the last."""

    counts: Int[Array, " rows"]
    first: Int[Array, " rows"]  # Each row's run starts here.
    row: Int[Array, " size"]  # This is each entry's row. Padding has the last.
    index: Int[Array, " size"]  # This is each entry's place in its run.
    live: Bool[Array, " size"]

    @classmethod
    def of(cls, counts: Int[Array, " rows"], size: int, skip: int | Array = 0) -> "Runs":
        """Lays runs of these lengths end to end, and returns `size` of their entries, after the first `skip`."""
        ends = jnp.cumsum(counts)
        entry = skip + jnp.arange(size)
        row = jnp.minimum((entry[:, None] >= ends[None, :]).sum(1), len(counts) - 1)
        return cls(counts, ends - counts, row, entry - (ends - counts)[row], entry < ends[-1])

    @property
    def total(self) -> Int[Array, ""]:
        """How many entries are not padding."""
        return self.live.sum()


class NodeRuns(struct.PyTreeNode):
    """Which of a batch's tokens are draft nodes. A recurrent layer keeps those apart from its state."""

    known: Int[Array, " rows"]  # A run starts with this many committed tokens, and its others are nodes.
    earlier: Int[Array, " rows"]  # The row has this many nodes from earlier batches. Nodes are numbered from 0.
    first: Int[Array, " rows"]  # The row's nodes lie from here on among the pending ones.
    bits: Int[Array, "size 2"]  # Bit j says that node j is this token or an ancestor of it.
    width: int = struct.field(pytree_node=False)  # No row has more nodes.


class ImageTokens(struct.PyTreeNode):
    """Which of a batch's tokens stand for parts of images."""

    is_image: Bool[Array, " size"]
    embeddings: Float[Array, "size hidden"]  # The vision tower's, which replace those tokens' own.
    ends: Int[Array, " size"] | None  # In a sliding layer, such a token also sees the later ones up to here.


class TokenBatch(struct.PyTreeNode):
    """A flat batch of tokens. Each row's run goes to consecutive cache indices, from `start` on."""

    runs: Runs
    table: Int[Array, "rows pages"]
    start: Int[Array, " rows"]
    tokens: Int[Array, " size"]
    positions: Int[Array, " size"]  # These are in the text. A draft node's follows from its depth, not its index.
    base: Int[Array, " size"]  # It and `bits` say what a token sees, as in `Layout`.
    bits: Int[Array, "size 2"]
    first_seen: int = struct.field(pytree_node=False, default=0)  # No token sees a cache index below this.
    sees_ahead: bool = struct.field(pytree_node=False, default=False)
    state_row: Int[Array, " rows"] | None = None  # Each run's recurrent state is in this row, by default its own.
    nodes: NodeRuns | None = None  # By default, every token is committed.
    images: ImageTokens | None = None
    shifted_positions: Int[Array, "*axes size"] | None = None  # These are for rope, if images make them differ.

    @classmethod
    def causal(
        cls, runs: Runs, table: Array, start: Array, tokens: Array, state_row: Array | None = None
    ) -> "TokenBatch":
        """Returns a batch in which each token sees itself and all before it."""
        positions = jnp.where(runs.live, start[runs.row] + runs.index, 0)
        no_nodes = jnp.zeros((len(tokens), 2), jnp.int32)
        return cls(runs, table, start, tokens, positions, positions + 1, no_nodes, state_row=state_row)

    def seeing_whole_runs(self) -> "TokenBatch":
        """Returns the batch in which each token also sees the later ones of its run."""
        return self.replace(base=(self.start + self.runs.counts)[self.runs.row], sees_ahead=True)

    def seeing_whole_images(self) -> "TokenBatch":
        """Returns the batch in which an image's tokens see each other, if the model wants that."""
        if self.images is None or self.images.ends is None:
            return self
        return self.replace(base=jnp.maximum(self.base, self.images.ends), sees_ahead=True)

    def shifted(self, rope_shift: Int[Array, " rows"] | None) -> "TokenBatch":
        """Returns the batch with each row's positions for rope moved by this much."""
        if rope_shift is None:
            return self
        shift = jnp.where(self.runs.live, rope_shift[self.runs.row], 0)
        return self.replace(shifted_positions=jnp.maximum(self.positions + shift, 0))

    @property
    def rope_positions(self) -> Int[Array, "*axes size"]:
        return self.positions if self.shifted_positions is None else self.shifted_positions

    @property
    def indices(self) -> Int[Array, " size"]:
        """Each token's cache index."""
        return self.start[self.runs.row] + self.runs.index

    def layout(self, tile: int, window: int | None) -> Layout:
        """Returns what attention is told of the batch, cut into tiles of up to `tile` tokens."""
        size, counts = len(self.tokens), self.runs.counts
        rows = min(size, len(counts))
        tiles = Runs.of(-(-counts // tile), rows + (size - rows) // tile)  # A row's first token can open a tile.
        done = tiles.index * tile
        count = jnp.minimum(counts[tiles.row] - done, tile)
        end = self.start[tiles.row] + (counts[tiles.row] if self.sees_ahead else done + count)
        fields = [tiles.row, self.runs.first[tiles.row] + done, count, end]
        low = jnp.maximum(self.positions - window + 1 if window else jnp.zeros_like(self.positions), self.first_seen)
        return Layout(self.table, low, self.base, self.bits, jnp.where(tiles.live[:, None], jnp.stack(fields, 1), 0))
