"""Another import path for `sdjax.sampling_params`."""

from sdjax.sampling_params import SamplingParams
from sdjax.structured import StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
