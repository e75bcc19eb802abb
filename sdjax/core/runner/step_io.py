"""What passes between host and device in a step. Input and report are one array each, since each costs time."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.cache.batch import NO_ROW
from sdjax.core.limits import Limits
from sdjax.core.messages import DraftRecord
from sdjax.core.scheduler_output import HostDraft, NewDrafts, SchedulerOutput, ScoredToken, StepOutput
from sdjax.sampling_params import MAX_LOGPROB_TOKEN_IDS
from sdjax.spec import Accepted, Draft, Step
from sdjax.spec.draft import Tree
from sdjax.spec.logprobs import CommittedLogprobs

_WHOLE = 2**16  # This stands for a probability of 1.


class _Out:
    """The columns of a report. The first four are the `Step`. The tokens and then the path take the rest."""

    START = 0
    KNOWN = 1
    NODES = 2
    SAMPLES = 3
    DEPTH = 4
    BROKEN = 5
    COUNT = 6
    CORRECTED = 7
    TOKENS = 8


class StepInput(NamedTuple):
    """A `SchedulerOutput` as the device gets it, by row."""

    tokens: Array
    token_budget: Array
    drafts: Array
    output_logprobs: Array
    prompt_logprobs: Array
    use_draft_model: Array
    p_min: Array  # These two are the same in every row.
    p_cut: Array
    scheduled: Array  # This is not by row. It lists the rows that have tokens, in order, and then NO_ROW.
    new_pages: Array  # They are padded with -1.

    @staticmethod
    def pack(plan: SchedulerOutput, limits: Limits) -> np.ndarray:
        """Returns the plan as one table, with a column for each field and several for the last."""
        table = _blank_input(limits.rows, limits.max_new_pages).copy()
        if not plan.scheduled:
            return table

        _, row_numbers, tokens, _, _, scores_prompt, needs = zip(*plan.scheduled, strict=True)
        rows = np.array(row_numbers)
        columns = _columns(table)
        columns.scheduled[: len(rows)] = sorted(row_numbers)
        columns.tokens[rows] = tokens
        if with_logprobs := [row for row, one in zip(row_numbers, needs, strict=True) if one.logprobs is not None]:
            columns.output_logprobs[with_logprobs] = True
        if any(scores_prompt):
            columns.prompt_logprobs[rows] = scores_prompt
        if plan.drafting:
            token_budgets, _, drafts, use_draft_model, _ = zip(*plan.drafting, strict=True)
            columns.token_budget[rows] = token_budgets
            columns.drafts[rows] = drafts
            if any(use_draft_model):
                columns.use_draft_model[rows] = use_draft_model
        if plan.draft_limits.p_min:
            columns.p_min[:] = plan.draft_limits.p_min * _WHOLE
            columns.p_cut[:] = plan.draft_limits.p_cut * _WHOLE
        for row, pages in plan.cache.new_pages:
            columns.new_pages[row, : len(pages)] = pages
        return table

    @staticmethod
    def unpack(table: Array) -> "StepInput":
        columns = _columns(table)
        flags = {name: getattr(columns, name) > 0 for name in _FLAGS}
        return columns._replace(p_min=columns.p_min / _WHOLE, p_cut=columns.p_cut / _WHOLE, **flags)


_FLAGS = ("drafts", "output_logprobs", "prompt_logprobs", "use_draft_model")
_NEW_PAGES = StepInput._fields.index("new_pages")


def _columns(table: Any) -> Any:
    """Returns a `StepInput` of the table's columns as they are. Those of a NumPy array are views."""
    return StepInput._make([*(table[:, index] for index in range(_NEW_PAGES)), table[:, _NEW_PAGES:]])


@functools.cache
def _blank_input(rows: int, max_new_pages: int) -> np.ndarray:
    table = np.zeros((rows, _NEW_PAGES + max_new_pages), np.int32)
    _columns(table).scheduled[:] = NO_ROW
    _columns(table).new_pages[:] = -1
    return table


class DraftSnapshot(NamedTuple):
    """The drafts by row, as a step finds them. Only a step with a traced or constrained sequence sends it."""

    size: Array
    tokens: Array
    parents: Array
    probs: Array
    odds: Array

    def read(self) -> NewDrafts:
        tokens, parents, probs = map(np.asarray, (self.tokens, self.parents, self.probs))
        return NewDrafts(np.asarray(self.size).tolist(), tokens, parents, probs)


class PredictedDrafts(NamedTuple):
    """The new drafts of some sequences, with their predictions merged in."""

    ids: list[int]
    draft: Draft
    origins: Array

    def read(self) -> dict[int, HostDraft]:
        draft, origins = jax.tree.map(np.asarray, (self.draft, self.origins))
        drafts = NewDrafts(draft.count.tolist(), draft.tokens, draft.parents, draft.probs, origins)
        return {one: drafts.of(place) for place, one in enumerate(self.ids)}


def pack_drafts(drafts: Mapping[int, HostDraft], limits: Limits) -> np.ndarray:
    """Returns the drafts as one table.

    A row has its draft's size, or -1 to keep the one that it has. Tokens, parents and the bits of probs follow.
    """
    counts = np.full(limits.rows, -1, np.int32)
    fields = np.zeros((limits.rows, 3, limits.drafter.nodes), np.int32)
    for row, draft in drafts.items():
        counts[row] = len(draft.tokens)
        fields[row, :, : counts[row]] = draft.tokens, draft.parents, np.array(draft.probs, np.float32).view(np.int32)
    return np.column_stack([counts, fields.reshape(limits.rows, -1)])


