"""Pure functions from logits to tokens."""

from sdjax.sampling.sampler import Sampling, draw, perturb, process

__all__ = ["Sampling", "draw", "perturb", "process"]
