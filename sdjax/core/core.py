"""The loop: schedule a step, launch it, read a step."""

import contextlib
import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from sdjax.core.device.runner import Launched, Runner
from sdjax.core.device.step_io import read_report, read_verdict
from sdjax.core.device.weights import Weights
from sdjax.core.scheduling.draft_policy import Steering
from sdjax.core.scheduling.logprobs import record_logprobs
from sdjax.core.scheduling.plan import Plan
from sdjax.core.scheduling.scheduler import Scheduler
from sdjax.core.scheduling.sequence import Request
from sdjax.core.timer import StepTimer
from sdjax.frontend.statistics import Statistics
from sdjax.ops import memory
from sdjax.text.detokenizer import Vocabulary

logger = logging.getLogger(__name__)

PARTS = ("weights", "kv_cache")


class Engine:
    """With `run_ahead`, step n + 1 is launched before step n is read, so the device never waits for the host."""

    def __init__(self, runner: Runner, run_ahead: bool, vocabulary: Vocabulary | None, log_stats: bool) -> None:
        self.runner, self.run_ahead, self.limits, self.vocabulary = runner, run_ahead, runner.buckets.limits, vocabulary
        proposer = runner.programs.proposer
        sources = proposer.source_proposers if proposer else ()
        self.proposer_names = tuple(type(source).__name__ for source in sources)
        lookups = not all(source.absorbs for source in sources)
        self.steering = Steering(runner.buckets, lookups) if runner.buckets.depths else None
        self.scheduler = Scheduler(self.limits, self.steering)
        self._timer = StepTimer()
        self._depth = proposer.depth if proposer else 0
        self.statistics = Statistics(self._depth, log_stats)
        self.asleep: set[str] = set()  # of PARTS
        self._unfinished: dict[Request, None] = {}  # in order of arrival
        self._constrained: set[Request] = set()  # those of them that have a grammar, which needs each step's result
        self._in_flight: Launched | None = None
        self._damaged = False  # a step was interrupted
        runner.allocate()

    def check_ready(self) -> None:
        if self.asleep:
            raise RuntimeError(f"the engine is asleep ({', '.join(sorted(self.asleep))}); call wake_up() first")
        for weights, flag in ((self.runner.target, ""), (self.runner.drafter, ", draft=True")):
            if weights.missing:
                raise RuntimeError(
                    f"{len(weights.missing)} tensors, such as {min(weights.missing)}, are missing after sleep(level=2) "
                    f"or an interrupted update; call update_weights(...{flag}) or collective_rpc('reload_weights')"
                )

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def add(self, request: Request) -> None:
        if self._depth:
            request.metrics.spec_token_acceptance_counts = [0] * (self._depth + 1)
        if not self._unfinished:
            self.statistics.restart_log()
            self._timer.discard()  # a step may still be in flight, and the time since then was idle
        self._unfinished[request] = None
        if request.grammar:
            self._constrained.add(request)
        self.scheduler.add(request)

    def abort(self, requests: Iterable[Request]) -> None:
        """Their pages are free at once: the device runs steps in order, so a step in flight ends before any reuse."""
        for request in requests:
            if not request.finished:
                request.finish("abort")
            self._retire(request)
        if not self._damaged:
            self.scheduler.retire_finished()

    def step(self) -> list[Request]:
        """Returns the requests that gained tokens or finished."""
        self.check_ready()
        with self._undivided():
            in_flight, preemptions = self._in_flight is not None, self.scheduler.num_preemptions
            ahead = self.run_ahead and not self._constrained and not self._timer.wants_lone_step
            self._timer.enter(in_flight, len(self.runner.compiler))
            plan = self.scheduler.schedule(in_flight) if ahead or not in_flight else None
            self.statistics.preemptions += self.scheduler.num_preemptions - preemptions
            launched = self.runner.launch(plan) if plan else None
            if ahead or in_flight:
                launched, self._in_flight = self._in_flight, launched
            advanced = self._read(launched) if launched else []
        self.statistics.log_if_due(self.scheduler)
        self._timer.leave()
        return advanced

    def warmup(self, use_tqdm: bool) -> None:
        with self._undivided():
            self.runner.warmup(use_tqdm)

    def forget_history(self) -> None:
        if "kv_cache" not in self.asleep:  # sleep has dropped it
            with self._undivided():
                self.runner.forget()

    def sleep(self, level: int) -> None:
        runner, models = self.runner, (self.runner.target, self.runner.drafter)
        self.abort(list(self._unfinished))
        self.asleep, self._in_flight = set(PARTS), None
        freed = runner.state_bytes + sum(weights.nbytes for weights in models if weights.arrays)
        runner.free()
        for weights in models:
            if level == 1:
                weights.offload()
            else:
                weights.drop()
        memory.release(*runner.devices)
        in_use = sum(array.nbytes for array in jax.live_arrays() if array.sharding.memory_kind == "device")
        logger.info("Sleep freed %.2f GB; %.2f GB of JAX arrays are still in use", freed / 1e9, in_use / 1e9)

    def wake_up(self, parts: Collection[str]) -> None:
        if "weights" in parts and "weights" in self.asleep:
            self.runner.target.restore()
            self.runner.drafter.restore()
            self.asleep.remove("weights")
        if "kv_cache" in parts and "kv_cache" in self.asleep:
            self._restart()
            self.asleep.remove("kv_cache")

    def update_weights(self, weights: Weights, tensors: Mapping[str, Any]) -> None:
        self._forget_computed()
        weights.update(tensors)

    def reload_weights(self) -> None:
        self._forget_computed()
        self.asleep.add("weights")  # which they stay if a checkpoint cannot be read
        self.runner.target.reload()
        self.runner.drafter.reload()
        self.asleep.remove("weights")

    def shutdown(self) -> None:
        self.abort(list(self._unfinished))
        self._in_flight = None
        self.runner.free()
        self.runner.target.drop()
        self.runner.drafter.drop()
        memory.release(*self.runner.devices)

    def _forget_computed(self) -> None:
        """Before the weights change. Unfinished requests keep their tokens, and are recomputed with the new ones."""
        if "weights" in self.asleep:
            raise RuntimeError("the weights are asleep; call wake_up(tags=['weights']) first")
        if not self.asleep:
            with self._undivided():
                launched, self._in_flight = self._in_flight, None
                if launched:
                    self._read(launched)
                self.scheduler.preempt_all()
                self.scheduler.allocator.forget_all()

    @contextlib.contextmanager
    def _undivided(self) -> Iterator[None]:
        """An interrupt can fall between donating the device's state and getting it back. The tokens on the host
        are all that is needed to start again."""
        if self._damaged:
            self._restart()
        self._damaged = True
        yield
        self._damaged = False

    def _restart(self) -> None:
        self._in_flight, self.scheduler = None, Scheduler(self.limits, self.steering)
        self.runner.allocate()
        for request in list(self._unfinished):
            self.scheduler.add(request)
        self._damaged = False

    def _read(self, launched: Launched) -> list[Request]:
        plan, rows, statistics = launched.plan, launched.rows, self.statistics
        waited = not launched.report.is_ready()  # type: ignore[attr-defined, unused-ignore]
        outcomes = read_report(launched.report, rows)
        now, advanced, generated = time.time(), [], 0
        if launched.logprobs:
            live = {row: work.request for row, work in zip(rows, plan.work, strict=True) if not work.request.finished}
            record_logprobs(launched.logprobs, live, self.vocabulary)
        for row, work, (nodes, depth, broken, tokens) in zip(rows, plan.work, outcomes, strict=True):
            request = work.request
            request.unread -= work.logits
            if request.finished or not tokens:  # a late result for a request that has ended is dropped
                continue
            if broken:  # Only the last token is. Plain decoding would have written the accepted ones before it too.
                tokens.pop()
            if tokens:
                before = len(request.tokens)
                statistics.sampled(work, nodes, depth, len(tokens), now)
                request.append(tokens, now)
                if request.tracer:
                    verdict = read_verdict(launched.report, launched.drafts, row)
                    request.tracer.record(verdict, request.tokens, before, request.finished)
                work.gained = len(request.tokens) - before
                generated += work.gained
                self.scheduler.committed(work, before + len(tokens))
            if broken and not request.finished:
                logger.error(_BROKEN)
                request.finish("abort")
            if request.finished:
                self._retire(request)
            advanced.append(request)
        statistics.generated(generated)
        if self.steering:
            forecast = None if launched.forecast is None else np.asarray(launched.forecast)
            seconds = self._timer.read(waited, len(self.runner.compiler))
            # The time includes launching the next step, so it says little if that one drafts in another way.
            alike = self._in_flight is None or self._in_flight.plan.choice.drafts_like(plan.choice)
            self.steering.read(plan, rows, forecast, seconds if alike else None, stale=self._in_flight is not None)
        elif (not self.run_ahead or self._constrained) and any(work.drafts for work in plan.work):
            sizes = self.runner.draft_sizes()
            for row, work in zip(rows, plan.work, strict=True):
                work.request.draft_size = sizes[row]
        if self._constrained:
            self._prune_drafts(plan, rows)
        self.scheduler.retire_finished()
        return advanced

    def _prune_drafts(self, plan: Plan, rows: list[int]) -> None:
        """Tells each grammar of its request's new draft, and keeps what it rules out from being verified."""
        drafted = [(row, work.request) for row, work in zip(rows, plan.work, strict=True) if work.drafts]
        drafted = [(row, request) for row, request in drafted if request in self._constrained]
        drafts, proposer = self.runner.drafts() if drafted else None, self.runner.programs.proposer
        for row, request in drafted:
            assert drafts and proposer and request.grammar
            request.draft_size = count = int(drafts.count[row])
            parents = range(-1, count - 1) if drafts.parents is None else drafts.parents[row, :count].tolist()
            viable = request.grammar.viable(request.output_ids, drafts.tokens[row, :count].tolist(), parents)
            if not proposer.distribution_size:  # pruning would bias the standard rejection sampler
                request.draft_size = max((node + 1 for node in range(count) if viable[node]), default=0)
            if request.gains is not None:
                request.gains = request.gains * np.pad(viable, (0, len(request.gains) - count))

    def _retire(self, request: Request) -> None:
        if request in self._unfinished:
            del self._unfinished[request]
            self._constrained.discard(request)
            self.statistics.finished(request)


_BROKEN = (
    "A request was aborted: the target's logits are not finite (float16 overflows easily; try bfloat16), "
    "or its sampling parameters or grammar rule out every token."
)
