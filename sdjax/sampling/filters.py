"""top-k and top-p, by searching for the cut-off: several times cheaper than sorting the vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def top_k(logits: Float[Array, "rows vocab"], k: Int[Array, " rows"]) -> Float[Array, "rows vocab"]:
    """Keeps the k best and their ties; k = 0 keeps all. Each row's largest logit must be 0."""
    cut = _cut_off(logits, jnp.float32(1), k.astype(jnp.float32))
    return jnp.where((logits < cut) & (k > 0)[:, None], -jnp.inf, logits)


def top_p(logits: Float[Array, "rows vocab"], p: Float[Array, " rows"]) -> Float[Array, "rows vocab"]:
    """Keeps the fewest best that hold a share p of the probability. Each row's largest logit must be 0."""
    weights = jnp.exp(logits)
    cut = _cut_off(logits, weights, p * weights.sum(1))
    return jnp.where((logits < cut) & (p < 1)[:, None], -jnp.inf, logits)


def _cut_off(logits: Array, weights: Array, enough: Array) -> Float[Array, "rows 1"]:
    """Returns the highest value such that the logits at or above it weigh `enough`.

    Non-negative floats order as their bits do, so the search fixes one bit of the distance below 0 at a time.
    """
    distance = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def narrow(found: Array, bit: Array) -> tuple[Array, None]:
        short = jnp.where(distance < (found | bit)[:, None], weights, 0).sum(1) < enough
        return jnp.where(short, found | bit, found), None

    found, _ = jax.lax.scan(narrow, jnp.zeros(len(logits), jnp.int32), 1 << jnp.arange(30, -1, -1))
    return -jax.lax.bitcast_convert_type(jnp.minimum(found, 0x7F800000), jnp.float32)[:, None]
