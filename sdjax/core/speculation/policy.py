"""Which sequences are drafted for, and how much of each draft is verified. The scheduler asks, and the policy answers.

`DraftPolicy` never drafts. `FixedDrafts` drafts as much as it can. `AdaptiveDrafts` follows the planner.
"""

from typing import Any, Protocol

import numpy as np

from sdjax.core.limits import Limits
from sdjax.core.messages import Scope
from sdjax.core.scheduler_output import (
    FROM_PREDICTION,
    Drafting,
    DraftLimits,
    NewRow,
    ScheduledSequence,
    SchedulerOutput,
    StepOutput,
)
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.cost_model import StepLoad
from sdjax.core.speculation.forecast import Forecast
from sdjax.core.speculation.planner import Planner, Traffic
from sdjax.core.speculation.watch import NO_GUESS, AcceptanceWatch

_SMOOTHING = 0.25  # A sequence's last draft counts this much in the estimate for one that has not been read.
_SHORT_REPLY = 24  # A reply that has just begun is expected to have this many tokens.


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


def policy_for(sizes: StepSizes, has_model_free: bool, watch: AcceptanceWatch | None = None) -> "DraftPolicy":
    if sizes.depths:
        return AdaptiveDrafts(sizes, has_model_free, watch)
    return FixedDrafts(sizes.limits, watch) if sizes.limits.drafter.nodes else DraftPolicy()


class DraftPolicy:
    """The methods stand in the order in which a step calls them."""

    draft_limits = DraftLimits()
    paused = False  # The core sets it while the drafter's programs are not ready. Nothing is then drafted.
    needs_sizes = False  # It plans better if it is told the new drafts' sizes.

    def begin(self, running: list[Sequence], joining: list[Sequence]) -> None:
        """Settles what the step drafts. The sequences in `joining` wait, and may be admitted in it."""

    def nodes_to_verify(self, decoding: list[Sequence], prompt_tokens: int) -> list[int]:
        """Returns how many nodes of each sequence's draft to verify, beside this many tokens of prompts."""
        return [0] * len(decoding)

    def admit(self, new: NewRow) -> None:
        """Notes that a sequence has taken a row."""

    def prefills_chunk(self, sequence: Sequence, num_sequences: int) -> bool:
        """Whether the draft model will have read the prompt as far as the target has, after this step."""
        return False

    def assign(self, sequences: list[Sequence], scheduled: list[ScheduledSequence], num_running: int) -> list[Drafting]:
        """Returns what the drafter does for each scheduled sequence."""
        return []

    def draft_computed(self, plan: SchedulerOutput, place: int, length: int) -> int:
        """Returns how many tokens the draft model has read of a sequence which that step brought to this length."""
        return 0

    def learn(
        self,
        sequences: list[Sequence],
        plan: SchedulerOutput,
        output: StepOutput,
        seconds: float | None,
        next_plan: SchedulerOutput | None,
    ) -> None:
        """Takes a step's result and its time. `next_plan` is that of the step after it, if that is in flight."""

    def note_sizes(self, plan: SchedulerOutput, counts: list[int]) -> None:
        """Takes the true size of each row's new draft."""

    def is_paused(self, num_sequences: int) -> bool:
        """Whether there are to be no drafts under this load."""
        return True

    def replace(self, row: int, accept_probs: list[float]) -> None:
        """Notes that the host has given this row another draft, whose nodes have these acceptance probabilities."""

    def forget_text(self) -> None:
        """Forgets how well text could be drafted, as when the drafter has changed."""


