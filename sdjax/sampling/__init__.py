"""Pure functions from logits to tokens."""

from sdjax.sampling.sampler import Sampling, perturb, process, sample

__all__ = ["Sampling", "perturb", "process", "sample"]
