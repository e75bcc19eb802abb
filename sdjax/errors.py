"""What an engine raises when it cannot take a request. Bad input raises ValueError."""


class EngineNotReadyError(RuntimeError):
    """The engine lacks its weights or its cache for now. It serves again once it has them."""


class EngineAsleepError(EngineNotReadyError):
    """Some parts of the engine are asleep."""

    def __init__(self, parts: tuple[str, ...]) -> None:
        super().__init__(parts)
        self.parts = parts

    def __str__(self) -> str:
        return f"the engine is asleep ({', '.join(self.parts)}); call wake_up() first"


class EngineDeadError(RuntimeError):
    """The engine has been shut down, or a step has failed under an `AsyncLLM`."""
