"""The progress bar of `generate`."""

import time
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

_REFRESH = 0.2  # With nothing finishing, the speeds are redrawn after this many seconds.


class Progress:
    """A bar of finished choices, with the speeds of input and output. As in vLLM, a prompt counts for each choice."""

    def __init__(self, choices: int, use_tqdm: bool | Callable[..., Any]) -> None:
        make = use_tqdm if callable(use_tqdm) else tqdm
        self._bar = make(total=choices, desc="Processed prompts", dynamic_ncols=True) if use_tqdm else None
        self._started = self._shown = time.perf_counter()

    def update(self, newly_finished: int, input_tokens: int, output_tokens: int) -> None:
        """Advances the bar by the choices that have just finished. The counts of tokens are totals so far."""
        now = time.perf_counter()
        if self._bar is None or not (newly_finished or now - self._shown > _REFRESH):
            return
        seconds = now - self._started
        speeds = f"input: {input_tokens / seconds:.1f} tokens/s, output: {output_tokens / seconds:.1f} tokens/s"
        self._bar.set_postfix_str(speeds, refresh=not newly_finished)
        self._bar.update(newly_finished)
        self._shown = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
