"""Who is drafted for, and how much of each draft is verified. The scheduler asks, and the policy keeps the books.

`DraftPolicy` never drafts. `FixedDrafts` drafts as much as it can. `AdaptiveDrafts` follows the planner. No JAX.
"""

from typing import Any, Protocol

import numpy as np

from sdjax.core.limits import Limits
from sdjax.core.messages import Scope
from sdjax.core.scheduler_output import Drafting, DraftLimits, NewRow, ScheduledSequence, SchedulerOutput, StepOutput
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.closed_batches import is_one_call, tokens_to_a_stop, worth_by_id
from sdjax.core.speculation.cost_model import StepLoad
from sdjax.core.speculation.planner import DraftDecision, Forecast, Planner

_NEAR_THE_END = 24  # This many tokens are too few for a trial, which first has to absorb the sequence.
_STALE_WEIGHT = 0.25  # A sequence's last draft counts this much in the estimate for one that has not been read.


class StepSizes(Protocol):
    """What the policy needs to know of the sizes that programs are compiled for."""

    @property
    def limits(self) -> Limits: ...

    @property
    def depths(self) -> tuple[int, ...]:
        """The depths that the planner may give the draft model, from 0 up. Without a planner there are none."""

    def charged(self, requests: int, tokens: Any) -> Any:
        """Returns the tokens that a decode step pays for, with its padding, for a count or an array of counts."""

    def charged_for(self, plan: SchedulerOutput) -> int:
        """Returns the tokens that this step pays for."""


def policy_for(buckets: StepSizes, has_model_free: bool) -> "DraftPolicy":
    if buckets.depths:
        return AdaptiveDrafts(buckets, has_model_free)
    return FixedDrafts(buckets.limits) if buckets.limits.drafter.nodes else DraftPolicy()


class DraftPolicy:
    """The methods stand in the order in which a step calls them."""

    decision = DraftDecision(lookups=False)
    paused = False  # Nothing is drafted, since the drafter's programs are not ready.
    needs_sizes = False  # It plans better if it is told the new drafts' sizes.

    @property
    def draft_limits(self) -> DraftLimits:
        return DraftLimits(self.decision.depth, self.decision.p_min)

    def begin(self, running: list[Sequence], joining: list[Sequence], others_wait: bool = False) -> None:
        """Settles `decision`, which is what the step drafts."""

    def nodes_to_verify(self, decoding: list[Sequence], prompt_tokens: int) -> list[int]:
        return [0] * len(decoding)

    def admit(self, new: NewRow) -> None:
        """A sequence has taken a row."""

    def prefills_chunk(self, sequence: Sequence, num_sequences: int) -> bool:
        """Whether the drafter will have absorbed the prompt as far as the target has, after this step."""
        return False

    def assign(self, sequences: list[Sequence], work: list[ScheduledSequence], num_running: int) -> list[Drafting]:
        return []

    def draft_computed(self, plan: SchedulerOutput, place: int, length: int) -> int:
        """How many tokens the drafter has absorbed of a sequence which that step brought to this length."""
        return 0

    def learn(
        self,
        sequences: list[Sequence],
        plan: SchedulerOutput,
        output: StepOutput,
        seconds: float | None,
        next_plan: SchedulerOutput | None,
    ) -> None:
        """Takes a step's result and its time. With `stale`, the step that verifies its drafts is in flight."""

    def note_sizes(self, plan: SchedulerOutput, counts: list[int]) -> None:
        """Takes the true size of each row's new draft."""

    def is_paused(self, num_sequences: int) -> bool:
        """Whether there are to be no drafts under this load."""
        return True

    def replace(self, row: int, gains: list[float]) -> None:
        """The host has given this row another draft, whose nodes have these chances."""


