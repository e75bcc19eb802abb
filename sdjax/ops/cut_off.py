"""Searches for the cut-off of top-k or top-p, which is several times cheaper than sorting the vocabulary."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from sdjax.ops.dispatch import Backend, operation
from sdjax.platform.control import by_platform

_BIN_BITS = 16
_BIN_WIDTH = 2**-12  # A rough cut may also keep tokens that are up to 0.03% less likely than the last that it should.
_INFINITY = 0x7F800000  # These are its bits.


@operation
def cut_off(
    logits: Float[Array, "rows vocab"], weights: Array, enough: Float[Array, " rows"], rough: bool, backend: Backend
) -> Float[Array, "rows 1"]:
    """Returns the highest value such that the logits at or above it weigh `enough`, or else -inf.

    No logit may be above 0. The weights are one for each logit, or one for all.
    If it may be `rough`, a GPU returns one that is a little lower, and takes four passes in place of sixteen.
    """
    distance, weights = jnp.abs(logits), jnp.broadcast_to(weights, logits.shape)
    on_cpu = functools.partial(_exact_distance, _search_by_bits)
    on_gpu = _rough_distance if rough else functools.partial(_exact_distance, _search_by_digits)
    return -by_platform(distance, weights, enough, cpu=on_cpu, gpu=on_gpu)[:, None]


def _exact_distance(search: Callable[..., Array], distance: Array, weights: Array, enough: Array) -> Array:
    """Non-negative floats order as their bits do, so the search fixes the bits of the distance, highest first."""
    found = search(jax.lax.bitcast_convert_type(distance, jnp.uint32), weights, enough)
    return jax.lax.bitcast_convert_type(jnp.minimum(found, _INFINITY), jnp.float32)


def _rough_distance(distance: Array, weights: Array, enough: Array) -> Array:
    """Sorts the distances into bins, of which the last has all that are far. Returns the end of the right bin."""
    last_bin = 2**_BIN_BITS - 1
    bins = jnp.minimum(distance / _BIN_WIDTH, last_bin).astype(jnp.uint32)
    found = _search_by_digits(bins, weights, enough, bits=_BIN_BITS, digit_bits=4)
    return jnp.where(found < last_bin, (found + 1) * _BIN_WIDTH, jnp.inf)


def _search_by_bits(distance: Array, weights: Array, enough: Array) -> UInt32[Array, " rows"]:
    """Returns the largest distance such that those below it weigh less than `enough`. Each pass finds one bit."""

    def narrow(found: Array, bit: Array) -> tuple[Array, None]:
        short = jnp.where(distance < (found | bit)[:, None], weights, 0).sum(1) < enough
        return jnp.where(short, found | bit, found), None

    bits = 1 << jnp.arange(30, -1, -1, jnp.uint32)
    return jax.lax.scan(narrow, jnp.zeros(len(distance), jnp.uint32), bits)[0]


def _search_by_digits(
    distance: Array, weights: Array, enough: Array, bits: int = 32, digit_bits: int = 2
) -> UInt32[Array, " rows"]:
    """Does the same for a GPU, where a pass costs its reading and a loop would cut the step's CUDA graph.

    Each pass tries all the values of a digit at once, so there are few enough to unroll. With 4 bits to a digit in
    place of 2, XLA takes three times as long to compile a pass.
    """

    def narrow(_: Array, search: tuple[Array, Array]) -> tuple[Array, Array]:
        # Behind the barrier all passes look alike, so XLA compiles their kernels only once.
        found, unit = jax.lax.optimization_barrier(search)
        bounds = [found + digit * unit for digit in range(1, 2**digit_bits)]
        short = [(below < enough).astype(jnp.uint32) for below in _weights_below(distance, weights, bounds)]
        return found + sum(short) * unit, unit >> digit_bits

    zeros = jnp.zeros(len(distance), jnp.uint32)
    highest_unit = zeros + 2 ** (bits - digit_bits)
    return jax.lax.fori_loop(0, bits // digit_bits, narrow, (zeros, highest_unit), unroll=True)[0]


def _weights_below(distance: Array, weights: Array, bounds: list[Array]) -> list[Array]:
    """Returns each row's weight below each bound. It is one reduction with several sums, so it reads a row once."""
    terms = [jnp.where(distance < bound[:, None], weights, 0) for bound in bounds]
    zeros = [jnp.zeros((), weights.dtype)] * len(terms)
    return jax.lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (1,))
