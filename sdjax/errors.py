"""The exceptions that callers can tell apart. Any other bad input raises a plain ValueError."""

import traceback
from typing import Any


class PromptTooLongError(ValueError):
    """The prompt has more tokens than `max_model_len`. Of a text too long to tokenize, `tokens` is a lower bound."""

    def __init__(self, message: str, tokens: int, max_model_len: int) -> None:
        super().__init__(message, tokens, max_model_len)
        self.tokens = tokens
        self.max_model_len = max_model_len

    def __str__(self) -> str:
        return str(self.args[0])


class EngineNotReadyError(RuntimeError):
    """The engine lacks its weights or its cache for now. It serves again once it has them."""


class EngineAsleepError(EngineNotReadyError):
    """The engine cannot run because `parts` of it, such as its weights, are asleep."""

    def __init__(self, parts: tuple[str, ...]) -> None:
        super().__init__(parts)
        self.parts = parts

    def __str__(self) -> str:
        return f"the engine is asleep ({', '.join(self.parts)}); call wake_up() first"


class EngineDeadError(RuntimeError):
    """The engine has been shut down, or a step has failed under an `AsyncLLM`."""


class ProposerError(RuntimeError):
    """A `HostProposer` has raised an exception, which is then the cause of this one, or has returned no draft."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the cause's traceback as a note, since a cause does not cross from a replica's process."""
        notes = ["".join(traceback.format_exception(self.__cause__))] if self.__cause__ else []
        return type(self), self.args, {"__notes__": getattr(self, "__notes__", notes)}