def unpack_drafts(table: Array, branches: bool) -> Draft:
    tokens, parents, probs = jnp.split(table[:, 1:], 3, axis=1)
    return Draft(tokens, probs.view(jnp.float32), table[:, 0], parents if branches else None)


def pack_named_ids(plan: SchedulerOutput, limits: Limits, top: int) -> np.ndarray:
    """Returns each row's `logprob_token_ids`, padded with -1, for a program that reports `top` tokens."""
    table = np.full((limits.rows, min(top, MAX_LOGPROB_TOKEN_IDS)), -1, np.int32)
    for work in plan.scheduled:
        if work.logits and (ids := work.needs.logprob_token_ids):
            table[work.row, : len(ids)] = ids
    return table


class Launched(NamedTuple):
    """A step's results, already on their way to the host."""

    plan: SchedulerOutput
    report: Array
    logprobs: list[CommittedLogprobs]
    forecast: Array | None
    drafts: DraftSnapshot | None
    predicted: list[PredictedDrafts]

    def is_ready(self) -> bool:
        return self.report.is_ready()  # type: ignore[attr-defined, unused-ignore]

    def read(self) -> StepOutput:
        """Waits for the step's tokens, and returns its results. The drafter may still be at work."""
        report = np.asarray(self.report)
        table = report.take([work.row for work in self.plan.scheduled], axis=0)
        columns = table.T[: _Out.TOKENS].tolist()
        counts = columns[_Out.COUNT]
        tokens = table[:, _Out.TOKENS : _Out.TOKENS + max(counts)].tolist()
        if min(counts) < max(counts):
            tokens = [line[:count] for line, count in zip(tokens, counts, strict=True)]
        return StepOutput(
            tokens=tokens,
            nodes=columns[_Out.NODES],
            accepted=columns[_Out.DEPTH],
            broken=columns[_Out.BROKEN],
            corrected=columns[_Out.CORRECTED],
            scored=[scored for part in self.logprobs for scored in _read_logprobs(part)],
            records={work.row: self._record(report, work.row) for work in self.plan.scheduled if work.needs.traced},
        )

    def is_drafting(self) -> bool:
        return self.forecast is not None and not self.forecast.is_ready()  # type: ignore[attr-defined, unused-ignore]

    def read_forecast(self) -> np.ndarray | None:
        """Waits for the new drafts, and returns the planner's forecast of them, if there is one."""
        return None if self.forecast is None else np.asarray(self.forecast)

    def read_predicted(self) -> dict[int, HostDraft]:
        """Waits for the new drafts, and returns by id those that a prediction has added to."""
        return {one: draft for part in self.predicted for one, draft in part.read().items()}

    def _record(self, report: np.ndarray, row: int) -> DraftRecord:
        """Returns a traced row's draft, and what the step made of it."""
        if self.drafts is None:
            return DraftRecord()
        size, *fields = (np.asarray(field)[row] for field in self.drafts)
        tokens, parents, probs, odds = (field[:size].tolist() for field in fields)
        accepted = unpack_report(report[[row]])
        path = accepted.path[0, 1 : 1 + accepted.depth[0]] - 1
        return DraftRecord(tokens, parents, probs, odds, int(accepted.step.nodes[0]), path.tolist())


def pack_step(step: Step) -> Array:
    return jnp.column_stack([step.start, step.known, step.nodes, step.samples])


def unpack_step(table: Array) -> Step:
    return Step(table[:, _Out.START], table[:, _Out.KNOWN], table[:, _Out.NODES], table[:, _Out.SAMPLES] > 0)


def is_corrected(accepted: Accepted, draft: Draft) -> Array:
    """Returns for each row whether a verified node hung under the last accepted one, and so was rejected."""
    parents = Tree.of(draft).parents[:, 1:]
    is_verified = jnp.arange(parents.shape[1])[None, :] < accepted.step.nodes[:, None]
    last = jnp.take_along_axis(accepted.path, accepted.depth[:, None], axis=1)
    return (is_verified & (parents == last)).any(axis=1)


def pack_report(accepted: Accepted, corrected: Array) -> Array:
    fields = [accepted.depth, accepted.broken, accepted.count, corrected, accepted.tokens, accepted.path]
    return jnp.column_stack([pack_step(accepted.step), *fields])


def unpack_report(report: Any) -> Accepted:
    """Returns the report's fields. It only slices and compares, so a NumPy array stays on the host."""
    middle = (_Out.TOKENS + report.shape[1]) // 2
    return Accepted(
        step=unpack_step(report),
        path=report[:, middle:],
        depth=report[:, _Out.DEPTH],
        tokens=report[:, _Out.TOKENS : middle],
        count=report[:, _Out.COUNT],
        broken=report[:, _Out.BROKEN] > 0,
    )


def _read_logprobs(part: CommittedLogprobs) -> list[ScoredToken]:
    """Returns the scored tokens, without padding and without dead ends, at which no token was sampled."""
    columns = (np.asarray(column).tolist() for column in (part.row, part.position, *part.values))
    return [scored for scored in map(ScoredToken, *columns) if scored.row >= 0 and scored.token >= 0]
