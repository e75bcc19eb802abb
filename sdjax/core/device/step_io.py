"""What passes between host and device in a step. Input and report are one array each, since each costs time."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.core.scheduling.plan import Limits, Plan
from sdjax.frontend.tracer import Verdict
from sdjax.spec import Accepted, Step
from sdjax.spec.requests import NO_ROW

_WHOLE = 2**16  # a probability of 1


class StepInput(NamedTuple):
    """What a step is to do, by row."""

    tokens: Array
    allowance: Array
    drafts: Array
    output_logprobs: Array
    prompt_logprobs: Array
    deep: Array
    floor: Array  # the same in every row
    scheduled: Array  # not by row: the rows that have tokens, in order, and then NO_ROW
    new_pages: Array  # padded with -1

    @classmethod
    def pack(cls, plan: Plan, limits: Limits) -> np.ndarray:
        fields = len(cls._fields) - 1
        table = np.zeros((limits.rows, fields + limits.max_new_pages), np.int32)
        table[:, fields:] = -1
        rows: list[int] = []
        values: list[int] = []
        for work in plan.work:
            request = work.request
            rows.append(request.row)
            values += (work.count, work.allowance, work.drafts, request.logprobs is not None, work.scores_prompt)
            values.append(work.deep)
            if work.new_pages:
                table[request.row, fields : fields + len(work.new_pages)] = work.new_pages
        table[rows, :6] = np.array(values, np.int32).reshape(-1, 6)
        table[:, 6] = plan.choice.floor * _WHOLE
        table[:, 7] = sorted(rows) + [NO_ROW] * (limits.rows - len(rows))
        return table

    @classmethod
    def unpack(cls, table: Array) -> "StepInput":
        flags = [table[:, column] > 0 for column in range(2, 6)]
        return cls._make([table[:, 0], table[:, 1], *flags, table[:, 6] / _WHOLE, table[:, 7], table[:, 8:]])


class Outcome(NamedTuple):
    """What the host needs of a request's row in a report."""

    nodes: int  # that were verified
    depth: int  # that was accepted
    broken: int
    tokens: list[int]


class DraftSnapshot(NamedTuple):
    """The drafts by row, as a step finds them. Only a step with a traced request sends it."""

    size: Array
    tokens: Array
    parents: Array
    probs: Array
    odds: Array


def pack_step(step: Step) -> Array:
    return jnp.column_stack([step.start, step.known, step.nodes, step.samples])


def unpack_step(table: Array) -> Step:
    return Step(table[:, 0], table[:, 1], table[:, 2], table[:, 3] > 0)


def pack_report(accepted: Accepted) -> Array:
    fields = [accepted.depth, accepted.broken, accepted.count, accepted.tokens, accepted.path]
    return jnp.column_stack([pack_step(accepted.step), *fields])


def unpack_report(report: Any) -> Accepted:
    """It only slices and compares, so a NumPy array stays on the host."""
    middle = (7 + report.shape[1]) // 2
    tokens, path = report[:, 7:middle], report[:, middle:]
    return Accepted(unpack_step(report), path, report[:, 4], tokens, report[:, 6], report[:, 5] > 0)


def read_report(report: Array, rows: list[int]) -> list[Outcome]:
    """Waits for the step."""
    table = np.asarray(report)[rows]
    lines = table[:, : 7 + table[:, 6].max(initial=0)].tolist()
    return [Outcome(line[2], line[4], line[5], line[7 : 7 + line[6]]) for line in lines]


def read_verdict(report: Array, drafts: DraftSnapshot | None, row: int) -> Verdict:
    if drafts is None:
        return Verdict()
    size, *fields = (np.asarray(field)[row] for field in drafts)
    accepted = unpack_report(np.asarray(report)[[row]])
    tokens, parents, probs, odds = (field[:size].tolist() for field in fields)
    path = accepted.path[0, 1 : 1 + accepted.depth[0]] - 1
    return Verdict(tokens, parents, probs, odds, int(accepted.step.nodes[0]), path.tolist())