class FixedDrafts(DraftPolicy):
    """Keeps the books of each row: the size of its draft, and how far the draft model is behind."""

    needs_sizes = True

    def __init__(self, limits: Limits, watch: AcceptanceWatch | None = None) -> None:
        self.limits = limits
        self.watch = watch or AcceptanceWatch()
        self.sizes = [0] * limits.rows  # Each row's draft on the device has at most this many nodes to verify.
        self.backlogs = [0] * limits.rows  # The draft model has at most this many of each row's tokens still to read.

    def nodes_to_verify(self, decoding: list[Sequence], prompt_tokens: int) -> list[int]:
        return [self.sizes[sequence.row] for sequence in decoding]

    def admit(self, new: NewRow) -> None:
        self.sizes[new.row] = 0
        self.backlogs[new.row] = new.computed - new.draft_computed if self.limits.drafter.absorbs else 0

    def prefills_chunk(self, sequence: Sequence, num_sequences: int) -> bool:
        wanted = sequence.speculates and not self.is_paused(num_sequences)
        return self._may_prefill(sequence) and self._prefills(sequence, wanted) and not self.backlogs[sequence.row]

    def assign(self, sequences: list[Sequence], scheduled: list[ScheduledSequence], num_running: int) -> list[Drafting]:
        """The draft model reads what the step commits. It works off its backlog with the room that is left."""
        drafter = self.limits.drafter
        is_paused = self.is_paused(num_running)
        # After a prompt, the sampled token is one more than the batch has.
        new_tokens = [part.tokens if part.decodes else part.tokens + part.logits for part in scheduled]
        spare = self.limits.draft_prefill_tokens - sum(new_tokens)
        assigned = []
        for sequence, part, new in zip(sequences, scheduled, new_tokens, strict=True):
            length = len(sequence.tokens)
            wanted = sequence.speculates and not is_paused and length <= drafter.drafting_limit
            may_prefill = self._may_prefill(sequence)
            token_budget = 0
            backlog = self.backlogs[part.row]
            if may_prefill and self._prefills(sequence, wanted):
                caught_up = backlog if backlog < spare else spare
                token_budget = new + caught_up
                backlog -= caught_up
                spare -= caught_up
            elif drafter.absorbs:
                backlog = min(backlog + new, length + sequence.in_flight)

            drafts = use_draft_model = predicts = False
            if wanted and part.logits:
                drafts, use_draft_model = self._who_drafts(sequence, may_prefill, token_budget > 0 and not backlog)
                predicts = bool(sequence.given.prediction)
            assigned.append(Drafting(token_budget, backlog, drafts, use_draft_model, predicts))
            self.sizes[part.row] = drafter.nodes if drafts or predicts else 0
            if token_budget and length + sequence.in_flight > sequence.slots and sequence.longest > sequence.slots:
                backlog += 1  # The newest token may have no slot yet.
            self.backlogs[part.row] = backlog
        return assigned

    def draft_computed(self, plan: SchedulerOutput, place: int, length: int) -> int:
        drafting = plan.drafting[place]
        is_short_enough = length <= self.limits.drafter.prefills_below
        return length - drafting.backlog if drafting.token_budget and is_short_enough else 0

    def learn(
        self,
        sequences: list[Sequence],
        plan: SchedulerOutput,
        output: StepOutput,
        seconds: float | None,
        next_plan: SchedulerOutput | None,
    ) -> None:
        """Tells the watch how the drafts fared. A grammar or a prediction may have added to one, which is left out."""
        if not self.watch.is_open:
            return
        for sequence, part, tokens, accepted in zip(
            sequences, plan.scheduled, output.tokens, output.accepted, strict=True
        ):
            if sequence.finish or not tokens or sequence.given.grammar or sequence.given.prediction:
                continue
            self.watch.note_token(part.row, part.id, tokens[0])
            if part.decodes and part.tokens > 1:
                self.watch.record(accepted > 0)

    def note_sizes(self, plan: SchedulerOutput, counts: list[int]) -> None:
        for part, drafting in zip(plan.scheduled, plan.drafting, strict=True):
            self.sizes[part.row] = counts[part.row]
            if self.watch.is_open and drafting.drafts and not counts[part.row]:  # No step will verify this draft.
                self.watch.note_guess(part.row, part.id, NO_GUESS)

    def replace(self, row: int, accept_probs: list[float]) -> None:
        self.sizes[row] = len(accept_probs)

    def is_paused(self, num_sequences: int) -> bool:
        pause_at = self.limits.drafter.pause_at
        return self.paused or (pause_at is not None and min(num_sequences, self.limits.rows) >= pause_at)

    def _may_prefill(self, sequence: Sequence) -> bool:
        """Whether the draft model can serve this sequence at all."""
        drafter = self.limits.drafter
        return drafter.may_prefill(len(sequence.tokens)) and not (drafter.serves_one_scope and sequence.scope_index)

    def _prefills(self, sequence: Sequence, wanted: bool) -> bool:
        """Whether the draft model reads the sequence's new tokens. One that reads hidden states can never skip any."""
        return wanted or self.limits.drafter.reads_features

    def _who_drafts(self, sequence: Sequence, may_prefill: bool, is_caught_up: bool) -> tuple[bool, bool]:
        """Returns whether the sequence gets a draft, and whether the planner has the draft model contribute to it."""
        return is_caught_up or not may_prefill, False


