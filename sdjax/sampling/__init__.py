"""Pure functions from logits to tokens."""

from sdjax.sampling.processors import LogitsProcessors
from sdjax.sampling.sampler import Context, Sampling, perturb, process, sample

__all__ = ["Context", "LogitsProcessors", "Sampling", "perturb", "process", "sample"]
