"""A request as the host knows it: one choice for one prompt."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from sdjax.frontend.tracer import Tracer
from sdjax.outputs import Logprob, RequestMetrics
from sdjax.params import SamplingParams
from sdjax.text.detokenizer import Detokenizer
from sdjax.text.grammar import GrammarMatcher


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """`tokens` holds only what has been read back. The device may be up to `unread` tokens further on."""

    tokens: list[int]  # the prompt, then the output
    prompt_length: int
    limit: int  # the length at which it ends
    params: SamplingParams
    seed: int
    choice: int = 0
    eos_ids: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()  # with the EOS ids, unless those are ignored
    bad_words: Sequence[Sequence[int]] = ()
    salt: bytes | None = b""  # requests with the same salt share pages; None shares nothing

    # What it has produced, beside tokens. None where that was not asked for.
    detokenizer: Detokenizer | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    tracer: Tracer | None = None
    metrics: RequestMetrics = dataclasses.field(default_factory=lambda: RequestMetrics(time.time()))
    num_cached_tokens: int = 0
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    # While it runs:
    grammar: GrammarMatcher | None = None
    filtered: bool = dataclasses.field(init=False)  # it needs the variant of sampling that has rules and filters
    row: int = -1
    pages: list[int] = dataclasses.field(default_factory=list)
    pages_sent: int = 0  # how many of them the device's table has
    prefill_left: int = 0  # tokens that no launched step has taken yet
    unread: int = 0
    draft_size: int = 0  # of the draft on the device, or a bound on it
    gains: Any = None  # for the planner: the chance of each of its nodes, or an estimate
    lag: int = 0  # a bound on the tokens that its drafter has still to absorb
    digests: list[bytes] = dataclasses.field(default_factory=list)  # of its full pages, as far as was needed
    registered: tuple[int, int] = (0, 0)  # how many pages the prefix cache has been offered, and how many as drafted

    def __post_init__(self) -> None:
        self.filtered = self.params.is_filtered or self.params.has_rules or self.grammar is not None

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def output_ids(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    def append(self, tokens: list[int], now: float) -> None:
        """Takes a step's tokens up to the first stop, as if each had come alone. A stop outranks the length limit."""
        self.metrics.first_token_time = self.metrics.first_token_time or now
        self.metrics.last_token_time = now
        for token in tokens:
            self.tokens.append(token)
            if token in self.stop_ids:
                return self.finish("stop", None if token in self.eos_ids and not self.params.ignore_eos else token)
            last = len(self.tokens) >= self.limit
            if self.params.stop and self.detokenizer and (found := self.detokenizer.find_stop(self.tokens, last)):
                return self.finish("stop", found)
            if last:
                return self.finish("length")

    def finish(self, reason: str, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason, self.metrics.finished_time = reason, stop_reason, time.time()

    def text(self) -> str:
        """All of it once the request has finished; until then, the part that can no longer change."""
        if self.detokenizer is None:
            return ""
        by_id = self.finish_reason == "stop" and not isinstance(self.stop_reason, str)
        hidden = by_id and not self.params.include_stop_str_in_output
        return self.detokenizer.text(self.tokens, len(self.tokens) - hidden, self.finished)
