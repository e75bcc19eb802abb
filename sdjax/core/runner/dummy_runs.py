"""Runs the runner's own code over shapes in place of arrays, which compiles its programs and touches no sequence."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sdjax.core.compilation.compiler import Compiler, Name
from sdjax.core.compilation.executables import abstractify
from sdjax.core.limits import Limits
from sdjax.core.runner.buckets import Buckets, LogprobShape, Shape
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.core.runner.weights import Weights


class DummyRun(NamedTuple):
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
    if shape.fused:
        return {"tokens": [("fused", shape)]}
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


def every_dummy_run(buckets: Buckets) -> list[DummyRun]:
    """Returns rehearsals that between them run every program but `allocate`."""
    shapes = list(buckets.covering_shapes())
    return [
        *(DummyRun(chore=name) for name in buckets.limits.chores),
        *map(DummyRun, shapes),
        *(DummyRun(shapes[0], logprobs) for logprobs in buckets.logprob_shapes()),
    ]


class Understudy:
    """Holds the shapes of a runner's arrays and none of their memory. Any thread may have it rehearse."""

    def __init__(self, runner: ModelRunner) -> None:
        placement = runner.compiler.placement
        self._weights = [AbstractWeights(one.abstract, one.placed_abstract) for one in (runner.target, runner.drafter)]
        self._state = abstractify(runner.state, placement)
        self._programs = runner.programs
        self._buckets = runner.buckets
        self._compiler = _Outliner(runner.compiler)

    def dummy_step(self, dummy_run: DummyRun) -> None:
        target, drafter = self._weights
        runner = ModelRunner(target, drafter, self._programs, self._buckets, self._compiler, self._state)
        if dummy_run.shape:
            runner.dummy_step(dummy_run.shape, dummy_run.logprobs)
        else:
            runner.rehearse_chore(dummy_run.chore)


class AbstractWeights(Weights):
    """Has the shape, the type and the place of each array."""

    def __init__(self, abstract: Any, arrays: tuple[Any, ...]) -> None:
        self.abstract = abstract
        self.arrays = arrays


class _Outliner(Compiler):
    """Has a compiler get each program that is called, and returns the shapes of its results."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def call(self, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **static: Any) -> Any:
        return self._compiler.prepare(function, *args, donate=donate, **static).out_info