class AdaptiveDrafts(FixedDrafts):
    """Stands between the planner, which sees only numbers, and the sequences."""

    needs_sizes = False

    def __init__(self, sizes: StepSizes, has_model_free: bool, watch: AcceptanceWatch | None = None) -> None:
        super().__init__(sizes.limits, watch)
        limits = sizes.limits
        catches_up = limits.drafter.absorbs and not limits.drafter.reads_features
        step_sizes = limits.max_decode_tokens, sizes.charged, limits.rows, limits.drafter.nodes
        self.planner = Planner(sizes.depths[1:], has_model_free, catches_up, *step_sizes)
        self._step_sizes = sizes
        self._setting = self.planner.best
        self._only_for: Sequence | None = None  # A paused draft model is explored on this sequence alone.
        self._is_alone = False  # The step has one sequence, and no other is about to join it.
        self._accept_probs: list[np.ndarray | None] = [None] * limits.rows  # These are of each row's nodes.
        self._usual_probs = np.zeros(limits.drafter.nodes)  # These stand in for a row that has had no draft yet.
        self._scopes: set[Scope] = set()  # The last step's sequences had these.

    def begin(self, running: list[Sequence], joining: list[Sequence]) -> None:
        batch = running + joining
        self._follow_scopes(batch)
        self._is_alone = len(batch) == 1
        served = [sequence for sequence in batch if sequence.speculates and self._may_prefill(sequence)]
        backlog = self._backlog_share(served), min(map(self._backlog_of, served), default=0)
        traffic = Traffic(len(batch), _context(running), bool(served) and not self.paused, *backlog)
        self._setting = self.planner.choose_setting(traffic)
        is_paused = not self._setting.depth and self.planner.exploring is None
        if is_paused and traffic.can_use_draft_model and self.watch.claim_step():
            # The planner drops a bad draft model within a few drafts, so it is explored until the watch has a verdict.
            self._setting = self._setting._replace(depth=self._step_sizes.depths[-1])
        self._only_for = self._explored_on(served)
        self.draft_limits = DraftLimits(self._setting.depth, self.planner.p_min, self.planner.p_cut)

    def nodes_to_verify(self, decoding: list[Sequence], prompt_tokens: int) -> list[int]:
        sizes = super().nodes_to_verify(decoding, prompt_tokens)
        if not any(sizes):
            return sizes
        probs = np.stack([self._probs_of(sequence.row) for sequence in decoding])
        exists = np.arange(probs.shape[1])[None, :] < np.array(sizes)[:, None]
        return self.planner.nodes_to_verify(np.where(exists, probs, 0), _context(decoding), prompt_tokens).tolist()

    def admit(self, new: NewRow) -> None:
        super().admit(new)
        self._accept_probs[new.row] = None

    def learn(
        self,
        sequences: list[Sequence],
        plan: SchedulerOutput,
        output: StepOutput,
        seconds: float | None,
        next_plan: SchedulerOutput | None,
    ) -> None:
        if self.watch.is_open:
            self._watch_guesses(sequences, plan, output)
        if self.limits.drafter.absorbs:
            self._take_back_rejected(sequences, plan, output, next_plan)
        nodes = self.limits.drafter.nodes
        forecasts = []
        for sequence, part, drafting in zip(sequences, plan.scheduled, plan.drafting, strict=True):
            if sequence.finish:
                continue
            probs = forecast = None
            if drafting.drafts and output.forecast is not None:
                forecast = Forecast.unpack(output.forecast[part.row], sequence.given.scope)
                probs = forecast.accept_probs[:nodes]
            if drafting.predicts:
                merged = output.predicted[part.id]
                probs = self._padded(merged.accept_probs())
                predicted = [
                    prob for prob, origin in zip(probs, merged.origins, strict=False) if origin & FROM_PREDICTION
                ]
                forecast = forecast and forecast.beside(predicted)
            if forecast:
                forecasts.append(forecast)
            if probs is not None:
                # If the next step is in flight, these drafts are being verified. They only hint at the ones after them.
                before = self._probs_of(part.row)
                self._accept_probs[part.row] = before + _SMOOTHING * (probs - before) if next_plan else probs
        if forecasts:
            mean = np.mean([forecast.accept_probs[:nodes] for forecast in forecasts], axis=0)
            self._usual_probs += _SMOOTHING * (mean - self._usual_probs)
            self.planner.record_drafts(forecasts, plan.draft_limits.depth)

        # The time includes launching the next step, so it says little if that one runs other drafters.
        if next_plan and _drafters_of(next_plan) != _drafters_of(plan):
            seconds = None
        levels = max((forecast.depth for forecast in forecasts), default=0)
        prompt_tokens = sum(part.tokens for part in plan.scheduled if not part.decodes)
        decoding = [sequence for sequence, part in zip(sequences, plan.scheduled, strict=True) if part.decodes]
        load = load_of(plan, self._step_sizes.charged_for(plan), _context(decoding), levels)
        self.planner.record(load, seconds, prompt_tokens, sum(map(len, output.tokens)))

    def note_sizes(self, plan: SchedulerOutput, counts: list[int]) -> None:
        """Does nothing, since the forecasts already say which nodes there are."""

    def replace(self, row: int, accept_probs: list[float]) -> None:
        super().replace(row, accept_probs)
        self._accept_probs[row] = self._padded(accept_probs)

    def forget_text(self) -> None:
        self.planner.forget_text()
        self._usual_probs = np.zeros_like(self._usual_probs)

    def _take_back_rejected(
        self, sequences: list[Sequence], plan: SchedulerOutput, output: StepOutput, next_plan: SchedulerOutput | None
    ) -> None:
        """A step that the draft model sat out added all its nodes to the backlogs, but only the accepted ones stay.

        If the next step already reads for a row, it was planned with that backlog, which then stands.
        """
        reading = _rows_read(plan) | (_rows_read(next_plan) if next_plan else set())
        for sequence, part, tokens in zip(sequences, plan.scheduled, output.tokens, strict=True):
            if part.decodes and not sequence.finish and part.row not in reading:
                self.backlogs[part.row] -= part.tokens - len(tokens)

    def _watch_guesses(self, sequences: list[Sequence], plan: SchedulerOutput, output: StepOutput) -> None:
        """Tells the watch of the draft model's own guesses, which the merged drafts may not even hold."""
        for sequence, part, drafting, tokens in zip(
            sequences, plan.scheduled, plan.drafting, output.tokens, strict=True
        ):
            if sequence.finish or not tokens:
                continue
            self.watch.note_token(part.row, part.id, tokens[0])
            if drafting.use_draft_model and output.forecast is not None:
                self.watch.note_guess(part.row, part.id, Forecast.unpack(output.forecast[part.row], None).guess)

    def _padded(self, accept_probs: list[float]) -> np.ndarray:
        padded = np.zeros(self.limits.drafter.nodes)
        padded[: len(accept_probs)] = accept_probs
        return padded

    def _follow_scopes(self, batch: list[Sequence]) -> None:
        """Forgets the scopes that have left. How well their text could be drafted must not show in later steps."""
        scopes = {sequence.given.scope for sequence in batch}
        if self._scopes and self._scopes.isdisjoint(scopes):
            self.forget_text()
        elif not self._scopes <= scopes:
            self.planner.keep_drafts_of(scopes)
        self._scopes = scopes

    def _explored_on(self, served: list[Sequence]) -> Sequence | None:
        """Returns the sequence on which a paused draft model is explored: the one of which it has least to read."""
        if self.planner.best.depth or not self._setting.depth:
            return None
        return min(served, key=self._backlog_of, default=None)

    def _backlog_share(self, served: list[Sequence]) -> float:
        """Returns how many tokens the draft model has to read, for each that these are counted on to write."""
        if not served:
            return 0
        return sum(map(self._backlog_of, served)) / sum(map(_tokens_to_count_on, served))

    def _backlog_of(self, sequence: Sequence) -> int:
        """Returns how many tokens the draft model has to read only in order to draft for a sequence."""
        if self.limits.drafter.reads_features:  # A head reads every token anyway.
            return 0
        return len(sequence.tokens) if sequence.row < 0 else self.backlogs[sequence.row] + sequence.prefill_left

    def _uses_draft_model(self, sequence: Sequence) -> bool:
        return self._setting.depth > 0 and self._only_for in (None, sequence)

    def _prefills(self, sequence: Sequence, wanted: bool) -> bool:
        """A lone prompt is read from its last chunk on, so that its first token does not wait.

        In a batch, reading it later would only hold up other tokens, and keep sequences from sharing the work.
        """
        is_early = self._is_alone and sequence.prefill_left > 0
        return self.limits.drafter.reads_features or (wanted and not is_early and self._uses_draft_model(sequence))

    def _who_drafts(self, sequence: Sequence, may_prefill: bool, is_caught_up: bool) -> tuple[bool, bool]:
        use_draft_model = is_caught_up and self._uses_draft_model(sequence)
        return use_draft_model or self._setting.model_free, use_draft_model

    def _probs_of(self, row: int) -> np.ndarray:
        probs = self._accept_probs[row]
        return self._usual_probs if probs is None else probs


