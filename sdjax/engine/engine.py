"""The loop: schedule a step, launch it, read a step."""

import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from sdjax.engine.programs import REPORT_FIELDS
from sdjax.engine.request import Request
from sdjax.engine.runner import Runner
from sdjax.engine.scheduler import Plan, Scheduler
from sdjax.ops import memory
from sdjax.outputs import SpecStats

logger = logging.getLogger(__name__)


class _Launched(NamedTuple):
    plan: Plan
    report: jax.Array


class Engine:
    """With `run_ahead`, step n + 1 is launched before step n is read, so the device never waits for the host."""

    def __init__(self, runner: Runner, run_ahead: bool) -> None:
        self.runner, self.run_ahead, self.limits = runner, run_ahead, runner.buckets.limits
        self.scheduler = Scheduler(self.limits)
        self.stats = SpecStats()
        self.asleep = False
        self._unfinished: dict[Request, None] = {}  # in order of arrival
        self._in_flight: _Launched | None = None
        self._damaged = False  # a step was interrupted
        runner.allocate()

    def add(self, request: Request) -> None:
        if proposer := self.runner.programs.proposer:
            request.metrics.spec_token_acceptance_counts = [0] * (proposer.depth + 1)
        self._unfinished[request] = None
        self.scheduler.add(request)

    def abort(self, requests: Iterable[Request]) -> None:
        """Their pages are free at once: the device runs steps in order, so a step in flight ends before any reuse."""
        for request in requests:
            if not request.finished:
                request.finish("abort")
            self._unfinished.pop(request, None)
        if not self._damaged:
            self.scheduler.retire_finished()

    def step(self) -> list[Request]:
        """Returns the requests that gained tokens or finished."""
        self._repair()
        self._damaged = True
        plan = self.scheduler.schedule(step_in_flight=self._in_flight is not None)
        launched = _Launched(plan, self.runner.launch(plan)) if plan else None
        if self.run_ahead:
            launched, self._in_flight = self._in_flight, launched
        advanced = self._read(launched) if launched else []
        self._damaged = False
        return advanced

    def warmup(self, use_tqdm: bool) -> None:
        self._repair()
        self._damaged = True
        self.runner.warmup(use_tqdm)
        self._damaged = False

    def sleep(self) -> None:
        runner = self.runner
        self.abort(list(self._unfinished))
        self.asleep, self._in_flight = True, None
        freed = runner.state_bytes + sum(
            weights.nbytes for weights in (runner.target, runner.drafter) if weights.arrays
        )
        runner.free()
        runner.target.offload()
        runner.drafter.offload()
        memory.release(runner.device)
        in_use = sum(array.nbytes for array in jax.live_arrays() if array.sharding.memory_kind == "device")
        logger.info("Sleep freed %.2f GB; %.2f GB of JAX arrays are still in use", freed / 1e9, in_use / 1e9)

    def wake_up(self) -> None:
        if self.asleep:
            self.runner.target.restore()
            self.runner.drafter.restore()
            self._restart()
            self.asleep = False

    def shutdown(self) -> None:
        self.abort(list(self._unfinished))
        self.runner.free()
        self.runner.target.drop()
        self.runner.drafter.drop()
        memory.release(self.runner.device)

    def _repair(self) -> None:
        """An interrupt can fall between donating the device's state and getting it back. The tokens on the host
        are all that is needed to start again."""
        if self._damaged:
            self._restart()

    def _restart(self) -> None:
        self._in_flight, self.scheduler = None, Scheduler(self.limits)
        self.runner.allocate()
        for request in self._unfinished:
            self.scheduler.add(request)
        self._damaged = False

    def _read(self, launched: _Launched) -> list[Request]:
        report = np.asarray(launched.report)
        sizes = self.runner.draft_sizes() if self.limits.nodes and not self.run_ahead else None
        now, advanced = time.time(), []
        for work in launched.plan.work:
            request, row = work.request, work.request.row
            request.unread -= work.logits
            if request.finished or not work.logits:  # a late result for a request that has ended is dropped
                continue
            fields = report[row].tolist()
            nodes, depth, count, broken = fields[:REPORT_FIELDS]
            if broken:
                logger.error(
                    "A request was aborted: the target's logits are not finite. float16 overflows easily; try bfloat16."
                )
                request.finish("abort")
            elif count:
                self._count(request, work.decodes, nodes, depth, count)
                request.append(fields[REPORT_FIELDS : REPORT_FIELDS + count], now)
            if sizes:
                request.draft_size = sizes[row]
            if request.finished:
                del self._unfinished[request]
            advanced.append(request)
        self.scheduler.retire_finished()
        return advanced

    def _count(self, request: Request, decodes: bool, nodes: int, depth: int, emitted: int) -> None:
        stats, by_depth = self.stats, request.metrics.spec_token_acceptance_counts
        stats.num_steps += decodes
        if nodes and by_depth:
            stats.num_drafts += 1
            stats.num_draft_tokens += nodes
            stats.num_accepted_tokens += depth
            stats.num_emitted_tokens += emitted
            for level in range(min(depth + 1, len(by_depth))):
                by_depth[level] += 1
