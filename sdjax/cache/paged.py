"""The KV cache as a value: every operation returns the new one, and a step donates the old."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.recurrent import Places, RecurrentState
from sdjax.ops.attention import KVPool, PathMoves, keep_paths
from sdjax.ops.layout import MASK_BITS

NO_SLOT = 2**31 - 1  # It is past the end of any pool, so a write to it is dropped.


@dataclasses.dataclass(frozen=True)
class Paging:
    """The sizes that a target and its drafter share, since one page table serves both."""

    rows: int  # This many requests can run at once.
    num_pages: int
    page_size: int = 16
    window_pages: int | None = None  # Sliding layers have this many pages. By default they keep every page.
    nodes: int | None = None  # Recurrent layers keep this many pending nodes. By default each row has a whole tree.
    adds_levels: bool = False  # They get a tree's nodes over several batches, as a drafter's do.
    saved_states: int = 0  # They have this many rows more, for the prefix cache.
    kv_dtype: np.dtype | None = None  # By default, keys and values have the type of the weights.
    scopes: int = 1  # Every `Requests.scope` is less than this.

    @property
    def state_rows(self) -> int:
        """How many rows a recurrent state needs."""
        return self.rows + self.saved_states

    @property
    def pending_nodes(self) -> int:
        """How many draft nodes a recurrent state has to keep between a step's scoring and its commit."""
        return max(1, self.rows * MASK_BITS if self.nodes is None else self.nodes)


LayerState = KVPool | RecurrentState | None  # A layer that reads another's has None.


class KVCache(struct.PyTreeNode):
    """Each layer's state. Cache index i lies in slot table[i // page_size] * page_size + i % page_size of a pool.

    Sliding layers may have smaller pools, of window pages. A page has a window page only while it is within a window,
    and `window_table` says which. What that holds afterwards is never seen.
    """

    layers: tuple[LayerState, ...]
    window_table: Int[Array, " pages"] | None = None

    @property
    def page_size(self) -> int:
        return next(pool.page_size for pool in self.layers if isinstance(pool, KVPool))

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(state, RecurrentState) for state in self.layers)

    def replay(self, batch: TokenBatch, accepted: Int[Array, " size"]) -> "KVCache":
        """Takes the recurrent states through a batch of pending nodes, whose places among those are `accepted`."""
        places = functools.cache(functools.partial(Places.of, batch))
        return self._with_recurrent(lambda state: state.replay(places(state.history), accepted))

    def copy_state(self, source: Int[Array, ""], destination: Int[Array, ""]) -> "KVCache":
        """Copies one row of every recurrent layer."""
        return self._with_recurrent(lambda state: state.copy_row(source, destination))

    def table_for(self, pool: KVPool, table: Int[Array, "rows pages"]) -> Int[Array, "rows pages"]:
        """Returns the page table in this pool's own pages."""
        return self.window_table.at[table].get(mode="clip") if pool.slides and self.window_table is not None else table

    def slots(self, table: Int[Array, "rows pages"], row: Array, index: Array, live: Array) -> Array:
        """Returns the slots of these rows' cache indices, with NO_SLOT for those that are not live."""
        pages = table.at[row, index // self.page_size].get(mode="clip")
        return jnp.where(live, pages * self.page_size + index % self.page_size, NO_SLOT)

    def keep_paths(
        self,
        table: Int[Array, "rows pages"],
        root: Int[Array, " rows"],
        path: Int[Array, "rows nodes"],
        depth: Int[Array, " rows"],
        most: int,
    ) -> "KVCache":
        """Moves each row's entry root + path[d] to root + d, for d up to its depth. `most` bounds the depths' sum."""
        alike: dict[tuple[object, ...], dict[int, KVPool]] = {}
        for index, pool in enumerate(self.layers):
            if isinstance(pool, KVPool):
                alike.setdefault((pool.data.shape, pool.slides), {})[index] = pool
        layers = list(self.layers)
        for group in alike.values():
            pools = list(group.values())
            moves = self._moves(self.table_for(pools[0], table), root, path, depth, most)
            for index, pool in zip(group, keep_paths(pools, moves, pools[0].backend), strict=True):
                layers[index] = pool
        return self.replace(layers=tuple(layers))

    def _with_recurrent(self, change: Callable[[RecurrentState], RecurrentState]) -> "KVCache":
        layers = (change(state) if isinstance(state, RecurrentState) else state for state in self.layers)
        return self.replace(layers=tuple(layers))

    def _moves(self, table: Array, root: Array, path: Array, depth: Array, most: int) -> PathMoves:
        runs = Runs.of(depth, most)
        level = runs.index + 1
        node = path.at[runs.row, level].get(mode="clip")
        moves = runs.live & (node != level)
        source, destination = (self.slots(table, runs.row, root[runs.row] + offset, moves) for offset in (node, level))
        return PathMoves(table, root, path, depth, source, destination)