def load_of(plan: SchedulerOutput, charged_tokens: int, context: int, levels: int) -> StepLoad:
    """Returns the work of a step in which the draft model went this many levels deep.

    A draft counts as a chain. What a tree takes beyond that is in the measured time of a pass.
    """
    prefilled = 0
    for place, drafting in enumerate(plan.drafting):
        part = plan.scheduled[place]
        # A token budget is only a bound. A draft model that keeps up reads about one token of a decode step.
        keeps_up = part.decodes and drafting.token_budget == part.tokens
        prefilled += 1 if keeps_up else drafting.token_budget
    later_levels = max(0, levels - 1)  # The first level comes with reading the last token.
    return StepLoad(
        tokens=charged_tokens,
        logits=sum(part.logits for part in plan.scheduled),
        context=context,
        drafts=sum(drafting.drafts for drafting in plan.drafting),
        passes=later_levels + (1 if prefilled else 0),
        drafter_tokens=prefilled + later_levels * sum(drafting.use_draft_model for drafting in plan.drafting),
    )


def _tokens_to_count_on(sequence: Sequence) -> float:
    """Returns the tokens over which reading a sequence has to pay off: half of those that are expected.

    A reply may end at any time, and a long one is likelier to go on. The half is a margin, since the drafts that
    promise a gain are often of other text.
    """
    written = len(sequence.tokens) - sequence.prompt_length
    return min(_SHORT_REPLY + written, sequence.limit - len(sequence.tokens)) / 2


def _rows_read(plan: SchedulerOutput) -> set[int]:
    """Returns the rows of which the draft model reads tokens in a step."""
    return {part.row for part, drafting in zip(plan.scheduled, plan.drafting, strict=True) if drafting.token_budget}


def _context(sequences: list[Sequence]) -> int:
    """Returns how many tokens these sequences have in the cache."""
    return sum(len(sequence.tokens) - sequence.prefill_left for sequence in sequences)


def _drafters_of(plan: SchedulerOutput) -> tuple[bool, int]:
    """Returns whether a step drafts, and how deep its draft model may go."""
    return any(drafting.drafts for drafting in plan.drafting), plan.draft_limits.depth
