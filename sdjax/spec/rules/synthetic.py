"""Acceptance at a stated rate, as in vLLM. It is for timing a drafter that is not trained yet; the text is nonsense."""

import dataclasses
import itertools

import jax.numpy as jnp
from jaxtyping import Array

from sdjax.spec.rules.lenient import Guess


@dataclasses.dataclass(frozen=True)
class Synthetic:
    """Keeps tokens by chance, whatever they are. `rates[i]` is the chance that the first i + 1 are all kept."""

    rates: tuple[float, ...]

    @classmethod
    def of_length(cls, length: float) -> "Synthetic":
        """Returns the rule under which a step yields this many tokens on average, with the least variance."""
        sure, fraction = divmod(length - 1, 1)
        return cls((1.0,) * int(sure) + (fraction,))

    def __call__(self, guess: Guess) -> Array:
        given_parent = [rate / before if before else 0.0 for before, rate in itertools.pairwise((1.0, *self.rates))]
        return guess.uniform < jnp.array([*given_parent, 0.0]).at[guess.depth - 1].get(mode="clip")