class FixedDrafts(DraftPolicy):
    needs_sizes = True

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.sizes = [0] * limits.rows  # Each row's draft on the device has at most this many nodes to verify.
        self.backlogs = [0] * limits.rows  # The drafter has at most this many of each row's tokens still to absorb.

    def nodes_to_verify(self, decoding: list[Sequence], prompt_tokens: int) -> list[int]:
        return [self.sizes[sequence.row] for sequence in decoding]

    def admit(self, new: NewRow) -> None:
        row = new.row
        self.sizes[row] = 0
        self.backlogs[row] = new.computed - new.draft_computed if self.limits.drafter.absorbs else 0

    def prefills_chunk(self, sequence: Sequence, num_sequences: int) -> bool:
        wanted = sequence.speculates and not self.is_paused(num_sequences)
        return self._may_prefill(sequence) and self._absorbs(sequence, wanted) and not self.backlogs[sequence.row]

    def assign(self, sequences: list[Sequence], work: list[ScheduledSequence], num_running: int) -> list[Drafting]:
        """The drafter absorbs what the step commits. Where it has rested, it catches up with the room that is left."""
        drafter = self.limits.drafter
        is_paused = self.is_paused(num_running)
        # After a prompt, the sampled token is one more than the batch has.
        new_tokens = [one.tokens if one.decodes else one.tokens + one.logits for one in work]
        spare = self.limits.draft_prefill_tokens - sum(new_tokens)
        assigned = []
        for sequence, (_, row, _, logits, *_), new in zip(sequences, work, new_tokens, strict=True):
            length = len(sequence.tokens)
            wanted = sequence.speculates and not is_paused and length <= drafter.drafting_limit
            may_prefill = self._may_prefill(sequence)
            token_budget = 0
            backlog = self.backlogs[row]
            if may_prefill and self._absorbs(sequence, wanted):
                caught_up = backlog if backlog < spare else spare
                token_budget = new + caught_up
                backlog -= caught_up
                spare -= caught_up
            elif drafter.absorbs:
                backlog = min(backlog + new, length + sequence.in_flight)

            drafts = use_draft_model = False
            if wanted and logits:
                drafts, use_draft_model = self._who_drafts(sequence, may_prefill, token_budget > 0 and not backlog)
            assigned.append(Drafting(token_budget, backlog, drafts, use_draft_model))
            self.sizes[row] = drafter.nodes if drafts else 0
            if token_budget and length + sequence.in_flight > sequence.slots and sequence.longest > sequence.slots:
                backlog += 1  # The newest token may have no slot yet.
            self.backlogs[row] = backlog
        return assigned

    def draft_computed(self, plan: SchedulerOutput, place: int, length: int) -> int:
        drafting = plan.drafting[place]
        is_short_enough = length <= self.limits.drafter.prefills_below
        return length - drafting.backlog if drafting.token_budget and is_short_enough else 0

    def note_sizes(self, plan: SchedulerOutput, counts: list[int]) -> None:
        for work in plan.scheduled:
            self.sizes[work.row] = counts[work.row]

    def replace(self, row: int, gains: list[float]) -> None:
        self.sizes[row] = len(gains)

    def is_paused(self, num_sequences: int) -> bool:
        pause_at = self.limits.drafter.pause_at
        return self.paused or (pause_at is not None and min(num_sequences, self.limits.rows) >= pause_at)

    def _may_prefill(self, sequence: Sequence) -> bool:
        drafter = self.limits.drafter
        return drafter.may_prefill(len(sequence.tokens)) and not (drafter.serves_one_scope and sequence.scope_index)

    def _absorbs(self, sequence: Sequence, wanted: bool) -> bool:
        """A draft model can skip steps and catch up later. A drafter that reads hidden states cannot."""
        return wanted or self.limits.drafter.reads_features

    def _who_drafts(self, sequence: Sequence, may_prefill: bool, is_level: bool) -> tuple[bool, bool]:
        """Returns `drafts` and `use_draft_model`. `is_level` says that the drafter will have absorbed every token."""
        return is_level or not may_prefill, False


