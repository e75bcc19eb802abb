"""Pure functions from logits to tokens."""

from sdjax.sampling.rules import Rules
from sdjax.sampling.sampler import Context, Sampling, perturb, process, sample

__all__ = ["Context", "Rules", "Sampling", "perturb", "process", "sample"]
