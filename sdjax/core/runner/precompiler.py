"""Keeps compiling out of replies.

A request starts only when there are programs that can take any of its steps: large ones, with every filter. A step
whose own programs are missing runs on the smallest such stand-ins, while its own compile in the background. Padding
changes the text no more than another batch would: on the CPU kernels, not at all.

The planner's drafts come and go anyway, so under it a request starts before the drafter's programs are ready. A fixed
drafter's are waited for, since its statistics, and under the standard rejection sampler its text, would vary otherwise.
"""

import functools
import itertools
import weakref
from collections.abc import Collection, Iterable
from concurrent.futures import Future

from sdjax.core.compilation.compile_threads import SPARE, URGENT, CompileThread
from sdjax.core.compilation.compiler import Name
from sdjax.core.runner.buckets import LogprobShape, Shape
from sdjax.core.runner.dummy_runs import DummyRun, Understudy, every_dummy_run, programs_by_size
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.core.scheduler_output import SchedulerOutput
from sdjax.core.sequence import Sequence

_Tasks = dict[DummyRun, Future[None]]


class Precompiler:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._compiler = runner.compiler
        self._buckets = runner.buckets
        self._limits = runner.buckets.limits
        self._arrivals: list[Sequence] = []  # Their programs may still be missing.
        self._largest_cover = self._buckets.cover_for(0)  # It grows with the prompts that a drafter absorbs.
        self._ready: set[DummyRun] = set()  # These are known to have their very own programs.
        self._covered: set[DummyRun] = set()  # These are known to have at least stand-ins.
        self._urgent: _Tasks = {}
        self._spare: _Tasks = {}
        weakref.finalize(self, _cancel, self._urgent, self._spare)

    @property
    def is_compiling(self) -> bool:
        """Whether any engine of this process is, which slows the steps of all."""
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
        cover = self._buckets.cover_for(prompt_tokens)
        if cover.tokens > self._largest_cover.tokens:
            self._largest_cover = cover
        needs = dict.fromkeys(need for sequence in self._arrivals for need in self._needs(sequence, cover))
        missing = [need for need in needs if not self._is_covered(need)]
        if missing and running:
            for need in missing:
                self._request(need, URGENT, self._urgent)
            return {sequence.id for sequence in self._arrivals}
        self._wait_for(missing)
        self._arrivals = []
        return set()

    def can_draft(self) -> bool:
        """Whether the drafter's programs are ready, or else would have been waited for."""
        return not self._buckets.depths or self._is_covered(DummyRun(self._largest_cover))

    def shapes_for(self, plan: SchedulerOutput) -> tuple[Shape, LogprobShape | None]:
        """Returns the step's own shapes if their programs are ready, and otherwise larger ones."""
        shape, logprobs = self._buckets.shape_for(plan), self._buckets.logprob_shape_for(plan)
        own = DummyRun(shape, logprobs and logprobs._replace(blocks=1))
        if not self._is_ready(own):
            stand_in = self._stand_in(DummyRun(self._buckets.shape_for(plan, may_join=False), logprobs))
            if stand_in and stand_in.shape:
                self._request(own, SPARE, self._spare)
                shape, logprobs = stand_in.shape, stand_in.logprobs
            else:  # A long sequence is being recomputed, or caught up with.
                self._wait_for([own])
        # The drafter's programs come after those of a plain decode step, which are quick to compile and gain more.
        if plan.scheduled[0].decodes and not self.can_draft():
            self._request(DummyRun(self._largest_cover), SPARE, self._spare)
        return shape, logprobs

    def warmup(self) -> None:
        """Gets every program, and runs each kind of step once."""
        dummy_runs = every_dummy_run(self._buckets)
        self._wait_for(dummy_runs)
        self.finish()
        for dummy_run in dummy_runs:
            if dummy_run.shape:
                self._runner.dummy_step(dummy_run.shape, dummy_run.logprobs)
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
    def _understudy(self) -> Understudy:
        return Understudy(self._runner)

    def _needs(self, sequence: Sequence, cover: Shape) -> list[DummyRun]:
        """Returns what has to be covered before the sequence starts."""
        drafter, given = self._limits.drafter, sequence.given
        chores = {
            "admit": True,
            "admit_processors": given.params.has_logits_processors,
            "put_masks": sequence.needs.constrained,
            "put_window_pages": True,
            "copy_state": True,
            "put_adapter": given.adapter is not None,
            "put_drafts": sequence.needs.constrained or bool(given.prediction),
            "snapshot": sequence.needs.constrained or sequence.needs.traced,
        }
        needs = [DummyRun(chore=name) for name in self._limits.chores if chores.get(name)]

        plain = cover._replace(absorbed=cover.absorbed if drafter.reads_features else 0, drafts=0, depth=None)
        waits_for_drafter = sequence.speculates and (sequence.needs.traced or not self._buckets.depths)
        needs.append(DummyRun(cover if waits_for_drafter else plain))
        for top in (given.params.logprobs, given.params.prompt_logprobs):
            if top is not None:
                needs.append(DummyRun(plain, self._buckets.logprob_cover_for(top)))
        return needs

    def _is_ready(self, dummy_run: DummyRun) -> bool:
        if dummy_run not in self._ready and self._are_ready(dummy_run.programs(self._limits)):
            self._ready.add(dummy_run)
        return dummy_run in self._ready

    def _is_covered(self, dummy_run: DummyRun) -> bool:
        if dummy_run not in self._covered and (self._is_ready(dummy_run) or self._stand_in(dummy_run)):
            self._covered.add(dummy_run)
        return dummy_run in self._covered

    def _are_ready(self, names: Iterable[Name]) -> bool:
        return all(map(self._compiler.is_ready, names))

    def _stand_in(self, wanted: DummyRun) -> DummyRun | None:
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
        """Raises each size of the shape to the first whose programs are ready."""
        for field in programs_by_size(shape, self._limits):
            sizes = [size for size in getattr(self._buckets, field) if size >= getattr(shape, field)]
            for size in sizes:
                shape = shape._replace(**{field: size})
                if self._are_ready(programs_by_size(shape, self._limits)[field]):
                    break
            else:
                return None
        return shape

    def _padded_logprobs(self, shape: LogprobShape) -> LogprobShape | None:
        for size, top, _ in self._buckets.logprob_shapes():
            if size >= shape.size and top >= shape.top and self._compiler.is_ready(("logprobs", size, top)):
                return shape._replace(size=size, top=top)
        return None

    def _request(self, dummy_run: DummyRun, thread: CompileThread, tasks: _Tasks) -> None:
        if dummy_run not in tasks:
            tasks[dummy_run] = thread.submit(functools.partial(self._understudy.dummy_step, dummy_run))

    def _wait_for(self, dummy_runs: Collection[DummyRun]) -> None:
        if dummy_runs:
            tasks = [URGENT.submit(functools.partial(self._understudy.dummy_step, one)) for one in dummy_runs]
            self._compiler.wait(tasks, [name for one in dummy_runs for name in one.programs(self._limits)])

    def _raise_failures(self) -> None:
        """A program that cannot be compiled, as with a faulty proposer, fails the next step."""
        for tasks in (self._urgent, self._spare):
            for dummy_run in [dummy_run for dummy_run, task in tasks.items() if task.done()]:
                tasks.pop(dummy_run).result()


def _cancel(*all_tasks: _Tasks) -> None:
    for tasks in all_tasks:
        while tasks:
            tasks.popitem()[1].cancel()
