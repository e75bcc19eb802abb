"""Speculative decoding for language models, in JAX."""

from sdjax.inputs import TextPrompt, TokensPrompt
from sdjax.llm import LLM
from sdjax.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, SpecStats
from sdjax.params import SamplingParams
from sdjax.structured import StructuredOutputsParams
from sdjax.tracing import Trace

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "SpecStats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "Trace",
]
