"""vLLM's import path."""

from sdjax.frontend.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
