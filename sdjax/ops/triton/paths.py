"""Moves the keys and values of each accepted path of a tree into line, in all layers at once."""

from collections.abc import Sequence

import triton
import triton.language as tl
from jaxtyping import Array, Int

from sdjax.ops.backend import Backend
from sdjax.ops.triton.launch import InPlace, launch


def keep_paths(
    pools: Sequence[Array],
    table: Int[Array, "rows pages"],
    root: Int[Array, " rows"],
    path: Int[Array, "rows nodes"],
    depth: Int[Array, " rows"],
    page_size: int,
    backend: Backend,
) -> tuple[Array, ...]:
    entry = pools[0].size // len(pools[0])
    block = min(2048, triton.next_power_of_2(entry))
    return launch(
        move_paths,
        backend,
        (len(table), len(pools), triton.cdiv(entry, block)),
        [table, root, path, depth, tuple(pools)],
        [tuple(map(InPlace, pools))],
        LAYERS=len(pools),
        TABLE_WIDTH=table.shape[1],
        NODES=path.shape[1],
        PAGE=page_size,
        ENTRY=entry,
        BLOCK=block,
    )[0]


@triton.jit
def move_paths(
    table_ptr,
    root_ptr,
    path_ptr,
    depth_ptr,
    old_pool_ptrs,
    pool_ptrs,
    LAYERS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    NODES: tl.constexpr,
    PAGE: tl.constexpr,
    ENTRY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A node never lies before its depth. So from the root down, no move overwrites what a later one reads."""
    row = tl.program_id(0)
    pool = pool_ptrs[0]
    for layer in tl.static_range(1, LAYERS):
        if tl.program_id(1) == layer:
            pool = pool_ptrs[layer]
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    pages, root = table_ptr + row * TABLE_WIDTH, tl.load(root_ptr + row)
    for depth in range(1, tl.load(depth_ptr + row) + 1):
        node = tl.load(path_ptr + row * NODES + depth)
        if node != depth:
            source, destination = _slot(pages, root + node, PAGE), _slot(pages, root + depth, PAGE)
            entry = tl.load(pool + source * ENTRY + column, column < ENTRY)
            tl.store(pool + destination * ENTRY + column, entry, column < ENTRY)


@triton.jit
def _slot(pages, index, PAGE: tl.constexpr):
    return tl.load(pages + index // PAGE).to(tl.int64) * PAGE + index % PAGE
