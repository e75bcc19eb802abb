"""Searches and sums over a row of scores, which has one for each token of a vocabulary."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sdjax.ops.dispatch import Backend, operation
from sdjax.platform import control


@operation
def largest(scores: Float[Array, "rows n"], backend: Backend) -> Float[Array, "rows 1"]:
    """Returns each row's largest score, or NaN if it has one."""
    return scores.max(1, keepdims=True)


@operation
def argmax(scores: Float[Array, "rows n"], backend: Backend) -> Int[Array, " rows"]:
    """Returns the index of each row's first largest score."""
    return control.argmax(scores)


@operation
def top_k(
    scores: Float[Array, "rows n"], k: int, backend: Backend
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """Returns each row's k largest scores, the largest first, and their indices."""
    return control.top_k(scores, k)


@operation
def sum_of_exponentials(scores: Float[Array, "rows n"], backend: Backend) -> Float[Array, " rows"]:
    """Returns the sum of exp(score) over each row. No score may be above 0."""
    return jnp.exp(scores).sum(1)
