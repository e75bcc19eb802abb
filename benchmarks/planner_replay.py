"""Replays recorded drafts through the real scheduler and planner, on a make-believe device with a machine's costs."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from sdjax import SamplingParams
from sdjax.core.limits import DrafterLimits, Limits
from sdjax.core.messages import NewSequence
from sdjax.core.scheduler import Scheduler
from sdjax.core.scheduler_output import SchedulerOutput, StepOutput
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.cost_model import StepLoad
from sdjax.core.speculation.policy import AdaptiveDrafts, DraftPolicy, load_of

MAX_TOKENS = 100
CPU_DEPTH = 7
STOP = 1
_KNOTS = np.array([1, 2, 4, 8, 16, 32, 64, 256, 4096])


class RecordedDraft(NamedTuple):
    """A draft's nodes, the likeliest first."""

    is_right: np.ndarray  # The node lies on the path that the target went on to write.
    depths: np.ndarray
    forecast: np.ndarray  # These are the three rows of the planner's forecast.


class RecordedText(NamedTuple):
    """One reply, with the drafts that were made after each count of its tokens."""

    prompt_tokens: int
    output_tokens: int
    model_free: dict[int, RecordedDraft]
    with_draft_model: dict[int, RecordedDraft]


def calibrated(texts: list[RecordedText]) -> list[RecordedText]:
    """Corrects the drafts' probabilities in place, to how often such nodes were right.

    An engine learns that from the paths that it accepts, but one that records accepts none.
    """
    for by_position in ([text.model_free for text in texts], [text.with_draft_model for text in texts]):
        drafts = [draft for own in by_position for draft in own.values()]
        probs = np.concatenate([draft.forecast[0] for draft in drafts])
        is_right = np.concatenate([draft.is_right for draft in drafts])
        bins = np.array_split(np.argsort(probs), 50)
        claimed = [probs[own].mean() for own in bins]
        true = np.maximum.accumulate([is_right[own].mean() for own in bins])
        for draft in drafts:
            draft.forecast[0] = np.interp(draft.forecast[0], [0, *claimed], [0, *true]) * (draft.forecast[0] > 0)
    return texts


@dataclasses.dataclass
class Machine:
    """What steps cost. A GPU pads decode steps to `buckets`, and schedules asynchronously."""

    seconds: Callable[[StepLoad], float]
    noise: np.ndarray  # The planner sees each step's time multiplied by the next of these.
    texts: dict[float, list[RecordedText]]  # These are by temperature.
    buckets: tuple[int, ...] = ()
    has_head: bool = False  # Its draft model reads the target's hidden states.
    nodes: int = 15  # A draft has at most this many. Its forecast may describe more.

    @classmethod
    def fitted(cls, steps: list[tuple[StepLoad, float]], texts: dict[float, list[RecordedText]]) -> "Machine":
        """Fits the costs to timed steps. What the fit leaves is the noise."""
        counts = np.array([_counts(load) for load, _ in steps])
        seconds = np.array([seconds for _, seconds in steps])
        rates, _ = scipy.optimize.nnls(counts / seconds[:, None], np.ones(len(steps)))
        return cls(lambda load: float(_counts(load) @ rates), seconds / (counts @ rates), texts)

    @classmethod
    def projected(cls, milliseconds: dict[int, float], level: float, per_token: float, **fields: Any) -> "Machine":
        """Takes the target's time by tokens, and the draft model's for a level and for each token in it."""

        def seconds(load: StepLoad) -> float:
            target = np.interp(load.tokens, list(milliseconds), list(milliseconds.values()))
            drafting = 0.2 * (load.drafts > 0) + level * load.passes + per_token * load.drafter_tokens
            return 1e-3 * float(target + drafting)

        return cls(seconds, np.random.default_rng(0).lognormal(0, 0.03, 1000), **fields)


def _counts(load: StepLoad) -> np.ndarray:
    spans = np.clip(load.tokens - _KNOTS[:-1], 0, np.diff(_KNOTS))
    spans[-2:] = spans[-2:].sum(), 0
    return np.array([1, *spans, load.logits, load.context, load.drafts, load.passes, load.drafter_tokens], float)


