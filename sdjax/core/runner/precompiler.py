"""Keeps compiling out of replies.

A request starts only when there are programs that can take any of its steps: large ones, with every filter. A step
whose own programs are missing runs on the smallest such fallback buckets, while its own compile in the background.
Padding changes the text no more than another batch would: on the CPU kernels, not at all.

The planner's drafts come and go anyway, so under it a request starts before the drafter's programs are ready. A fixed
drafter's are waited for, since its statistics, and under the standard rejection sampler its text, would vary otherwise.
"""

import functools
import itertools
import weakref
from collections.abc import Collection, Iterable
from concurrent.futures import Future

from sdjax.core.compilation.compile_threads import SPARE, URGENT, CompileThread
from sdjax.core.runner.abstract_runner import AbstractRunner
from sdjax.core.runner.auxiliary import AUXILIARY, auxiliary_names
from sdjax.core.runner.dummy_runs import DummyRun
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.core.runner.stages import LogprobShape, Shape, logprobs_program, step_programs
from sdjax.core.scheduler_output import SchedulerOutput
from sdjax.core.sequence import Sequence

_Tasks = dict[DummyRun, Future[None]]


class Precompiler:
    """Compiles a runner's programs on other threads, and picks each step's shape among those that are ready."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._compiler = runner.compiler
        self._buckets = runner.buckets
        self._limits = runner.buckets.limits
        self._arrivals: list[Sequence] = []  # Their programs may still be missing.
        self._largest_fallback = self._buckets.fallback_for(0)  # It grows with the prompts that a drafter takes in.
        self._ready: set[DummyRun] = set()  # These are known to have their very own programs.
        self._runnable: set[DummyRun] = set()  # These are known to have at least a fallback.
        self._urgent: _Tasks = {}
        self._spare: _Tasks = {}
        weakref.finalize(self, _cancel, self._urgent, self._spare)

    @property
    def is_compiling(self) -> bool:
        """Whether any engine of this process is compiling, which slows the steps of all."""
        return URGENT.is_busy or SPARE.is_busy

    def add(self, sequence: Sequence) -> None:
        self._arrivals.append(sequence)

    def hold_arrivals(self, running: Collection[Sequence], waiting: Iterable[Sequence]) -> set[int]:
        """Returns the ids of the new sequences that cannot start yet. With nothing else to run, it waits for them."""
        if self._urgent or self._spare:
            self._raise_failures()
        if not self._arrivals:
            return set()
        self._arrivals = [sequence for sequence in self._arrivals if not sequence.finish]
        prompt_tokens = sum(sequence.prefill_left for sequence in running)
        prompt_tokens += sum(len(sequence.tokens) for sequence in itertools.islice(waiting, self._limits.tokens))
        fallback = self._buckets.fallback_for(prompt_tokens)
        if fallback.tokens > self._largest_fallback.tokens:
            self._largest_fallback = fallback
        lacks = {
            sequence: [need for need in self._needs(sequence, fallback) if not self._is_runnable(need)]
            for sequence in self._arrivals
        }
        missing = dict.fromkeys(itertools.chain(*lacks.values()))
        if missing and running:
            self._arrivals = [sequence for sequence in self._arrivals if lacks[sequence]]
            for need in missing:
                self._request(need, URGENT, self._urgent)
            return {sequence.id for sequence in self._arrivals}
        self._wait_for(missing)
        self._arrivals = []
        return set()

    def can_draft(self) -> bool:
        """Returns whether the drafter's programs are ready, or else would have been waited for."""
        return not self._buckets.depths or self._is_runnable(DummyRun(self._largest_fallback))

    def shapes_for(self, plan: SchedulerOutput) -> tuple[Shape, LogprobShape | None]:
        """Returns the step's own shapes if their programs are ready, and otherwise larger ones."""
        shape = self._buckets.shape_for(plan)
        logprobs = self._buckets.logprob_shape_for(plan)
        own = DummyRun(shape, logprobs and logprobs._replace(launches=1))
        if not self._is_ready(own):
            fallback = self._fallback(DummyRun(self._buckets.shape_for(plan, may_fuse=False), logprobs))
            if fallback and fallback.shape:
                self._request(own, SPARE, self._spare)
                shape, logprobs = fallback.shape, fallback.logprobs
            else:  # A long sequence is being recomputed, or the drafter is catching up with one.
                self._wait_for([own])
        # The drafter's programs come after those of a plain decode step, which are quick to compile and save more.
        if plan.scheduled[0].decodes and not self.can_draft():
            self._request(DummyRun(self._largest_fallback), SPARE, self._spare)
        return shape, logprobs

    def warmup(self) -> None:
        """Loads or compiles every program, and runs each kind of step once."""
        runs = self._buckets.dummy_runs()
        self._wait_for(runs)
        self.finish()
        for run in runs:
            if run.shape:
                self._runner.dummy_run(run)
        self._runner.wait()

    def finish(self) -> None:
        """Returns when all that is being compiled in the background is ready."""
        tasks = self._urgent | self._spare
        _cancel(self._urgent, self._spare)
        self._wait_for(tasks)
        self._compiler.wait([task for task in tasks.values() if not task.cancelled()], [])

    def clear(self) -> None:
        """Forgets the new sequences, and the programs that have not begun to compile."""
        self._arrivals = []
        _cancel(self._urgent, self._spare)

    @functools.cached_property
    def _abstract_runner(self) -> AbstractRunner:
        return AbstractRunner(self._runner)

    def _needs(self, sequence: Sequence, fallback: Shape) -> list[DummyRun]:
        """Returns what has to be runnable before the sequence starts."""
        names = auxiliary_names(self._limits)
        needs = [DummyRun(auxiliary=name) for name in names if AUXILIARY[name].is_needed_by(sequence)]

        draft_prefill = fallback.draft_prefill if self._limits.drafter.reads_features else 0
        plain = fallback._replace(draft_prefill=draft_prefill, drafts=0, depth=None)
        waits_for_drafter = sequence.speculates and (sequence.needs.traced or not self._buckets.depths)
        needs.append(DummyRun(fallback if waits_for_drafter else plain))
        if sequence.images_end:
            needs.append(DummyRun(plain._replace(images=True)))
            if sequence.speculates and self._limits.drafter.sees_images:
                needs.append(DummyRun(plain._replace(draft_prefill=fallback.draft_prefill, draft_images=True)))
        for top in (sequence.needs.logprobs, sequence.needs.prompt_logprobs):
            if top is not None:
                needs.append(DummyRun(plain, self._buckets.logprob_fallback_for(top)))
        return needs

    def _is_ready(self, run: DummyRun) -> bool:
        if run not in self._ready and all(map(self._compiler.is_ready, run.programs(self._limits))):
            self._ready.add(run)
        return run in self._ready

    def _is_runnable(self, run: DummyRun) -> bool:
        if run not in self._runnable and (self._is_ready(run) or self._fallback(run)):
            self._runnable.add(run)
        return run in self._runnable

    def _fallback(self, wanted: DummyRun) -> DummyRun | None:
        """Returns the smallest step that is ready and can do the work of this one."""
        shape, logprobs = wanted.shape, wanted.logprobs
        if shape is None:
            return None
        if logprobs and (logprobs := self._padded_logprobs(logprobs)) is None:
            return None
        deepest = None if shape.depth is None else self._buckets.depths[-1]
        for filtered, depth in ((shape.filtered, shape.depth), (shape.filtered, deepest), (True, deepest)):
            if padded := self._padded(shape._replace(filtered=filtered, depth=depth)):
                return DummyRun(padded, logprobs)
        return None

    def _padded(self, shape: Shape) -> Shape | None:
        """Returns the shape with each size raised to the first whose programs are ready, if each has one."""
        for ladder in dict.fromkeys(program.ladder for program in step_programs(shape, self._limits)):
            for size in [size for size in getattr(self._buckets, ladder) if size >= getattr(shape, ladder)]:
                shape = shape._replace(**{ladder: size})
                keys = [program.key for program in step_programs(shape, self._limits) if program.ladder == ladder]
                if all(map(self._compiler.is_ready, keys)):
                    break
            else:
                return None
        return shape

    def _padded_logprobs(self, shape: LogprobShape) -> LogprobShape | None:
        for size, top, _ in self._buckets.logprob_shapes():
            if size >= shape.size and top >= shape.top and self._compiler.is_ready(logprobs_program(size, top).key):
                return shape._replace(size=size, top=top)
        return None

    def _request(self, run: DummyRun, thread: CompileThread, tasks: _Tasks) -> None:
        if run not in tasks:
            tasks[run] = thread.submit(functools.partial(self._abstract_runner.compile, run))

    def _wait_for(self, runs: Collection[DummyRun]) -> None:
        if runs:
            tasks = [URGENT.submit(functools.partial(self._abstract_runner.compile, run)) for run in runs]
            self._compiler.wait(tasks, [key for run in runs for key in run.programs(self._limits)])

    def _raise_failures(self) -> None:
        """Raises the error of a program that could not be compiled in the background, as with a faulty proposer."""
        for tasks in (self._urgent, self._spare):
            for run in [run for run, task in tasks.items() if task.done()]:
                tasks.pop(run).result()


def _cancel(*all_tasks: _Tasks) -> None:
    for tasks in all_tasks:
        while tasks:
            tasks.popitem()[1].cancel()
