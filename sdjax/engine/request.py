"""A request as the host knows it."""

import dataclasses
import time

from sdjax.outputs import RequestMetrics
from sdjax.params import SamplingParams


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """`tokens` holds only what has been read back. The device may be up to `unread` tokens further on."""

    tokens: list[int]  # the prompt, then the output
    prompt_length: int
    limit: int  # the length at which it ends
    params: SamplingParams
    seed: int
    eos_ids: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()  # with the EOS ids, unless those are ignored
    metrics: RequestMetrics = dataclasses.field(default_factory=lambda: RequestMetrics(time.time()))
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    # While it runs:
    row: int = -1
    pages: list[int] = dataclasses.field(default_factory=list)
    pages_sent: int = 0  # how many of them the device's table has
    prefill_left: int = 0  # tokens that no launched step has taken yet
    unread: int = 0
    draft_size: int = 0  # of the draft on the device, or a bound on it

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def output_ids(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def append(self, tokens: list[int], now: float) -> None:
        """Takes a step's tokens up to the first stop. A stop outranks the length limit."""
        self.metrics.first_token_time = self.metrics.first_token_time or now
        self.metrics.last_token_time = now
        for token in tokens:
            self.tokens.append(token)
            if token in self.stop_ids:
                return self.finish("stop", None if token in self.eos_ids else token)
            if len(self.tokens) >= self.limit:
                return self.finish("length")

    def finish(self, reason: str, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason, self.metrics.finished_time = reason, stop_reason, time.time()
