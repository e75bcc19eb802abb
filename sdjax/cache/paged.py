"""The KV cache as a value: every operation returns the new one, and a step donates the old."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from sdjax.cache.batch import Runs
from sdjax.ops.attention import KVPool
from sdjax.ops.backend import COLUMNS, WHOLE, Backend

NO_SLOT = 2**31 - 1  # past the end of any pool, so a write to it is dropped


@dataclasses.dataclass(frozen=True)
class Paging:
    """The sizes that a target and its drafter share, since one page table serves both."""

    rows: int  # requests that can run at once
    num_pages: int
    page_size: int = 16


class KVCache(struct.PyTreeNode):
    """A request's cache index i lies in slot table[i // page_size] * page_size + i % page_size of each layer's pool."""

    layers: tuple[KVPool, ...]

    @classmethod
    def empty(
        cls, paging: Paging, layers: int, kv_heads: int, head_size: int, dtype: np.dtype, backend: Backend
    ) -> "KVCache":
        shape = (paging.num_pages * paging.page_size, backend.held_heads(kv_heads), 2, head_size)
        storage = backend.storage_dtype(dtype)
        return cls(tuple(KVPool(jnp.zeros(shape, storage), dtype, paging.page_size, backend) for _ in range(layers)))

    @property
    def page_size(self) -> int:
        return self.layers[0].page_size

    def slots(self, table: Int[Array, "rows pages"], row: Array, index: Array, live: Array) -> Array:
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
        if self.layers[0].backend.kernels == "triton":
            return self._keep_paths_in_one_kernel(table, root, path, depth)
        runs = Runs.of(depth, most)
        level = runs.index + 1
        node = path.at[runs.row, level].get(mode="clip")
        moves = runs.live & (node != level)
        source, destination = (self.slots(table, runs.row, root[runs.row] + offset, moves) for offset in (node, level))
        return KVCache(tuple(pool.move(source, destination) for pool in self.layers))

    def _keep_paths_in_one_kernel(self, table: Array, root: Array, path: Array, depth: Array) -> "KVCache":
        from sdjax.ops.gpu_kernels.paths import keep_paths

        backend = self.layers[0].backend
        keep = functools.partial(keep_paths, page_size=self.page_size, backend=backend)
        keep_on_each = backend.on_each_device(keep, (COLUMNS, WHOLE, WHOLE, WHOLE, WHOLE), COLUMNS)
        moved = keep_on_each([pool.values for pool in self.layers], table, root, path, depth)
        return KVCache(tuple(pool.replace(data=pool.stored(new)) for pool, new in zip(self.layers, moved, strict=True)))
