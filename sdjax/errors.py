"""The exceptions that callers can tell apart. Any other bad input raises a plain ValueError."""


class PromptTooLongError(ValueError):
    """The prompt has more tokens than `max_model_len`."""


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
