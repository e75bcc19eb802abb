"""vLLM's import path for `FlexibleArgumentParser`."""

from sdjax.compat.command_line import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