class Phase(NamedTuple):
    """Some traffic. With `is_closed`, each `clients` requests are one call. Otherwise each client asks in turn."""

    requests: int
    clients: int = 1
    is_closed: bool = False
    has_own_scopes: bool = False
    temperature: float = 0
    extra_prompt_tokens: int = 0
    draft_model_helps: bool = True
    has_drafts: bool = True  # Otherwise no drafter finds anything.


WORKLOADS = {
    "one": [Phase(12)],
    "sampled": [Phase(12, temperature=1)],
    "long prompts": [Phase(8, extra_prompt_tokens=700)],
    "one client": [Phase(12, has_own_scopes=True)],
    "calls of 8": [Phase(24, clients=8, is_closed=True)],
    "16 clients": [Phase(64, clients=16, has_own_scopes=True)],
    "useless, then good": [Phase(8, draft_model_helps=False), Phase(16)],
    "good, none, good": [Phase(4), Phase(3, has_drafts=False), Phase(16)],
    "32, then one": [Phase(32, clients=32, is_closed=True, extra_prompt_tokens=100), Phase(10)],
}


@dataclasses.dataclass
class _Sizes:
    limits: Limits
    depths: tuple[int, ...]
    buckets: tuple[int, ...]

    def charged(self, requests: int, tokens: Any) -> Any:
        if not self.buckets:
            return tokens
        return np.maximum(tokens, np.take(self.buckets, np.searchsorted(self.buckets, tokens), mode="clip"))

    def charged_for(self, plan: SchedulerOutput) -> int:
        tokens = sum(part.tokens for part in plan.scheduled)
        is_plain = tokens == len(plan.scheduled) and not any(drafting.drafts for drafting in plan.drafting)
        return tokens if is_plain else int(self.charged(len(plan.scheduled), tokens))


@dataclasses.dataclass
class _Row:
    text: RecordedText
    written: int = 0
    draft: RecordedDraft | None = None


