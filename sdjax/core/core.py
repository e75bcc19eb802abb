"""The core's loop: schedule a step, launch it, read a step."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from sdjax.core.device.residency import Residency
from sdjax.core.device.runner import Runner
from sdjax.core.device.step_io import Launched
from sdjax.core.grammars import Grammars
from sdjax.core.messages import CoreInfo, CoreLoad, MemoryUse, NewSequence, SequenceUpdate
from sdjax.core.scheduling.draft_policy import policy_for
from sdjax.core.scheduling.plan import Plan
from sdjax.core.scheduling.scheduler import Scheduler
from sdjax.core.scheduling.sequence import Sequence
from sdjax.core.timer import StepTimer
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.grammar_compiler import GrammarCompiler
from sdjax.text.stops import StopFinder

_MASK_WAIT = 0.005  # With nothing to run but slow grammars, a step waits this many seconds for a mask.


class EngineCore:
    """The `Core` that runs a model. `messages.py` says what its methods do."""

    def __init__(
        self, runner: Runner, info: CoreInfo, run_ahead: bool, vocabulary: Vocabulary | None, compiler: GrammarCompiler
    ) -> None:
        self.info = info
        self.run_ahead = run_ahead
        self.runner = runner
        self.scheduler = _scheduler_for(runner)
        self._residency = Residency(runner)
        self._vocabulary = vocabulary
        self._grammar_compiler = compiler
        self._grammars = Grammars(runner.programs.mask_words)
        self._timer = StepTimer()
        self._in_flight: Launched | None = None
        self._set_aside: tuple[Runner, Scheduler] | None = None  # `use_drafter` swaps these with those in use.
        runner.wait()

    def add(self, sequence: NewSequence) -> None:
        if not self.scheduler.sequences:
            self._timer.discard()  # A step may still be in flight, and the time since then was idle.
        stops = None
        if sequence.params.stop and self._vocabulary:
            stops = StopFinder(self._vocabulary, sequence.prompt, sequence.params)
        grammar = self._grammar_compiler.submit(sequence.grammar).result() if sequence.grammar else None
        added = Sequence(sequence, stops, allows_drafts=grammar is None or grammar.allows_drafts)
        self.scheduler.add(added)
        if grammar:
            self._grammars.add(added, grammar)

    def abort(self, ids: Collection[int]) -> None:
        self.scheduler.abort(ids)
        self._grammars.remove(ids)

    def step(self, show_compiling: bool = False) -> list[SequenceUpdate]:
        """With run-ahead, step n + 1 is launched before step n is read, so the device never waits for the host.

        That works because a plan holds only bounds, and the device knows each sequence's true length. A grammar needs
        each step's tokens before the next, so while there is one, steps run one at a time.
        """
        self.runner.compiler.show_progress = show_compiling
        self._timer.enter(self._in_flight is not None, len(self.runner.compiler))
        if self.run_ahead and not self._grammars and not self._timer.wants_lone_step:
            due = self._in_flight
            self._in_flight = self._launch()
        else:
            due = self._in_flight or self._launch()
            self._in_flight = None
        updates = self._read(due) if due else []
        self._timer.leave()
        return updates

    def _launch(self) -> Launched | None:
        held: set[int] = set()
        if self._grammars:
            self.scheduler.stop_drafting(self._grammars.slow_ids())
            held = self._grammars.start_slow_masks()
        plan = self.scheduler.schedule(self._in_flight is not None, held)
        if plan:
            return self.runner.launch(plan, functools.partial(self._grammars.masks, plan))
        if held:
            self._grammars.wait_for_any(held, _MASK_WAIT)
        return None

    def _read(self, launched: Launched) -> list[SequenceUpdate]:
        plan = launched.plan
        waited = not launched.is_ready()
        output = launched.read()
        updates = self.scheduler.update(plan, output)
        if self._grammars:
            self._grammars.remove(update.id for update in updates if update.finish)
        if self.runner.buckets.depths:  # Only the planner needs a step's time.
            seconds = self._timer.read(waited, len(self.runner.compiler))
            # The time includes launching the next step, so it says little if that one drafts in another way.
            if self._in_flight and not self._in_flight.plan.decision.drafts_like(plan.decision):
                seconds = None
            self.scheduler.policy.learn(plan, output, seconds, stale=self._in_flight is not None)
        if not self._in_flight:
            self._inspect_drafts(plan)
        return updates

    def _inspect_drafts(self, plan: Plan) -> None:
        """No later step has been launched, so the new drafts can be read, and the next plan can be exact."""
        policy = self.scheduler.policy
        constrained = self._grammars.drafted(plan)
        if not constrained and not (policy.needs_sizes and any(drafting.drafts for drafting in plan.drafting)):
            return
        drafts = self.runner.read_drafts()
        policy.note_sizes(plan, drafts.counts)
        proposer = self.runner.programs.proposer
        for sequence in constrained:
            viable = self._grammars.viable_nodes(sequence, drafts)
            if proposer and not proposer.distribution_size:  # Pruning would bias the standard rejection sampler.
                size = max((node + 1 for node, is_viable in enumerate(viable) if is_viable), default=0)
                policy.prune(sequence.row, size, viable)

    def restart(self) -> None:
        """An interrupt can fall between donating the device's state and getting it back."""
        self._in_flight = None
        self._grammars.clear()
        self.scheduler.clear()
        self.runner.free()

    def load(self) -> CoreLoad:
        scheduler = self.scheduler
        earlier_preemptions = self._set_aside[1].num_preemptions if self._set_aside else 0
        return CoreLoad(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_cache_usage=scheduler.cache_usage,
            preemptions=scheduler.num_preemptions + earlier_preemptions,
            programs=len(self.runner.compiler),
        )

    def warmup(self, use_tqdm: bool) -> None:
        self.runner.compiler.show_progress = False
        self.runner.compiler.warns &= not use_tqdm
        self.runner.warmup(use_tqdm)

    def reset_prefix_cache(self, recompute_running: bool) -> None:
        if recompute_running:
            self._in_flight = None
            self.scheduler.preempt_all()
        self.scheduler.forget_prefixes()

    def reset_draft_history(self) -> None:
        self.runner.forget()

    def sleep(self, level: int) -> None:
        self.reset_prefix_cache(recompute_running=True)
        self._residency.sleep(level)

    def wake_up(self, parts: Collection[str]) -> None:
        self._residency.wake_up(parts)

    def is_sleeping(self) -> bool:
        return bool(self._residency.asleep)

    def check_ready(self) -> None:
        self._residency.check_ready()

    def check_weights(self, weights: Any, draft: bool) -> Mapping[str, Any]:
        return self._residency.check_weights(weights, draft)

    def update_weights(self, tensors: Mapping[str, Any], draft: bool) -> None:
        self.reset_prefix_cache(recompute_running=True)
        self._residency.update_weights(tensors, draft)

    def reload_weights(self) -> None:
        self._residency.check_weights_awake()
        self.reset_prefix_cache(recompute_running=True)
        self._residency.reload_weights()

    def use_drafter(self, used: bool) -> None:
        if not self.info.proposers or used == (self.runner.programs.proposer is not None):
            return
        if self._set_aside is None:
            plain = self.runner.without_drafter()
            self._set_aside = plain, _scheduler_for(plain)
        self.reset_prefix_cache(recompute_running=True)
        runner, scheduler = self._set_aside
        runner.take_cache(self.runner.give_cache())
        if used:
            self.runner.free()
        self._set_aside = self.runner, self.scheduler
        self.runner = runner
        self.scheduler = scheduler

    def rehearse_largest_step(self) -> None:
        self.runner.rehearse(self.runner.buckets.largest_shape)
        self.runner.wait()

    def memory_use(self) -> MemoryUse:
        return self._residency.memory_use()

    def shutdown(self) -> None:
        self.restart()
        self._residency.free(keep_on_host=False)


def _scheduler_for(runner: Runner) -> Scheduler:
    proposer = runner.programs.proposer
    has_lookups = proposer is not None and not all(source.absorbs for source in proposer.source_proposers)
    return Scheduler(runner.buckets.limits, policy_for(runner.buckets, has_lookups))
