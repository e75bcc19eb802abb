"""vLLM's import path."""

from sdjax.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
