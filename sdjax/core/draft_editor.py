"""Changes the device's drafts on the host, between one step and the next, for grammars and a host proposer."""

import logging
from collections.abc import Collection, Mapping

from sdjax.core.grammars import Constraint, Grammars
from sdjax.core.host_drafter import HostDrafter
from sdjax.core.host_drafts import attribute_nodes, revise
from sdjax.core.messages import Finish, SequenceUpdate
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.core.scheduler import Scheduler
from sdjax.core.scheduler_output import HostDraft, NewDrafts, SchedulerOutput
from sdjax.errors import ProposerError

logger = logging.getLogger(__name__)


class DraftEditor:
    """Keeps each draft that is not just a drafter's, until the step that verifies it has been read."""

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, grammars: Grammars, host_drafter: HostDrafter | None
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._grammars = grammars
        self._host_drafter = host_drafter
        self._drafts: dict[int, HostDraft] = {}  # They are by their sequences' ids.

    def needs_tokens_at_once(self) -> bool:
        """Returns whether the host has a hand in the next drafts, for which it needs each step's tokens at once."""
        if self._host_drafter and not self._scheduler.policy.is_paused(len(self._scheduler.running)):
            return any(sequence.speculates for sequence in self._scheduler.sequences.values())
        return self._revising_pays()

    def attribute(self, updates: list[SequenceUpdate]) -> None:
        """Says in a step's updates where the nodes of the edited drafts that it verified came from."""
        if not self._drafts:
            return
        for update in updates:
            verified = self._drafts.pop(update.id, None)
            if verified and update.decoded:  # A preempted sequence has lost its draft.
                attribute_nodes(update, verified)

    def note_predicted(self, drafts: Mapping[int, HostDraft]) -> None:
        """Takes the new drafts, by id, to which the device has added from a prediction."""
        self._drafts |= {one: draft for one, draft in drafts.items() if one in self._scheduler.sequences}

    def edit(self, plan: SchedulerOutput, updates: list[SequenceUpdate]) -> None:
        """Reads the step's new drafts and tells the policy their sizes. A host proposer and grammars then change them.

        No later step may have been launched. The next plan is then exact. If the host proposer fails for a sequence,
        its update is marked as finished, and the caller has to abort it.
        """
        policy = self._scheduler.policy
        drafter = self._scheduler.limits.drafter
        hosted = self._hosted(updates)
        needs_sizes = policy.needs_sizes and any(one.drafts or one.predicts for one in plan.drafting)
        if not (hosted or needs_sizes or self._revising(plan)):
            return
        drafts = self._runner.read_drafts()
        policy.note_sizes(plan, drafts.counts)
        changed = self._add_host_nodes(hosted, drafts)
        for constraint in self._revising(plan):
            sequence = constraint.sequence
            draft = self._drafts.get(sequence.id) or drafts.of(sequence.row)
            depth = min(drafter.depth, sequence.limit - len(sequence.tokens) - 1)
            with constraint.charged(masks=1):
                revised = revise(draft, constraint, drafter.nodes, depth)
            self._drafts[sequence.id] = revised
            policy.replace(sequence.row, revised.accept_probs())
            if revised != draft:
                changed[sequence.row] = revised
        if changed:
            self._runner.put_drafts(changed)

    def remove(self, ids: Collection[int]) -> None:
        for one in ids:
            self._drafts.pop(one, None)

    def clear(self) -> None:
        self._drafts.clear()

    def _revising_pays(self) -> bool:
        """Returns whether steps should run one at a time, so that the host can add what grammars force to drafts.

        That costs every sequence a little, and is worth it when at least half of them have a grammar.
        """
        if not self._grammars or not self._scheduler.limits.drafter.takes_host_drafts:
            return False
        running = self._scheduler.running
        guided = sum(sequence.given.grammar is not None and sequence.speculates for sequence in running)
        return 2 * guided >= max(1, len(running))

    def _hosted(self, updates: list[SequenceUpdate]) -> list[SequenceUpdate]:
        """Returns the updates of the sequences for which a host proposer drafts next."""
        scheduler = self._scheduler
        if not self._host_drafter or scheduler.policy.is_paused(len(scheduler.running)):
            return []
        longest = scheduler.limits.drafter.drafting_limit
        unfinished = [(update, scheduler.sequences[update.id]) for update in updates if not update.finish]
        return [update for update, one in unfinished if one.speculates and len(one.tokens) <= longest]

    def _add_host_nodes(self, updates: list[SequenceUpdate], drafts: NewDrafts) -> dict[int, HostDraft]:
        """Returns the drafts that the host proposer has added to, by row."""
        changed = {}
        for update in updates:
            assert self._host_drafter
            sequence = self._scheduler.sequences[update.id]
            draft = self._drafts.get(sequence.id) or drafts.of(sequence.row)
            try:
                joined = self._host_drafter.add_to(draft, sequence)
            except ProposerError as error:
                logger.error("A request was aborted: %s", error, exc_info=error.__cause__)
                update.finish = Finish("abort", error=str(error), exception=error)
                continue
            if joined != draft:
                self._drafts[sequence.id] = changed[sequence.row] = joined
                self._scheduler.policy.replace(sequence.row, joined.accept_probs())
        return changed

    def _revising(self, plan: SchedulerOutput) -> list[Constraint]:
        """Returns the constraints that revise their sequence's next draft."""
        if not self._grammars or not self._scheduler.limits.drafter.takes_host_drafts:
            return []
        if self._scheduler.policy.is_paused(len(self._scheduler.running)):
            return []
        constraints = [self._grammars.of(work.id) for work in plan.scheduled if work.logits]
        unfinished = [one for one in constraints if one and not one.sequence.finish]
        return [one for one in unfinished if one.sequence.speculates and not one.is_slow]
