"""The progress bar of `generate`."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tqdm.auto import tqdm

from sdjax.core.scheduling.sequence import Request


class Progress:
    """As in vLLM, it counts a prompt once for each of its choices."""

    def __init__(self, requests: Sequence[Request], use_tqdm: bool | Callable[..., Any]) -> None:
        make = use_tqdm if callable(use_tqdm) else tqdm
        self._bar = make(total=len(requests), desc="Processed prompts", dynamic_ncols=True) if use_tqdm else None
        self._started = self._shown = time.perf_counter()
        self._lengths = {request: request.prompt_length for request in requests}
        self._input_tokens = self._output_tokens = 0

    def update(self, advanced: Iterable[Request]) -> None:
        if self._bar is None:
            return
        finished = 0
        for request in advanced:
            if (before := self._lengths.get(request)) is None:  # another caller's
                continue
            self._input_tokens += before * (before == request.prompt_length)
            self._output_tokens += len(request.tokens) - before
            self._lengths[request] = len(request.tokens)
            finished += request.finished
        now = time.perf_counter()
        if finished or now - self._shown > 0.2:
            speeds = [tokens / (now - self._started) for tokens in (self._input_tokens, self._output_tokens)]
            self._bar.set_postfix_str(
                "input: {:.1f} tokens/s, output: {:.1f} tokens/s".format(*speeds), refresh=not finished
            )
            self._bar.update(finished)
            self._shown = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
