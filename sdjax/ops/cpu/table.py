"""The operations that have a C++ kernel. There is one table for each instruction set, which is also its name.

Each function has the arguments of the reference of its name, whose docstring says what it does.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.ops.attention import KVPool, PathMoves
from sdjax.ops.cpu.matrices import make_block_matrix, make_matrix
from sdjax.ops.cpu.native import INSTRUCTION_SETS, kernel, storage_code
from sdjax.ops.dispatch import Backend, KernelTable
from sdjax.ops.heads import Heads
from sdjax.ops.layout import Layout
from sdjax.ops.low_rank import LowRank
from sdjax.ops.norm import with_offset
from sdjax.ops.recurrence import DeltaInputs
from sdjax.ops.tokenwise import SwigluClamp


def normalize(x: Array, weight: Array | None, eps: float, backend: Backend) -> Array:
    factors = jnp.zeros(0) if weight is None else weight
    return kernel("norm", backend.kernels, x.shape)(x, factors, eps=np.float32(eps))


def add_and_norm(
    x: Array, update: Array, weight: Array, offset: float, eps: float, backend: Backend
) -> Sequence[Array]:
    scales = with_offset(weight, offset)
    return kernel("add_and_norm", backend.kernels, x.shape, x.shape)(x, update.sum(0), scales, eps=np.float32(eps))


def gated(activation: str, gate: Array, up: Array, backend: Backend) -> Array:
    both = jnp.concatenate([gate, up], axis=-1)  # If they are the halves of one product, XLA copies nothing.
    return kernel("gate", backend.kernels, gate.shape)(both, is_gelu=activation == "gelu")


def clamped_swiglu(clamp: SwigluClamp, gate: Array, up: Array, backend: Backend) -> Array:
    both = jnp.concatenate([gate, up], axis=-1)
    activate = kernel("clamped_swiglu", backend.kernels, gate.shape)
    return activate(both, limit=np.float32(clamp.limit), alpha=np.float32(clamp.alpha))


def softmax(logits: Array, backend: Backend) -> Array:
    return kernel("softmax", backend.kernels, logits.shape)(logits)


def weighted_sum(rows: Array, weights: Array, backend: Backend) -> Array:
    return kernel("weighted_sum", backend.kernels, (len(rows), rows.shape[2]))(rows, weights)


def low_rank_terms(adapters: LowRank, x: Array, widths: Sequence[int], backend: Backend) -> list[Array]:
    multiply = kernel("low_rank", backend.kernels, (len(x), sum(widths)))
    terms = multiply(x, adapters.down, adapters.up, adapters.slot, widths=np.array(widths, np.int64))
    return jnp.split(terms, np.cumsum(widths)[:-1], axis=1)


def rotate_and_write(pool: KVPool, slots: Array, heads: Heads, backend: Backend) -> tuple[Array, KVPool]:
    size = pool.data.shape[-1]
    parts = jnp.concatenate(heads.parts, axis=2).sum(0)  # If they were cut from one product, XLA copies nothing.
    biases, norms = (jnp.concatenate(arrays) if arrays else jnp.zeros(0) for arrays in (heads.biases, heads.norms))
    query_shape = (len(parts), heads.parts[0].shape[2] // size, size)
    arrays, structure = jax.tree.flatten(pool)
    aliases = {5 + index: 1 + index for index in range(len(arrays))}
    q, *written = kernel("rotate_and_write", backend.kernels, query_shape, *arrays, aliases=aliases)(
        *(parts, biases, norms, heads.angles, slots, *arrays),
        storage=storage_code(pool.dtype),
        eps=np.float32(heads.eps),
        query_scale=np.float32(heads.query_scale),
        value_norm=heads.value_norm,
    )
    return q, jax.tree.unflatten(structure, written)


def rotate_queries(pool: KVPool, heads: Heads, backend: Backend) -> Array:
    no_heads = jax.tree.map(lambda array: array[:0, :0], pool)
    return rotate_and_write(no_heads, jnp.zeros(heads.angles.shape[1], jnp.int32), heads, backend)[0]


def tile_tokens(backend: Backend, group: int, size: int, tokens: int) -> int:
    return min(tokens, 32)


def attention(q: Array, pool: KVPool, layout: Layout, sinks: Array | None, tile: int, backend: Backend) -> Array:
    attend = kernel("attention", backend.kernels, q.shape)
    sinks = jnp.zeros(0) if sinks is None else sinks
    arrays = q.astype(jnp.float32), sinks.astype(jnp.float32), *layout, *jax.tree.leaves(pool)
    return attend(*arrays, storage=storage_code(pool.dtype), page_size=np.int32(pool.page_size)).astype(q.dtype)


def keep_paths(pools: list[KVPool], moves: PathMoves, backend: Backend) -> list[KVPool]:
    arrays, structure = jax.tree.flatten(pools)
    aliases = {2 + index: index for index in range(len(arrays))}
    moved = kernel("move_slots", backend.kernels, *arrays, aliases=aliases)(moves.source, moves.destination, *arrays)
    return jax.tree.unflatten(structure, jax.tree.leaves(moved))


def untouched_zeros(shape: tuple[int, ...], dtype: np.dtype, backend: Backend) -> Array:
    return kernel("zeros", backend.kernels, jax.ShapeDtypeStruct(shape, dtype))()


def advance_spans(
    states: Array, inputs: DeltaInputs, spans: Array, operand_dtype: Any, backend: Backend
) -> Sequence[Array]:
    return kernel("advance", backend.kernels, inputs.v, states, aliases={0: 1})(states, *inputs, spans)


def score_spans(states: Array, inputs: DeltaInputs, bits: Array, spans: Array, width: int, backend: Backend) -> Array:
    return kernel("score_nodes", backend.kernels, inputs.v)(states, *inputs, spans, bits)


def top_k(scores: Array, k: int, backend: Backend) -> tuple[Array, Array]:
    shape = (len(scores), k)
    search = kernel("top_k", backend.kernels, shape, jax.ShapeDtypeStruct(shape, np.int32))
    best, indices = search(scores.astype(jnp.float32))
    return best, indices


def largest(scores: Array, backend: Backend) -> Array:
    return top_k(scores, 1, backend)[0]


def argmax(scores: Array, backend: Backend) -> Array:
    return top_k(scores, 1, backend)[1][:, 0]


def sum_of_exponentials(scores: Array, backend: Backend) -> Array:
    return kernel("sum_of_exponentials", backend.kernels, (len(scores),))(scores.astype(jnp.float32))


def cut_off(logits: Array, weights: Array, enough: Array, rough: bool, backend: Backend) -> Array:
    arguments = logits, jnp.broadcast_to(weights, logits.shape), enough
    return kernel("cut_off", backend.kernels, (len(logits), 1))(*(one.astype(jnp.float32) for one in arguments))


def best_matches(
    store: Array, shown: Array, tokens: Array, length: Array, recent: Array, count: int, backend: Backend
) -> Array:
    search = kernel("best_matches", backend.kernels, jax.ShapeDtypeStruct((len(tokens), count), np.int32))
    return search(store, shown, tokens, length, recent)


# With these, every sum of a layer is taken in one order, so a token's result has the same bits in any batch.
_FOR_SAME_BITS = (
    normalize,
    add_and_norm,
    gated,
    clamped_swiglu,
    softmax,
    weighted_sum,
    low_rank_terms,
    rotate_and_write,
    rotate_queries,
)
_SEARCHES = (top_k, largest, argmax, sum_of_exponentials, cut_off, best_matches)
_ON_WHOLE_POOLS = (keep_paths, untouched_zeros)
_ON_ANY_BACKEND = (make_matrix, make_block_matrix, tile_tokens, attention, advance_spans, score_spans)
_OPERATIONS: dict[str, Any] = {
    one.__name__: one for one in (*_FOR_SAME_BITS, *_SEARCHES, *_ON_WHOLE_POOLS, *_ON_ANY_BACKEND)
}


def _supports(operation: str, backend: Backend) -> bool:
    """Returns whether the kernel serves this backend.

    XLA cannot split a kernel over a mesh, and those for the same bits take only float32 activations. A CPU that mimics
    a GPU searches as that would.
    """
    function = _OPERATIONS[operation]
    if function in (*_FOR_SAME_BITS, *_SEARCHES) and backend.mimics_gpu:
        return False
    return function in _ON_ANY_BACKEND or backend.mesh is None


CPU_TABLES = [
    KernelTable(name, _OPERATIONS, _supports, is_checked=False, has_fast_int8=True) for name in INSTRUCTION_SETS
]
