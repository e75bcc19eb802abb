"""Speculative decoding for language models, in JAX."""

from sdjax._utils import command, versions  # noqa: F401  They act on import, and before flax is imported.
from sdjax.async_llm import AsyncLLM, AsyncLLMEngine
from sdjax.frontend.engine_args import AsyncEngineArgs, EngineArgs
from sdjax.frontend.llm_engine import LLMEngine
from sdjax.inputs import TextPrompt, TokensPrompt
from sdjax.llm import LLM
from sdjax.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, SpecStats, ToolCall
from sdjax.sampling_params import RequestOutputKind, SamplingParams
from sdjax.structured import StructuredOutputsParams
from sdjax.tracing import Trace

__version__ = "0.2.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "LLMEngine",
    "Logprob",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SpecStats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "Trace",
]
