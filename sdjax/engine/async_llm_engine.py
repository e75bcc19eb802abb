"""vLLM's import path."""

from sdjax.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
