"""What generation returns."""

import dataclasses
import operator
from typing import Any

from sdjax._utils import html
from sdjax.lora.request import LoRARequest
from sdjax.tracing import Trace

_PROMPT_SHOWN = 400  # characters, in a notebook


@dataclasses.dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # the likeliest token's is 1
    decoded_token: str | None = None


class _Fields(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class ToolCall(_Fields):
    """A dict in OpenAI's shape, so it can go back into a conversation. Its keys are also attributes.

    It has `id`, `type` and `function`. That has `name`, and `arguments` as a JSON string.
    """

    @classmethod
    def of(cls, call_id: str, name: str, arguments: str) -> "ToolCall":
        return cls(id=call_id, type="function", function=_Fields(name=name, arguments=arguments))


@dataclasses.dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # the stopping token is the last
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: it, and the likeliest in its place
    finish_reason: str | None = None  # "stop", "length" or "abort"
    stop_reason: int | str | None = None  # the stop string or id; None for EOS
    trace: Trace | None = None  # with SamplingParams(trace=True)
    # `LLM.chat` splits the text into these three.
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    # So many tokens of SamplingParams.prediction have been verified so far, with each result.
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    # For each token, this is the engine's `weight_version` when it was sampled. Its logprobs are those weights' too.
    weight_versions: list[int] = dataclasses.field(default_factory=list, compare=False, repr=False)
    error: str | None = None  # If the engine has aborted it, and no caller, this says why.

    def finished(self) -> bool:
        return self.finish_reason is not None

    def _repr_html_(self) -> str | None:
        return self.trace.html() if self.trace else None


@dataclasses.dataclass
class RequestMetrics:
    """Times are `time.time()` readings."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    time_in_queue: float | None = None
    finished_time: float | None = None
    # The steps that verified a draft, then for each depth how many of them accepted it. None without speculation.
    spec_token_acceptance_counts: list[int] | None = None


@dataclasses.dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int = 0
    lora_request: LoRARequest | None = None

    def _repr_html_(self) -> str | None:
        traces = [output.trace.html() for output in self.outputs if output.trace]
        prompt = self.prompt or f"{len(self.prompt_token_ids)} prompt tokens"
        shown = prompt if len(prompt) <= _PROMPT_SHOWN else "…" + prompt[-_PROMPT_SHOWN:]
        return html.muted(shown) + "".join(traces) if traces else None


@dataclasses.dataclass
class SpecStats:
    """Accepted and emitted tokens are counted before a stop trims them. A ratio with nothing to count is 0."""

    # Over the steps that verified a draft:
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_emitted_tokens: int = 0
    # Over every decode step of every request. The step that ends a prompt is not one.
    num_steps: int = 0

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_tokens / (self.num_draft_tokens or 1)

    @property
    def system_efficiency(self) -> float:
        return self.num_emitted_tokens / (self.num_draft_tokens + self.num_drafts or 1)

    @property
    def mean_acceptance_length(self) -> float:
        return self.num_emitted_tokens / (self.num_drafts or 1)

    @property
    def tokens_per_step(self) -> float:
        return (self.num_emitted_tokens + self.num_steps - self.num_drafts) / (self.num_steps or 1)

    def count_step(self, decodes: bool, nodes: int, accepted: int, emitted: int) -> None:
        """Adds one request's step, in which it had `nodes` draft tokens verified."""
        self.num_steps += decodes
        if nodes:
            self.num_drafts += 1
            self.num_draft_tokens += nodes
            self.num_accepted_tokens += accepted
            self.num_emitted_tokens += emitted

    def __add__(self, other: "SpecStats") -> "SpecStats":
        return SpecStats(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(other)))

    def __sub__(self, earlier: "SpecStats") -> "SpecStats":
        return SpecStats(*map(operator.sub, dataclasses.astuple(self), dataclasses.astuple(earlier)))

    def __repr__(self) -> str:
        counts = [f"{name}={value}" for name, value in dataclasses.asdict(self).items()]
        ratios = ("draft_acceptance_rate", "system_efficiency", "mean_acceptance_length", "tokens_per_step")
        return f"SpecStats({', '.join(counts + [f'{name}={getattr(self, name):.3f}' for name in ratios])})"
