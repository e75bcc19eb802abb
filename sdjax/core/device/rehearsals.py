"""Runs the runner's own code over shapes in place of arrays, which compiles its programs and touches no sequence."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sdjax.core.device.compiler import Compiler, Name
from sdjax.core.device.executables import outlined
from sdjax.core.device.runner import Runner
from sdjax.core.device.weights import Weights
from sdjax.core.scheduling.buckets import Buckets, LogprobShape, Shape
from sdjax.core.scheduling.limits import Limits


class Rehearsal(NamedTuple):
    """A step of some shape, or else one of the small programs that run between steps."""

    shape: Shape | None = None
    logprobs: LogprobShape | None = None
    chore: str = ""

    def programs(self, limits: Limits) -> list[Name]:
        """Returns the names of those that it runs."""
        if self.shape is None:
            return [(self.chore,)]
        names = [name for part in programs_by_size(self.shape, limits).values() for name in part]
        if self.logprobs:
            names.append(("logprobs", self.logprobs.size, self.logprobs.top))
        return names


def programs_by_size(shape: Shape, limits: Limits) -> dict[str, list[Name]]:
    """Returns the names of a step's programs, under the field of the shape that sets their size."""
    if shape.joined:
        return {"tokens": [("joined", shape)]}
    names: dict[str, list[Name]] = {
        "tokens": [("score", shape.tokens)],
        "logits": [("accept", shape.logits, shape.filtered)],
    }
    if shape.drafts and limits.drafter.observes:
        names["logits"].append(("observe", shape.logits))
    if shape.absorbed:
        names["absorbed"] = [("absorb", shape.absorbed)]
    if shape.drafts:
        names["drafts"] = [("draft", shape.drafts, shape.drafts_filtered, shape.depth)]
    return names


def every_rehearsal(buckets: Buckets) -> list[Rehearsal]:
    """Returns rehearsals that between them run every program but `allocate`."""
    shapes = list(buckets.covering_shapes())
    return [
        *(Rehearsal(chore=name) for name in buckets.limits.chores),
        *map(Rehearsal, shapes),
        *(Rehearsal(shapes[0], logprobs) for logprobs in buckets.logprob_shapes()),
    ]


class Understudy:
    """Holds the shapes of a runner's arrays and none of their memory. Any thread may have it rehearse."""

    def __init__(self, runner: Runner) -> None:
        placement = runner.compiler.placement
        self._weights = [OutlinedWeights(one.outline, one.placed_outline) for one in (runner.target, runner.drafter)]
        self._state = outlined(runner.state, placement)
        self._programs = runner.programs
        self._buckets = runner.buckets
        self._compiler = _Outliner(runner.compiler)

    def rehearse(self, rehearsal: Rehearsal) -> None:
        target, drafter = self._weights
        runner = Runner(target, drafter, self._programs, self._buckets, self._compiler, self._state)
        if rehearsal.shape:
            runner.rehearse(rehearsal.shape, rehearsal.logprobs)
        else:
            runner.rehearse_chore(rehearsal.chore)


class OutlinedWeights(Weights):
    """Has the shape, the type and the place of each array."""

    def __init__(self, outline: Any, arrays: tuple[Any, ...]) -> None:
        self.outline = outline
        self.arrays = arrays


class _Outliner(Compiler):
    """Has a compiler get each program that is called, and returns the shapes of its results."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def call(self, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **static: Any) -> Any:
        return self._compiler.prepare(function, *args, donate=donate, **static).out_info
