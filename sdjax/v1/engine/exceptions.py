"""vLLM's import path."""

from sdjax.errors import EngineDeadError

__all__ = ["EngineDeadError"]
