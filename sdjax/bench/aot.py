"""Compiles an engine's steps ahead of time for a card, and reads what the compiler made of them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding

from sdjax.core.compilation.compiler import Compiler, name_of
from sdjax.core.compilation.executables import Program, abstractify
from sdjax.core.runner.abstract_runner import AbstractWeights
from sdjax.core.runner.dummy_runs import DummyRun
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.core.runner.sizing import Sizing
from sdjax.core.runner.stages import Shape
from sdjax.ops.sharded import placed

_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPERATION = re.compile(r" = .*? ([a-z][\w\-]*)\(")


class CompiledStep(NamedTuple):
    """The executables of one step."""

    programs: list[jax.stages.Compiled]  # There is one for each launch.

    @property
    def kernels(self) -> int:
        """The number of kernels that the step runs."""
        return sum(len(kernels_of(program.as_text() or "")) for program in self.programs)

    @property
    def temp_bytes(self) -> int:
        """The most that a program needs beside its arguments, with the results that it does not write over them."""
        usages: list[Any] = [program.memory_analysis() for program in self.programs]
        return max(one.temp_size_in_bytes + one.output_size_in_bytes - one.alias_size_in_bytes for one in usages)


class AotEngine:
    """The engine's own runner over abstract arrays, for a card that is only described."""

    def __init__(self, sizing: Sizing, placement: Sharding) -> None:
        programs = sizing.programs
        self.placement = placement
        self._compiler = _Recorder(placement)
        weights = _abstract_weights(programs.target, placement), _abstract_weights(programs.drafter, placement)
        self._runner = ModelRunner(*weights, programs, sizing.buckets, self._compiler)

    def compile(self, shape: Shape) -> CompiledStep:
        """Compiles a step of this shape."""
        self._compiler.launched = []
        self._runner.dummy_run(DummyRun(shape))
        return CompiledStep(self._compiler.launched)


def kernels_of(text: str) -> list[str]:
    """Returns the instructions of a compiled program that the GPU runs, each as often as it does."""
    bodies = {}
    entry = ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        bodies[name] = body.splitlines()
        entry = name if is_entry else entry

    def called(line: str, key: str) -> list[str]:
        (name,) = re.findall(rf"\b{key}=%?([\w.\-]+)", line)
        return run(name)

    def run(computation: str) -> list[str]:
        kernels = []
        for line in bodies[computation]:
            operation = found[1] if (found := _OPERATION.search(line)) else None
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            if operation == "while" and trips:
                kernels += int(trips[1]) * called(line, "body")
            elif operation == "call":
                kernels += called(line, "to_apply")
            elif operation and operation not in _FREE:
                kernels.append(line.strip())
        return kernels

    return run(entry)


def _abstract_weights(abstract: Any, placement: Sharding) -> AbstractWeights:
    return AbstractWeights(abstract, tuple(jax.tree.leaves(placed(abstract, placement))))


class _Recorder(Compiler):
    """Compiles each program that is called, and returns the shapes of its results."""

    def __init__(self, placement: Sharding) -> None:
        self.placement = placement
        self.launched: list[jax.stages.Compiled] = []
        self._executables = {}

    def call(self, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **static: Any) -> Any:
        if not args:  # Making the empty pools is no part of a step.
            return placed(jax.eval_shape(function), self.placement)
        name = name_of(function, static)
        if name not in self._executables:
            program = Program(function, abstractify(args, self.placement), donate, static, self.placement)
            self._executables[name] = program.compile(program.lower())
        self.launched.append(self._executables[name])
        return placed(self.launched[-1].out_info, self.placement)
