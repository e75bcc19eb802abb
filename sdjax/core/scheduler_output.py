"""What the scheduler tells the model runner to do in a step, and what it hears back. All of it is plain data."""

from collections import abc
from typing import NamedTuple

import numpy as np

from sdjax.core.messages import DraftRecord, NewSequence
from sdjax.images import PromptImage

# A node's origin has these bits. One that a grammar has forced, and nothing else has drafted, has none.
FROM_DRAFTER = 1
FROM_PREDICTION = 2
FROM_HOST = 4  # A `HostProposer` has drafted it.


class NewRow(NamedTuple):
    """A sequence that takes a row in this step, because it is new or was preempted."""

    given: NewSequence
    tokens: list[int]  # These are its prompt and its output so far.
    row: int
    pages: list[int]
    computed: int  # The prefix cache has this many of its tokens.
    draft_computed: int  # This many of those are in the drafter's pool too.
    scope_index: int = 0
    begins_scope: bool = False  # What the drafter has learned at that index is another scope's.
    adapter_slot: int = -1
    loads_adapter: bool = False  # That slot holds another adapter so far.


class Needs(NamedTuple):
    """What a sequence asks of a step beyond plain sampling. It decides which programs run."""

    filtered: bool = False  # It needs the slower sampler, which has filters, logits processors and masks.
    constrained: bool = False  # The host makes masks for it.
    traced: bool = False
    logprobs: int | None = None  # These two are the numbers of likeliest tokens that it wants.
    prompt_logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()  # Its output reports these in place of the likeliest.


class ScheduledSequence(NamedTuple):
    """One sequence's part of the target's batch."""

    id: int
    row: int
    tokens: int  # It has at most this many in the batch.
    logits: int  # This many of them are sampled from, which also bounds the tokens that it gains.
    decodes: bool  # Otherwise these are a chunk of its prompt.
    scores_prompt: bool = False
    needs: Needs = Needs()


class Drafting(NamedTuple):
    """What the drafter does for one sequence, at the end of the step."""

    token_budget: int  # Its draft prefill takes at most this many tokens.
    backlog: int  # That leaves it at most this many tokens behind the target.
    drafts: bool
    use_draft_model: bool  # Under the planner: the draft model contributes, beside the model-free drafters.
    predicts: bool  # Its prediction is merged into the draft, or is the whole draft if the drafter makes none.


class DraftLimits(NamedTuple):
    """Under the planner, how far the draft model goes in this step."""

    depth: int = 0
    p_min: float = 0.0  # It stops at a path that is less likely than this.
    p_cut: float = 0.0  # A node that is less likely than this is seldom verified.


class CacheUpdates(NamedTuple):
    """Changes to the KV cache's tables and states."""

    new_pages: abc.Sequence[tuple[int, list[int]]] = ()  # Each of these rows gains these pages.
    window_pages: abc.Sequence[tuple[int, int]] = ()  # Each of these pages gets this one in the sliding layers' pools.
    restores: abc.Sequence[tuple[int, int]] = ()  # Recurrent states are copied from row to row, before the step
    saves: abc.Sequence[tuple[int, int]] = ()  # and after it.


class ImageStretch(NamedTuple):
    """The tokens of a prompt that a model reads in this step, if they begin before its last image ends."""

    row: int
    start: int
    end: int
    images: abc.Sequence[PromptImage]  # These are all of the prompt's.
    owner: bytes | int  # Stretches share embeddings only if theirs are equal.


class SchedulerOutput(NamedTuple):
    """The plan of one step. Its counts are upper bounds, since an earlier step may still be in flight."""

    admitted: abc.Sequence[NewRow] = ()
    scheduled: abc.Sequence[ScheduledSequence] = ()
    cache: CacheUpdates = CacheUpdates()
    drafting: abc.Sequence[Drafting] = ()  # There is one for each scheduled sequence, or none without a drafter.
    draft_limits: DraftLimits = DraftLimits()
    images: abc.Sequence[ImageStretch] = ()  # These are the target's,
    draft_images: abc.Sequence[ImageStretch] = ()  # and these the draft model's, if it sees images.


class ScoredToken(NamedTuple):
    """A committed token with its logprob, and the likeliest tokens at its position or those that were named."""

    row: int
    position: int
    token: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    top_ranks: list[int]


class StepOutput(NamedTuple):
    """The result of one step. The first four fields have an entry for each scheduled sequence."""

    tokens: list[list[int]]
    nodes: list[int]  # This many were verified.
    accepted: list[int]
    broken: list[int]  # The last token is none: its logits were not finite, or were all masked.
    scored: abc.Sequence[ScoredToken] = ()
    records: abc.Mapping[int, DraftRecord] = {}  # Traced sequences have these, by row.
    forecast: np.ndarray | None = None  # For the planner, this describes each row's new draft.
    predicted: abc.Mapping[int, "HostDraft"] = {}  # By id, these are the new drafts that predictions have added to.
    corrected: abc.Sequence[int] = ()  # For each scheduled sequence, a rejected node ended the accepted path.


class HostDraft(NamedTuple):
    """One row's draft. Parents come before their children, and the root is -1."""

    tokens: list[int]
    parents: list[int]
    probs: list[float]  # Each is the node's chance if its parent is accepted.
    origins: list[int]

    def accept_probs(self) -> list[float]:
        """Returns each node's chance of being accepted."""
        probs = [1.0]
        for parent, prob in zip(self.parents, self.probs, strict=True):
            probs.append(probs[parent + 1] * prob)
        return probs[1:]

    def paths(self) -> list[tuple[int, ...]]:
        """Returns the tokens that lead to the root and to each node."""
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(self.tokens, self.parents, strict=True):
            paths.append((*paths[parent + 1], token))
        return paths


class NewDrafts(NamedTuple):
    """The drafts that the next step verifies, by row."""

    counts: list[int]
    tokens: np.ndarray
    parents: np.ndarray | None  # Chains have none.
    probs: np.ndarray
    origins: np.ndarray | None = None  # Without these, every node is the drafter's.

    def of(self, row: int) -> HostDraft:
        """Returns one row's draft. A faulty proposer may have written anything, so it is clipped as on the device."""
        count = self.counts[row]
        # Every row with a grammar comes here twice in a step, and for so few nodes lists are quicker than numpy.
        stated = range(-1, count - 1) if self.parents is None else self.parents[row, :count].tolist()
        parents = [min(max(parent, -1), node - 1) for node, parent in enumerate(stated)]
        probs = [min(prob, 1.0) if prob > 0 else 0.0 for prob in self.probs[row, :count].tolist()]  # NaN becomes 0.
        origins = [FROM_DRAFTER] * count if self.origins is None else self.origins[row, :count].tolist()
        return HostDraft(self.tokens[row, :count].tolist(), parents, probs, origins)
