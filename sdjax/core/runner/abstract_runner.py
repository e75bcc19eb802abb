"""Runs the runner's own code over abstract arrays, which compiles its programs and touches no sequence."""

from collections.abc import Callable
from typing import Any

from sdjax.core.compilation.compiler import Compiler
from sdjax.core.compilation.executables import abstractify
from sdjax.core.runner.dummy_runs import DummyRun
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.core.runner.weights import Weights


class AbstractRunner:
    """Holds the shapes of a runner's arrays and none of their memory. Any thread may use it."""

    def __init__(self, runner: ModelRunner) -> None:
        target = AbstractWeights(runner.target.abstract, runner.target.placed_abstract)
        drafter = AbstractWeights(runner.drafter.abstract, runner.drafter.placed_abstract)
        state = abstractify(runner.state, runner.compiler.placement)
        self._parts = target, drafter, runner.programs, runner.buckets, _CompileOnly(runner.compiler), state

    def compile(self, dummy_run: DummyRun) -> None:
        """Has the real runner's compiler load or compile each program of the run."""
        ModelRunner(*self._parts).dummy_run(dummy_run)


class AbstractWeights(Weights):
    """Weights that have only the shape, the type and the placement of each array."""

    def __init__(self, abstract: Any, arrays: tuple[Any, ...]) -> None:
        self.abstract = abstract
        self.arrays = arrays


class _CompileOnly(Compiler):
    """Has a compiler prepare each program that is called, and returns the shapes of its results."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def call(self, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **static: Any) -> Any:
        return self._compiler.prepare(function, *args, donate=donate, **static).out_info
