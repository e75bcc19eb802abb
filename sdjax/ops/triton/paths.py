"""Moves the keys and values of each accepted path of a tree into line, in all layers at once."""

import functools

import triton
import triton.language as tl
from jaxtyping import Array

from sdjax.ops.attention import KVPool, PathMoves
from sdjax.ops.dispatch import COLUMNS, WHOLE, Backend
from sdjax.ops.triton.launch import InPlace, launch


def keep_paths(pools: list[KVPool], moves: PathMoves, backend: Backend) -> list[KVPool]:
    paths = moves.table, moves.root, moves.path, moves.depth
    own = functools.partial(_move, page_size=pools[0].page_size, backend=backend)
    move = backend.on_each_device(own, (COLUMNS, WHOLE), COLUMNS)
    data = move(tuple(pool.for_kernels for pool in pools), paths)
    exponents = tuple(pool.exponents for pool in pools)
    if exponents[0] is not None:
        exponents = move(exponents, paths)
    moved = zip(pools, data, exponents, strict=True)
    return [pool.replace(data=pool.stored(values), exponents=scales) for pool, values, scales in moved]


def _move(arrays: tuple[Array, ...], paths: tuple[Array, ...], page_size: int, backend: Backend) -> tuple[Array, ...]:
    table, _, path, _ = paths
    entry = arrays[0].size // len(arrays[0])
    block = min(2048, triton.next_power_of_2(entry))
    grid = (len(table), len(arrays), triton.cdiv(entry, block))
    sizes = {"LAYERS": len(arrays), "TABLE_WIDTH": table.shape[1], "NODES": path.shape[1], "PAGE": page_size}
    outputs = [tuple(map(InPlace, arrays))]
    return launch(move_paths, backend, grid, [*paths, arrays], outputs, ENTRY=entry, BLOCK=block, **sizes)[0]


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
    """Moves one row's path in one layer.

    A node never lies before its depth, so from the root down no move overwrites what a later one reads.
    """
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