class Replay:
    """One engine's life. `drafter` is "none", "model-free" or "both"."""

    def __init__(self, machine: Machine, drafter: str, seed: int) -> None:
        self.machine = machine
        self.seconds = 0.0
        self.accepted = 0
        self._forecast_nodes = len(machine.texts[0][0].model_free[1].depths)
        self._sizes = self._sizes_for(drafter)
        policy = DraftPolicy()
        if drafter != "none":
            policy = AdaptiveDrafts(self._sizes, has_model_free=True)
            policy.planner.random = random.Random(seed).random
        self.scheduler = Scheduler(self._sizes.limits, policy)
        self._rng = np.random.default_rng(seed)
        self._noise = itertools.cycle(np.roll(machine.noise, self._rng.integers(len(machine.noise))))
        self._ids = itertools.count()
        self._rows: dict[int, _Row] = {}
        self._results: collections.deque[tuple[StepOutput, float]] = collections.deque()

    def run(self, phases: list[Phase]) -> float:
        """Returns the seconds that the traffic takes."""
        for phase in phases:
            waiting = collections.deque(self._texts(phase))
            while waiting or self.scheduler.sequences or self._results:
                if not (phase.is_closed and self.scheduler.sequences):
                    while waiting and len(self.scheduler.sequences) < phase.clients:
                        self._add(waiting.popleft(), phase)
                self._step()
        return self.seconds

    def _sizes_for(self, drafter: str) -> _Sizes:
        machine = self.machine
        has_draft_model = drafter == "both"
        limits = DrafterLimits(
            nodes=machine.nodes * (drafter != "none"),
            drafting_limit=2000,
            absorbs=has_draft_model,
            reads_features=has_draft_model and machine.has_head,
        )
        tokens = 2048 if machine.buckets else 256
        on_gpu = (0, 5) if machine.has_head else (0, 3, 5)
        depths = on_gpu if machine.buckets else (0, CPU_DEPTH)
        sizes = Limits(rows=32, tokens=tokens, num_pages=2048, page_size=16, max_model_len=2048, drafter=limits)
        return _Sizes(sizes, depths if has_draft_model else (0,), machine.buckets)

    def _texts(self, phase: Phase) -> Iterator[RecordedText]:
        texts = self.machine.texts[phase.temperature]
        for index in np.resize(self._rng.permutation(len(texts)), phase.requests):
            text = texts[index]._replace(prompt_tokens=texts[index].prompt_tokens + phase.extra_prompt_tokens)
            if not phase.has_drafts:
                text = text._replace(model_free={}, with_draft_model={})
            yield text if phase.draft_model_helps else text._replace(with_draft_model=text.model_free)

    def _add(self, text: RecordedText, phase: Phase) -> None:
        number = next(self._ids)
        given = NewSequence(number, [0] * text.prompt_tokens, text.prompt_tokens + MAX_TOKENS, SamplingParams(), 0)
        scope = number if phase.has_own_scopes else b""
        self.scheduler.add(Sequence(given._replace(stop_ids=frozenset([STOP]), salt=None, scope=scope)))
        self._rows[number] = _Row(text)

    def _step(self) -> None:
        plan = self.scheduler.schedule()
        if plan:
            self._results.append(self._execute(plan))
        if not (plan and self.machine.buckets and len(self._results) == 1):
            output, seconds = self._results.popleft()
            self.scheduler.take_tokens(output)
            self.scheduler.learn(output, seconds)

    def _execute(self, plan: SchedulerOutput) -> tuple[StepOutput, float]:
        """Returns a step's result, and the time that the planner sees."""
        forecast = np.zeros((self._sizes.limits.rows, 3 * self._forecast_nodes + 2))
        tokens, verified, accepted = [], [], []
        for place, part in enumerate(plan.scheduled):
            row = self._rows[part.id]
            verified.append(part.tokens - 1 if part.decodes else 0)
            accepted.append(int(row.draft.is_right[: verified[-1]].sum()) if row.draft else 0)
            tokens.append(_write(row, 1 + accepted[-1] if part.logits else 0))
            row.draft = None
            if plan.drafting and plan.drafting[place].drafts:
                depth = plan.draft_limits.depth * plan.drafting[place].use_draft_model
                row.draft, levels = self._draft(row, depth, plan.draft_limits.p_min)
                forecast[part.row, :-2] = row.draft.forecast.reshape(-1) if row.draft else 0
                forecast[part.row, -1] = levels

        seconds = self.machine.seconds(self._load(plan, int(forecast[:, -1].max())))
        self.seconds += seconds
        self.accepted += sum(accepted)
        output = StepOutput(tokens, verified, accepted, [0] * len(tokens), forecast=forecast)
        return output, seconds * next(self._noise)

    def _draft(self, row: _Row, depth: int, p_min: float) -> tuple[RecordedDraft | None, int]:
        """Returns a row's next draft, and the levels that the draft model took."""
        draft = row.text.model_free.get(row.written)
        if depth:  # While the recording's draft model caught up with a prompt, it made no drafts.
            draft = row.text.with_draft_model.get(row.written, draft)
        if draft is None or not depth:
            return draft, min(depth, 1)
        probs, needs, _ = draft.forecast
        if not self.machine.buckets:  # A CPU's draft model stops after the first level that is too unlikely.
            depth = min(depth, 1 + int(draft.depths[probs > p_min].max(initial=0)))
        order = np.argsort(needs > depth, kind="stable")
        exists = needs[order] <= depth
        return RecordedDraft(
            draft.is_right[order] & exists, draft.depths[order], draft.forecast[:, order] * exists
        ), depth

    def _load(self, plan: SchedulerOutput, levels: int) -> StepLoad:
        decoding = [self._rows[part.id] for part in plan.scheduled if part.decodes]
        context = sum(row.text.prompt_tokens + row.written for row in decoding)
        return load_of(plan, self._sizes.charged_for(plan), context, levels)


def _write(row: _Row, count: int) -> list[int]:
    """Returns a row's next tokens, of which the text's last is a stop."""
    count = min(count, row.text.output_tokens - row.written)
    row.written += count
    tokens = [0] * count
    if count and row.written == row.text.output_tokens:
        tokens[-1] = STOP
    return tokens
