"""What the scheduler tells the runner to do in a step, and what it hears back. Nobody changes either."""

from collections import abc
from typing import NamedTuple

import numpy as np

from sdjax.core.messages import DraftRecord
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.planner import DraftDecision


class Admission(NamedTuple):
    sequence: Sequence
    cached: int  # It shares the pages of this many tokens.
    absorbed: int  # This many of those are in the drafter's pool too.
    loads_adapter: bool = False  # Its adapter's slot holds another one so far.
    begins_scope: bool = False  # What the drafter has learned at its scope's index is another's.


class ScheduledSequence(NamedTuple):
    """One sequence's part of the target's batch."""

    sequence: Sequence
    row: int
    tokens: int  # It has at most this many in the batch.
    logits: int  # This many of them are sampled from, which also bounds the tokens that it gains.
    decodes: bool  # Otherwise these are a chunk of its prompt.
    scores_prompt: bool


class Drafting(NamedTuple):
    """What the drafter does for one sequence, at the end of the step."""

    token_budget: int  # It absorbs at most this many tokens.
    backlog: int  # That leaves at most this many unabsorbed.
    drafts: bool
    use_draft_model: bool  # Under the planner: the drafter that absorbs drafts too, beside the lookups.


class SchedulerOutput(NamedTuple):
    admitted: abc.Sequence[Admission] = ()
    work: abc.Sequence[ScheduledSequence] = ()
    new_pages: abc.Sequence[tuple[int, list[int]]] = ()  # Each of these rows gains these pages.
    drafting: abc.Sequence[Drafting] = ()  # There is one for each entry of `work`, or none without a drafter.
    decision: DraftDecision = DraftDecision(lookups=False)
    window_table: abc.Sequence[tuple[int, int]] = ()  # Each of these pages gets this twin in the sliding layers' pools.
    restores: abc.Sequence[tuple[int, int]] = ()  # Recurrent states are copied from row to row, before the step
    saves: abc.Sequence[tuple[int, int]] = ()  # and after it.


class ScoredToken(NamedTuple):
    row: int
    position: int
    token: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class StepOutput(NamedTuple):
    """The first four have an entry for each entry of the plan's `work`."""

    tokens: list[list[int]]
    nodes: list[int]  # This many were verified.
    accepted: list[int]
    broken: list[int]  # The last token is none: its logits were not finite, or were all masked.
    scored: abc.Sequence[ScoredToken] = ()
    records: abc.Mapping[int, DraftRecord] = {}  # Traced sequences have these, by row.
    forecast: np.ndarray | None = None  # For the planner, this describes each row's new draft.


class HostDraft(NamedTuple):
    """One row's draft. Parents come before their children, and the root is -1."""

    tokens: list[int]
    parents: list[int]
    probs: list[float]

    def gains(self) -> list[float]:
        """Returns each node's chance of being accepted."""
        gains = [1.0]
        for parent, prob in zip(self.parents, self.probs, strict=True):
            gains.append(gains[parent + 1] * prob)
        return gains[1:]


class NewDrafts(NamedTuple):
    """The drafts that the next step verifies, by row."""

    counts: list[int]
    tokens: np.ndarray
    parents: np.ndarray | None  # Chains have none.
    probs: np.ndarray

    def of(self, row: int) -> HostDraft:
        """A faulty proposer may have written anything. The device reads its parents in the same way."""
        count = self.counts[row]
        before = np.arange(-1, count - 1)
        parents = before if self.parents is None else np.clip(self.parents[row, :count], -1, before)
        probs = np.clip(np.nan_to_num(self.probs[row, :count]), 0, 1)
        return HostDraft(self.tokens[row, :count].tolist(), parents.tolist(), probs.tolist())
