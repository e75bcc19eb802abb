"""What one contender took for one batch of prompts, and its speeds over many."""

import dataclasses
from collections.abc import Callable, Sequence

from sdjax.acceptance import DepthCounts
from sdjax.outputs import SpecStats


@dataclasses.dataclass(frozen=True)
class Timing:
    """What one contender took for one batch of prompts."""

    prompt_tokens: int
    first_token_seconds: float  # It lasts until the first token of any of them.
    decode_seconds: float  # It lasts from then to the end.
    outputs: list[list[int]]
    steps: int | None = None  # These are the decode steps of all the requests.
    texts: list[str] = dataclasses.field(default_factory=list)
    stats: SpecStats | None = None
    depths: DepthCounts = dataclasses.field(default_factory=DepthCounts)


Contender = Callable[[list[list[int]]], Timing]


@dataclasses.dataclass(frozen=True)
class Summary:
    """One contender's speeds over some batches."""

    tokens_per_second: float  # It counts from each request's first token on.
    overall_tokens_per_second: float  # It includes the time of the prefill.
    prefill_tokens_per_second: float
    first_token_seconds: float
    tokens_per_step: float | None

    @classmethod
    def of(cls, timings: Sequence[Timing]) -> "Summary":
        requests = sum(len(one.outputs) for one in timings)
        tokens = sum(len(output) for one in timings for output in one.outputs)
        first = sum(one.first_token_seconds for one in timings)
        decode = sum(one.decode_seconds for one in timings)
        steps = sum(one.steps or 0 for one in timings)
        return cls(
            (tokens - requests) / decode if decode else 0.0,
            tokens / (first + decode) if first + decode else 0.0,
            sum(one.prompt_tokens for one in timings) / first if first else 0.0,
            first / len(timings),
            (tokens - requests) / steps if steps else None,
        )
