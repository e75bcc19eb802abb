"""Typical acceptance, from Medusa (Cai et al. 2024)."""

import dataclasses

import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array

from sdjax.spec.rules.lenient import Guess


@dataclasses.dataclass(frozen=True)
class Typical:
    """Keeps a token that the target finds likely enough. The bar is lower where the target is unsure."""

    threshold: float
    alpha: float

    def __call__(self, guess: Guess) -> Array:
        entropy = entr(guess.probs).sum()
        return guess.prob > jnp.minimum(self.threshold, self.alpha * jnp.exp(-entropy))
