"""What generation returns."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

from sdjax._utils import html
from sdjax.acceptance import DepthCounts
from sdjax.lora.request import LoRARequest
from sdjax.tracing import Trace

_PROMPT_SHOWN = 400  # characters, in a notebook
_COUNTS = ("num_drafts", "num_draft_tokens", "num_accepted_tokens", "num_emitted_tokens", "num_steps")


@dataclasses.dataclass(slots=True)
class Logprob:
    """A token's log probability at one position.

    Attributes:
        logprob: The natural logarithm of its probability.
        rank: Its place among all tokens. The likeliest token's is 1.
        decoded_token: Its text, unless nothing is detokenized. It is empty if the token ends inside a character, and
            the token that finishes the character has the text of both.
    """

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


class _Fields(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class ToolCall(_Fields):
    """A call of a tool, as a dict in OpenAI's shape that can go back into a conversation. Its keys are attributes too.

    It has `id`, `type` and `function`. That has `name`, and `arguments` as a JSON string.

    Example:
        print(call.function.name, json.loads(call.function.arguments))
    """

    @classmethod
    def of(cls, call_id: str, name: str, arguments: str) -> "ToolCall":
        return cls(id=call_id, type="function", function=_Fields(name=name, arguments=arguments))


@dataclasses.dataclass
class CompletionOutput:
    """One of a request's `n` choices.

    Attributes:
        index: Its place among them.
        text: What was generated, without a stop string.
        token_ids: The generated tokens. A stopping token is the last.
        cumulative_logprob: The sum of their logprobs, if logprobs were asked for.
        logprobs: For each token, a dict from ids to the `Logprob` of that token and of the likeliest in its place.
        finish_reason: "stop", "length" or "abort", and None while it runs.
        stop_reason: The stop string or id that ended it. It is None for EOS.
        trace: Each step's draft, with `SamplingParams(trace=True)`.
        reasoning: From `LLM.chat`, the part of the text that is reasoning.
        content: From `LLM.chat`, the part that is neither reasoning nor a call.
        tool_calls: From `LLM.chat`, the calls in the text.
        accepted_prediction_tokens: How many tokens of `SamplingParams.prediction` have been accepted so far.
        rejected_prediction_tokens: How many have been verified and rejected.
        weight_versions: For each token and its logprobs, the engine's `weight_version` when it was sampled.
        error: Why it was aborted, if the engine did that and no caller.

    Example:
        (output,) = llm.generate("The future of AI is")[0].outputs
        print(output.text, output.finish_reason)
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    trace: Trace | None = None
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    weight_versions: list[int] = dataclasses.field(default_factory=list, compare=False, repr=False)
    error: str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None

    def _repr_html_(self) -> str | None:
        return self.trace.html() if self.trace else None


@dataclasses.dataclass
class RequestMetrics:
    """When a request reached each stage, as readings of `time.time()`. A stage that is still ahead has None.

    Attributes:
        arrival_time: When the engine got it.
        first_scheduled_time: When it first had a place in a step.
        first_token_time: When its first token came.
        last_token_time: When its latest token came.
        time_in_queue: The seconds from its arrival until it was first scheduled.
        finished_time: When it ended.
        spec_token_acceptance_counts: The number of steps that verified a draft, and then for each depth how many of
            them accepted it. It is None without speculation.
        spec_token_rejection_counts: At the same places, how many steps accepted the depth before, verified a token at
            this one, and rejected it. The first entry is 0.
    """

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    time_in_queue: float | None = None
    finished_time: float | None = None
    spec_token_acceptance_counts: list[int] | None = None
    spec_token_rejection_counts: list[int] | None = None

    @property
    def depth_counts(self) -> DepthCounts:
        """Those two counts, in a form that adds up over requests and gives the rate of acceptance at each depth."""
        return DepthCounts.of(self.spec_token_acceptance_counts, self.spec_token_rejection_counts)


@dataclasses.dataclass
class RequestOutput:
    """What a request has produced. A notebook shows it as its traces, if it has any.

    Attributes:
        request_id: The request's id.
        prompt: The prompt's text, after any chat template. It is None if only ids were given, or some were cut.
        prompt_token_ids: The prompt's tokens.
        prompt_logprobs: If they were asked for, an entry for each of those tokens. The first token's is None.
        outputs: The choices.
        finished: Whether all choices have ended.
        metrics: The request's times, and how its drafts fared.
        num_cached_tokens: How many of the prompt's tokens came from the prefix cache.
        lora_request: The adapter that it ran under.

    Example:
        (result,) = llm.generate("The future of AI is", SamplingParams(n=2))
        print(result.prompt, [output.text for output in result.outputs])
    """

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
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
    """Totals of speculation, in which a step counts once for each request that it served.

    Accepted and emitted tokens are counted before a stop trims them. A ratio with nothing to count is 0.

    Attributes:
        num_drafts: The steps that verified a draft.
        num_draft_tokens: The draft tokens that those verified.
        num_accepted_tokens: The draft tokens that they accepted.
        num_emitted_tokens: The tokens that they yielded, the target's own included.
        num_steps: All decode steps, with a draft or without. The step that ends a prompt is not one.
        changes_distribution: Whether the acceptance rule was one under which the text is no sample of the target's.

    Example:
        llm.generate(prompts)
        print(llm.spec_stats().tokens_per_step)
    """

    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_emitted_tokens: int = 0
    num_steps: int = 0
    changes_distribution: bool = False

    @property
    def draft_acceptance_rate(self) -> float:
        """The share of the verified draft tokens that were accepted."""
        return self.num_accepted_tokens / (self.num_draft_tokens or 1)

    @property
    def system_efficiency(self) -> float:
        """The emitted tokens, as a share of those that would have come had every draft token been accepted."""
        return self.num_emitted_tokens / (self.num_draft_tokens + self.num_drafts or 1)

    @property
    def mean_acceptance_length(self) -> float:
        """The tokens that a step with a draft yields on average, the target's own included."""
        return self.num_emitted_tokens / (self.num_drafts or 1)

    @property
    def tokens_per_step(self) -> float:
        """The tokens that a decode step yields on average, whether it has a draft or not."""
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
        return self._combined(operator.add, other)

    def __sub__(self, earlier: "SpecStats") -> "SpecStats":
        return self._combined(operator.sub, earlier)

    def _combined(self, combine: Callable[[int, int], int], other: "SpecStats") -> "SpecStats":
        counts: dict[str, Any] = {name: combine(getattr(self, name), getattr(other, name)) for name in _COUNTS}
        return SpecStats(**counts, changes_distribution=self.changes_distribution or other.changes_distribution)

    def __repr__(self) -> str:
        counts = [f"{name}={getattr(self, name)}" for name in _COUNTS]
        ratios = ("draft_acceptance_rate", "system_efficiency", "mean_acceptance_length", "tokens_per_step")
        shown = [f"{name}={getattr(self, name):.3f}" for name in ratios]
        warning = ["changes_distribution=True"] if self.changes_distribution else []
        return f"SpecStats({', '.join(counts + shown + warning)})"
