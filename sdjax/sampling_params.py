"""vLLM's import path for these two."""

from sdjax.params import SamplingParams
from sdjax.structured import StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
