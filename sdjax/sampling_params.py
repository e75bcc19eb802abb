"""vLLM's import path for `SamplingParams`."""

from sdjax.params import SamplingParams

__all__ = ["SamplingParams"]
