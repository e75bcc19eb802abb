"""A request with its choices, and the inbox in which a caller finds its outputs."""

import dataclasses
import time

from sdjax.core.messages import TokenLogprobs
from sdjax.frontend.choice import Choice, acceptance_counts
from sdjax.frontend.inputs import ResolvedParams
from sdjax.outputs import RequestMetrics, RequestOutput
from sdjax.sampling_params import RequestOutputKind
from sdjax.text.prompts import Prompt


class Inbox:
    """One caller's requests, and which of them have new output.

    Callers share an engine's steps. Each has an inbox, so it gets its own outputs whoever ran the step.
    """

    def __init__(self, shows_compiling: bool = False) -> None:
        self.shows_compiling = shows_compiling
        self.unfinished: dict[RequestState, None] = {}  # These two are ordered sets.
        self.changed: dict[RequestState, None] = {}
        self.prompt_tokens = 0  # These two are totals for a progress bar.
        self.output_tokens = 0

    def take(self) -> list[tuple["RequestState", RequestOutput]]:
        """Returns an output for each request that has changed.

        Decoding takes time and may be interrupted, so nothing counts as given until every output has been made.
        """
        outputs = [(request, request.make_output()) for request in self.changed]
        for request in self.changed:
            request.note_given()
        self.changed = {}
        return outputs


@dataclasses.dataclass(eq=False)
class RequestState:
    """A request and its choices. It changes only under the engine's lock, and to a caller it is a handle."""

    request_id: str
    prompt: Prompt
    resolved: ResolvedParams
    choices: list[Choice]
    inbox: Inbox
    kind: RequestOutputKind
    draft_depth: int
    arrival_time: float = dataclasses.field(default_factory=time.time)

    def __post_init__(self) -> None:
        self.streams = self.kind is not RequestOutputKind.FINAL_ONLY
        self._finished_choices: set[Choice] = set()
        self._gave_prompt_logprobs = False

    @property
    def finished(self) -> bool:
        return len(self._finished_choices) == len(self.choices)

    def note_progress(self) -> None:
        """Marks a streamed request as changed.

        A stream begins with its first choice, which brings the prompt's logprobs. Another may be ahead of it.
        """
        first = self.choices[0]
        if self.streams and (first.start or first.finish):
            self.inbox.changed[self] = None

    def note_finish(self, choice: Choice) -> None:
        """Notes that a choice has ended. The last one ends the request."""
        self._finished_choices.add(choice)
        self.note_progress()
        if self.finished:
            self.inbox.changed[self] = None
            self.inbox.unfinished.pop(self, None)

    def raise_if_failed(self) -> None:
        """Raises the exception of the caller's own code that has ended one of the choices, if any has."""
        for choice in self.choices:
            if choice.finish and choice.finish.exception:
                raise choice.finish.exception

    def make_output(self) -> RequestOutput:
        """Returns an output of the request's kind. What it holds still counts as new until `note_given`."""
        only_new = self.kind is RequestOutputKind.DELTA
        outputs = [choice.make_output(only_new) for choice in self.choices if choice.has_news or not only_new]
        first = self.choices[0]
        prompt_logprobs: list[TokenLogprobs | None] | None = None
        if self._has_prompt_logprobs() and not (only_new and self._gave_prompt_logprobs):
            prompt_logprobs = first.start.prompt_logprobs if first.start else [None]
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=self.finished,
            metrics=self._metrics(),
            num_cached_tokens=first.start.cached_tokens if first.start else 0,
            lora_request=self.resolved.lora.request if self.resolved.lora else None,
        )

    def note_given(self) -> None:
        self._gave_prompt_logprobs = self._has_prompt_logprobs()
        for choice in self.choices:
            choice.note_given()

    def _has_prompt_logprobs(self) -> bool:
        first = self.choices[0]
        return first.sequence.scores_prompt and (first.start or first.finish) is not None

    def _metrics(self) -> RequestMetrics:
        """Returns the first choice's start, the last one's end, and the acceptance counts of all."""
        first = self.choices[0]
        metrics = RequestMetrics(self.arrival_time, first_token_time=first.first_token_time)
        if first.start:
            metrics.first_scheduled_time = first.start.scheduled_time
            metrics.time_in_queue = first.start.scheduled_time - self.arrival_time
        metrics.last_token_time = max([choice.last_token_time or 0 for choice in self.choices]) or None
        if self.finished:
            metrics.finished_time = max(choice.finished_time or 0 for choice in self.choices)
        if self.draft_depth:
            tallies = [choice.accepted_depths for choice in self.choices]
            metrics.spec_token_acceptance_counts = acceptance_counts(tallies, self.draft_depth)
            metrics.spec_token_rejection_counts = [
                sum(choice.rejected_depths[depth] for choice in self.choices) for depth in range(self.draft_depth + 1)
            ]
        return metrics
