"""The KV cache as a value: every operation returns the new one, and a step donates the old."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from sdjax.ops.attention import KVPool
from sdjax.ops.backend import Backend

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

    def move(self, source: Int[Array, " n"], destination: Int[Array, " n"]) -> "KVCache":
        return KVCache(tuple(pool.move(source, destination) for pool in self.layers))
