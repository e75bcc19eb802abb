"""Speculative decoding for language models, in JAX."""

from sdjax.llm import LLM
from sdjax.outputs import CompletionOutput, RequestMetrics, RequestOutput, SpecStats
from sdjax.params import SamplingParams

__version__ = "0.1.0"

__all__ = ["LLM", "CompletionOutput", "RequestMetrics", "RequestOutput", "SamplingParams", "SpecStats"]