class AdaptiveDrafts(FixedDrafts):
    """Stands between the planner, which sees only numbers, and the sequences."""

    needs_sizes = False

    def __init__(self, buckets: StepSizes, has_model_free: bool) -> None:
        super().__init__(buckets.limits)
        limits = buckets.limits
        catches_up = limits.drafter.absorbs and not limits.drafter.reads_features
        self.planner = Planner(
            buckets.depths[1:], has_model_free, catches_up, limits.max_decode_tokens, buckets.charged, limits.rows
        )
        self.decision = DraftDecision(has_model_free)
        self._buckets = buckets
        self._scout: Sequence | None = None  # During a trial, the drafter that absorbs works for this one alone.
        self._behind: dict[Sequence, int] = {}  # The drafter had this many tokens to absorb when the step began.
        self._gains: list[np.ndarray | None] = [None] * limits.rows  # These are the chances of each row's nodes.
        self._usual_gains = np.zeros(limits.drafter.nodes)
        self._scopes: set[Scope] = set()  # The last step's sequences had these.

    def begin(self, running: list[Sequence], joining: list[Sequence], others_wait: bool = False) -> None:
        self._behind = {
            sequence: self.backlogs[sequence.row] + sequence.prefill_left
            for sequence in running
            if sequence.speculates and self._may_prefill(sequence)
        }
        self._scout = min(filter(self._can_scout, self._behind), key=self._behind.__getitem__, default=None)
        least_lag = 0
        if self._scout:
            least_lag = self._behind[self._scout]
        elif joining:
            least_lag = len(joining[0].tokens)

        batch = running + joining
        context = _context(running)
        self._follow_scopes(batch, least_lag)
        if others_wait or len(batch) < 2 or not is_one_call(batch):
            self.planner.worth = {}
        elif any(self.sizes[sequence.row] for sequence in running) or self.planner.review_is_due(len(batch)):
            self.planner.worth = worth_by_id(batch, self.planner.shared_part(len(batch), context), self.planner.speedup)
        self.decision = self.planner.decide(len(batch), context, least_lag)

    def nodes_to_verify(self, decoding: list[Sequence], prompt_tokens: int) -> list[int]:
        sizes = super().nodes_to_verify(decoding, prompt_tokens)
        if not any(sizes):
            return sizes
        gains = np.stack([self._gains_of(sequence.row) for sequence in decoding])
        gains = gains * np.array([[self.planner.worth.get(sequence.id, 1)] for sequence in decoding])
        exists = np.arange(gains.shape[1])[None, :] < np.array(sizes)[:, None]
        return self.planner.share(np.where(exists, gains, 0), _context(decoding), prompt_tokens).tolist()

    def admit(self, new: NewRow) -> None:
        super().admit(new)
        self._gains[new.row] = None

    def learn(
        self,
        sequences: list[Sequence],
        plan: SchedulerOutput,
        output: StepOutput,
        seconds: float | None,
        next_plan: SchedulerOutput | None,
    ) -> None:
        stale = next_plan is not None
        if next_plan and _way(next_plan) != _way(plan):
            seconds = None
        self.planner.probe_steps = 3 if stale else 1
        drafts = []
        for sequence, work, drafting in zip(sequences, plan.scheduled, plan.drafting, strict=True):
            if output.forecast is None or not drafting.drafts or sequence.finish:
                continue
            draft = Forecast.unpack(output.forecast[work.row], sequence.id, sequence.given.scope)
            drafts.append(draft)
            before = self._gains_of(work.row)
            self._gains[work.row] = before + _STALE_WEIGHT * (draft.gains - before) if stale else draft.gains
        if drafts:
            mean = np.mean([draft.gains for draft in drafts], axis=0)
            self._usual_gains += _STALE_WEIGHT * (mean - self._usual_gains)
            self.planner.note(drafts, plan.draft_limits)

        levels = max((draft.levels for draft in drafts), default=0)
        prompt_tokens = sum(work.tokens for work in plan.scheduled if not work.decodes)
        self.planner.record(self._load(sequences, plan, levels), seconds, prompt_tokens, sum(map(len, output.tokens)))

    def note_sizes(self, plan: SchedulerOutput, counts: list[int]) -> None:
        """The gains already say which nodes there are."""

    def replace(self, row: int, gains: list[float]) -> None:
        super().replace(row, gains)
        self._gains[row] = np.pad(gains, (0, self.limits.drafter.nodes - len(gains)))

    def is_deep(self, sequence: Sequence) -> bool:
        """Whether the drafter that absorbs is to work for this sequence."""
        if self._scout is None and self._can_scout(sequence):
            self._scout = sequence
        if not self.decision.depth:
            return False
        if self.decision.scouting:
            return sequence is self._scout
        length = len(sequence.tokens)
        left = max(1, min(sequence.limit - length, tokens_to_a_stop(sequence)))
        return self._behind.get(sequence, length) <= self.decision.reach * left

    def _follow_scopes(self, batch: list[Sequence], backlog: int) -> None:
        """How well a scope's text could be drafted must not show in the steps of those that come after it."""
        scopes = {sequence.given.scope for sequence in batch}
        if self._scopes and self._scopes.isdisjoint(scopes):
            self.planner.start_afresh(backlog)
            self._usual_gains = np.zeros_like(self._usual_gains)
        elif not self._scopes <= scopes:
            self.planner.keep_drafts_of(scopes)
        self._scopes = scopes

    def _absorbs(self, sequence: Sequence, wanted: bool) -> bool:
        return self.limits.drafter.reads_features or (wanted and self.is_deep(sequence))

    def _who_drafts(self, sequence: Sequence, may_prefill: bool, is_level: bool) -> tuple[bool, bool]:
        use_draft_model = is_level and self.is_deep(sequence)
        return use_draft_model or self.decision.lookups, use_draft_model

    def _can_scout(self, sequence: Sequence) -> bool:
        """A sequence that has only just begun always can, or short answers would never get a trial."""
        length = len(sequence.tokens)
        is_ending = sequence.limit - length < min(_NEAR_THE_END, length - sequence.prompt_length)
        return not is_ending or self._behind.get(sequence, 0) < _NEAR_THE_END

    def _gains_of(self, row: int) -> np.ndarray:
        gains = self._gains[row]
        return self._usual_gains if gains is None else gains

    def _load(self, sequences: list[Sequence], plan: SchedulerOutput, levels: int) -> StepLoad:
        absorbed = 0
        for work, drafting in zip(plan.scheduled, plan.drafting, strict=True):
            # An allowance is only a bound. A drafter that keeps up absorbs about one token of a decode step.
            keeps_up = work.decodes and drafting.token_budget == work.tokens
            absorbed += 1 if keeps_up else drafting.token_budget
        later_levels = max(0, levels - 1)  # The first level comes with absorbing the last token.
        return StepLoad(
            tokens=self._buckets.charged_for(plan),
            logits=sum(work.logits for work in plan.scheduled),
            context=_context([one for one, work in zip(sequences, plan.scheduled, strict=True) if work.decodes]),
            drafts=sum(drafting.drafts for drafting in plan.drafting),
            passes=later_levels + (1 if absorbed else 0),
            drafter_tokens=absorbed + later_levels * sum(drafting.use_draft_model for drafting in plan.drafting),
        )


def _context(sequences: list[Sequence]) -> int:
    return sum(len(sequence.tokens) - sequence.prefill_left for sequence in sequences)


def _way(plan: SchedulerOutput) -> tuple[int, bool]:
    return plan.draft_limits.depth, any(drafting.drafts for drafting in plan.drafting)
