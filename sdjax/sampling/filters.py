"""top-k and top-p."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sdjax.ops.cut_off import cut_off
from sdjax.ops.dispatch import NO_KERNELS, Backend


def top_k(
    logits: Float[Array, "rows vocab"], k: Int[Array, " rows"], rough: bool = False, backend: Backend = NO_KERNELS
) -> Float[Array, "rows vocab"]:
    """Keeps the k best and their ties; k = 0 keeps all. Each row's largest logit must be 0."""
    cut = cut_off(logits, jnp.float32(1), k.astype(jnp.float32), rough, backend)
    return jnp.where((logits < cut) & (k > 0)[:, None], -jnp.inf, logits)


def top_p(
    logits: Float[Array, "rows vocab"], p: Float[Array, " rows"], rough: bool = False, backend: Backend = NO_KERNELS
) -> Float[Array, "rows vocab"]:
    """Keeps the fewest best that hold a share p of the probability. Each row's largest logit must be 0."""
    weights = jnp.exp(logits)
    cut = cut_off(logits, weights, p * weights.sum(1), rough, backend)
    return jnp.where((logits < cut) & (p < 1)[:, None], -jnp.inf, logits)
