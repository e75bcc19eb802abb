"""Ways to skip needless work on CPU, where a branch is free and arithmetic is dear.

On a GPU a data-dependent branch or loop stalls the host and undoes async scheduling, so there each just does the work.

A counted loop costs a GPU a graph launch for each trip, so short ones are unrolled. XLA's own option for that,
`xla_gpu_command_buffer_unroll_loops`, is no substitute: jax 0.10 forgets it in a stored program, and before jax 0.12 a
program with nested loops gets no graph at all under it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_T = TypeVar("_T")
_CHUNK = 256  # A CPU searches a row in chunks of this many scores.

# Under `with gpu_branches(True)` a CPU traces what a GPU would, so that tests can run it. jit's caches know of it.
gpu_branches = jax.make_user_context(default_value=False)
# Under `with only_for_cpu(True)` the program is known to be for a CPU, which saves tracing the GPU's branches too.
only_for_cpu = jax.make_user_context(default_value=False)


def by_platform(*args: Any, cpu: Callable[..., _T], gpu: Callable[..., _T]) -> _T:
    """Returns cpu(*args) on a CPU, and gpu(*args) on any other platform."""
    if gpu_branches.value:
        return gpu(*args)
    return cpu(*args) if only_for_cpu.value else jax.lax.platform_dependent(*args, cpu=cpu, default=gpu)


def only_if(needed: Bool[Array, ""], change: Callable[[_T], _T], value: _T) -> _T:
    """Returns change(value), which must equal `value` when it is not `needed`. A CPU then skips it."""
    return by_platform(value, cpu=lambda x: jax.lax.cond(needed, change, lambda x: x, x), gpu=change)


def map_rows(function: Callable[..., _T], live: Int[Array, ""], *args: Any) -> _T:
    """Returns function(*args), for a function that treats rows apart. Rows from `live` on are undefined.

    A CPU takes one row at a time: padding costs nothing, a row stays in cache, and `only_if` decides for each row.
    """

    def one_by_one(*args: Any) -> _T:
        def fill(row: Array, results: _T) -> _T:
            result = function(*jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, row, 1), args))
            return jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, row, 0), results, result)

        rows = len(jax.tree.leaves(args)[0])
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))
        return jax.lax.fori_loop(0, jnp.minimum(live, rows), fill, empty)

    return by_platform(*args, cpu=one_by_one, gpu=function)


def short_loop(first: int, stop: int, body: Callable[[Any, _T], _T], value: _T) -> _T:
    """Runs `fori_loop` with a small body. A GPU unrolls it, which saves the kernels for its counter and its copies."""

    def looped(value: _T, unroll: bool) -> _T:
        return jax.lax.fori_loop(first, stop, body, value, unroll=unroll)

    return by_platform(value, cpu=lambda x: looped(x, False), gpu=lambda x: looped(x, True))


def loop_while(
    first: int,
    stop: int,
    wanted: Callable[[Any, _T], Array],
    body: Callable[[Any, _T], _T],
    value: _T,
    unroll: bool = False,
) -> _T:
    """Runs `fori_loop`, which a CPU leaves as soon as another round is not `wanted`. A GPU may `unroll` it."""

    def leaving_early(value: _T) -> _T:
        def goes_on(loop: tuple[Any, _T]) -> Array:
            return (loop[0] < stop) & wanted(*loop)

        return jax.lax.while_loop(goes_on, lambda loop: (loop[0] + 1, body(*loop)), (first, value))[1]

    return by_platform(value, cpu=leaving_early, gpu=lambda x: jax.lax.fori_loop(first, stop, body, x, unroll=unroll))


def once(function: Callable[[Array], Array], indices: Int[Array, " n"]) -> Array:
    """Returns function(indices) for non-negative indices, in a form that XLA computes only once.

    XLA's CPU compiler repeats cheap-looking work, cosines included, in every consumer, and sees through an
    optimization barrier. It cannot see through a branch.
    """

    def behind_branch(indices: Array) -> Array:
        return jax.lax.cond(indices[0] >= 0, function, lambda x: jnp.zeros_like(function(x)), indices)

    return by_platform(indices, cpu=behind_branch, gpu=function)


def after(result: Array, indices: Int[Array, " n"]) -> Int[Array, " n"]:
    """Returns the non-negative `indices` unchanged, with a false dependency that makes XLA compute `result` first."""
    return jnp.where(jnp.isnan(result.reshape(-1)[0]), jnp.maximum(indices, 0), indices)


def argmax(scores: Float[Array, "rows n"]) -> Int[Array, " rows"]:
    """Returns the index of each row's first largest score.

    XLA's CPU argmax is not vectorised but its max is, so a CPU finds the chunk first.
    """

    def by_chunks(scores: Array) -> Array:
        padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % _CHUNK)), constant_values=-jnp.inf)
        chunks = padded.reshape(len(scores), -1, _CHUNK)
        chunk = chunks.max(2).argmax(1)
        within = jnp.take_along_axis(chunks, chunk[:, None, None], 1)[:, 0].argmax(1)
        return jnp.minimum(chunk * _CHUNK + within, scores.shape[1] - 1)

    return by_platform(scores, cpu=by_chunks, gpu=lambda scores: scores.argmax(1))


def top_k(scores: Float[Array, "rows n"], k: int) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """Returns `jax.lax.top_k`. The k largest lie in the k chunks with the largest maxima, so a CPU searches only those.

    If the values are then sliced, XLA's CPU compiler sorts those chunks whole, which is slow for a large k.
    """
    size = _CHUNK // 4

    def by_chunks(scores: Array) -> tuple[Array, Array]:
        padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % size)), constant_values=-jnp.inf)
        chunks = padded.reshape(len(scores), -1, size)
        chunk = jax.lax.top_k(chunks.max(2), k)[1]
        best, place = jax.lax.top_k(jnp.take_along_axis(chunks, chunk[:, :, None], 1).reshape(len(scores), -1), k)
        index = jnp.take_along_axis(chunk, place // size, 1) * size + place % size
        return best, jnp.minimum(index, scores.shape[1] - 1)

    def whole(scores: Array) -> tuple[Array, Array]:
        best, place = jax.lax.top_k(scores, k)
        return best, place

    if scores.shape[1] < 4 * k * size:
        return whole(scores)
    return by_platform(scores, cpu=by_chunks, gpu=whole)
