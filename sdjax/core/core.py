"""The core's loop: schedule a step, execute the model, sample tokens, and update the scheduler."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import Any

from sdjax.core.draft_editor import DraftEditor
from sdjax.core.grammars import Constraint, Grammars
from sdjax.core.host_drafter import HostDrafter
from sdjax.core.image_arrivals import ImageArrivals
from sdjax.core.messages import CoreInfo, CoreLoad, MemoryUse, NewSequence, SequenceUpdate
from sdjax.core.runner.dummy_runs import DummyRun
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.core.runner.precompiler import Precompiler
from sdjax.core.runner.sleep_manager import SleepManager
from sdjax.core.runner.step_io import Launched
from sdjax.core.scheduler import Scheduler
from sdjax.core.scheduler_output import SchedulerOutput, StepOutput
from sdjax.core.sequence import Sequence
from sdjax.core.speculation.policy import policy_for
from sdjax.core.speculation.timer import StepTimer
from sdjax.core.speculation.watch import AcceptanceWatch
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.grammar_compiler import GrammarCompiler, GrammarSource
from sdjax.text.stops import StopFinder

_MASK_WAIT = 0.005  # With nothing to run but slow grammars, a step waits this many seconds for a mask.


class EngineCore:
    """The `Core` that runs a model. `messages.py` describes its public methods and its control calls."""

    def __init__(
        self,
        runner: ModelRunner,
        sleep_manager: SleepManager,
        info: CoreInfo,
        async_scheduling: bool,
        vocabulary: Vocabulary | None,
        compiler: GrammarCompiler,
        watch: AcceptanceWatch | None = None,
        host_drafter: HostDrafter | None = None,
    ) -> None:
        self.info = info
        self.async_scheduling = async_scheduling
        self.runner = runner
        self._watch = watch or AcceptanceWatch()
        self.scheduler = _scheduler_for(runner, self._watch)
        self.precompiler = Precompiler(runner)
        self._image_arrivals = ImageArrivals(runner.encoders)
        self._sleep_manager = sleep_manager
        self._vocabulary = vocabulary
        self._grammar_compiler = compiler
        self._grammars = Grammars(runner.programs.mask_words)
        self._host_drafter = host_drafter
        self._editor = DraftEditor(self.scheduler, runner, self._grammars, host_drafter)
        self._timer = StepTimer()
        self._in_flight: Launched | None = None
        self._unlearned: tuple[Launched, StepOutput] | None = None  # Its tokens went out before its drafts were made.
        self._baseline: EngineCore | None = None
        self.other_preemptions = 0  # A core and its baseline report one count between them.
        runner.wait()

    def add(self, sequence: NewSequence) -> None:
        if not self.scheduler.sequences:
            self._timer.discard()  # A step may still be in flight, and the time since then was idle.
        stops = None
        if sequence.params.stop and self._vocabulary:
            stops = StopFinder(self._vocabulary, sequence.prompt, sequence.params)
        grammar = self.compile_grammar(sequence.grammar).result() if sequence.grammar else None
        added = Sequence(sequence, stops, allows_drafts=grammar is None or grammar.allows_drafts)
        self.scheduler.add(added)
        self.precompiler.add(added)
        if sequence.images:
            self._image_arrivals.add(sequence)
        if added.needs.constrained:
            assert self._vocabulary
            self._grammars.add(Constraint(added, grammar, self._vocabulary))

    def compile_grammar(self, source: GrammarSource) -> Future[Any]:
        """Starts compiling a grammar. While the result is held, `add` does not wait for this grammar."""
        return self._grammar_compiler.submit(source)

    def abort(self, ids: Collection[int]) -> None:
        self.scheduler.abort(ids)
        self._grammars.remove(ids)
        self._editor.remove(ids)

    def step(self, show_compiling: bool = False) -> list[SequenceUpdate]:
        """Schedules and launches one step, and returns the updates of the step that it has read.

        Under async scheduling that is the step before: n + 1 is launched before n is read, so the device never waits
        for the host. This works because a plan holds only bounds, and the device knows each sequence's true length.
        """
        self.runner.compiler.show_progress = show_compiling
        if self._image_arrivals.ids and (failed := self._await_towers()):
            return failed
        self._timer.enter(bool(self._in_flight or self._unlearned), len(self.runner.compiler))
        self._learn_late()
        is_async = self.async_scheduling and not self._timer.wants_lone_step and not self._editor.needs_tokens_at_once()
        previous, self._in_flight = self._in_flight, None
        plan = self._schedule(previous is not None) if is_async or not previous else None

        updates: list[SequenceUpdate] = []
        launched = None
        if plan:
            takes_masks = self._grammars.are_needed_for(plan)
            started = self.runner.execute_model(plan, *self.precompiler.shapes_for(plan), takes_masks)
            if takes_masks and previous:  # Masks follow from the last step's tokens. The target runs meanwhile.
                updates = self._update(previous, is_latest=False)
                previous = None
            masks = {}
            if takes_masks:
                masks = self._grammars.masks(plan, started.drafts.read() if started.drafts else None)
            launched = self.runner.sample_tokens(started, masks)
        if self.precompiler.is_compiling or (plan and (plan.images or plan.draft_images)):
            self._timer.discard()

        self._in_flight = launched if is_async else None
        due = previous if is_async else previous or launched
        if due:
            updates = self._update(due, is_latest=self._in_flight is None)
        self._timer.leave()
        return updates

    def _await_towers(self) -> list[SequenceUpdate]:
        """Waits for the vision towers if nothing else can run. Ends the sequences whose tower has failed to load."""
        if self._in_flight is None and self.scheduler.sequences.keys() <= set(self._image_arrivals.ids):
            self._image_arrivals.wait()
        failed = [update for update in self._image_arrivals.release() if update.id in self.scheduler.sequences]
        self.abort([update.id for update in failed])
        return failed

    def _schedule(self, step_in_flight: bool) -> SchedulerOutput | None:
        """Returns the next step's plan, leaving out the sequences that wait for a mask or a program."""
        held: set[int] = set()
        if self._grammars:
            ended = self._grammars.ended_ids()
            self._grammars.remove(ended)
            self.scheduler.unconstrain(ended)
            self.scheduler.stop_drafting(self._grammars.slow_ids())
            held = self._grammars.start_slow_masks()
        arriving = self.precompiler.hold_arrivals(self.scheduler.running, self.scheduler.waiting)
        self.scheduler.policy.paused = not self.precompiler.can_draft()
        plan = self.scheduler.schedule(held.union(arriving, self._image_arrivals.ids))
        if held and not plan and not step_in_flight:
            self._grammars.wait_for_any(held, _MASK_WAIT)
        return plan

    def _update(self, launched: Launched, is_latest: bool) -> list[SequenceUpdate]:
        """Waits for a step, and updates the scheduler with its results. `is_latest` says that none has followed it."""
        waited = not launched.is_ready()
        output = launched.read()
        updates = self.scheduler.take_tokens(output)
        self._editor.attribute(updates)
        if self._can_outrun_drafter(launched.plan, updates):
            self._unlearned = launched, output
        else:
            self._learn(launched, output, waited)
        if is_latest:
            self._editor.edit(launched.plan, updates)
        # The scheduler has already retired these, unless a host proposer's failure has just ended them.
        self.abort([update.id for update in updates if update.finish])
        return updates

    def _can_outrun_drafter(self, plan: SchedulerOutput, updates: list[SequenceUpdate]) -> bool:
        """Returns whether the step has a first token, which can go out while the draft model still reads its prompt."""
        if not self.runner.buckets.depths or self._grammars or self._host_drafter:
            return False
        has_first_token = any(update.start and not update.finish for update in updates)
        return has_first_token and any(one.token_budget for one in plan.drafting)

    def _learn_late(self) -> None:
        """Learns from the step whose tokens have outrun its drafter, if there is one."""
        if self._unlearned:
            (launched, output), self._unlearned = self._unlearned, None
            self._learn(launched, output, waited=launched.is_drafting())

    def _learn(self, launched: Launched, output: StepOutput, waited: bool) -> None:
        """Waits for a step's drafts, and tells the policy of the step. `waited` says that it was still running."""
        output = output._replace(forecast=launched.read_forecast(), predicted=launched.read_predicted())
        self._editor.note_predicted(output.predicted)
        seconds = None
        if self.runner.buckets.depths:  # Only the planner needs a step's time.
            seconds = self._timer.read(waited, len(self.runner.compiler))
        self.scheduler.learn(output, seconds)

    def take_lost(self) -> list[int]:
        return []

    def restart(self) -> None:
        """Drops every sequence and frees the state. An interrupt can fall between donating that and getting it back."""
        self._in_flight = self._unlearned = None
        self._grammars.clear()
        self._editor.clear()
        self.scheduler.clear()
        self.precompiler.clear()
        self.runner.free()
        if self._baseline:
            self._baseline.restart()

    def load(self) -> CoreLoad:
        scheduler = self.scheduler
        return CoreLoad(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_cache_usage=scheduler.kv_cache.usage,
            preemptions=scheduler.num_preemptions + self.other_preemptions,
            programs=len(self.runner.compiler),
        )

    def warmup(self, use_tqdm: bool) -> None:
        self.runner.compiler.show_progress = use_tqdm
        self.precompiler.warmup()

    def finish_compiling(self) -> None:
        self.precompiler.finish()

    def reset_prefix_cache(self, recompute_running: bool) -> None:
        if recompute_running:
            self._in_flight = self._unlearned = None
            self.scheduler.preempt_all()
        self.scheduler.kv_cache.reset_prefix_cache()
        self._image_arrivals.wait()  # Sleep and changes of weights come here first, and must find the towers settled.
        for encoder in self.runner.encoders:
            encoder.forget()

    def reset_draft_history(self) -> None:
        self._learn_late()
        self.runner.forget()
        if self._host_drafter:
            self._host_drafter.proposer.reset()
        self.scheduler.policy.forget_text()

    def sleep(self, level: int) -> None:
        self.reset_prefix_cache(recompute_running=True)
        self._sleep_manager.sleep(level)

    def wake_up(self, parts: Collection[str]) -> None:
        self._sleep_manager.wake_up(parts)

    def is_sleeping(self) -> bool:
        return bool(self._sleep_manager.asleep)

    def check_ready(self) -> None:
        self._sleep_manager.check_ready()

    def check_health(self) -> None:
        """Does nothing, since this core lives as long as its process does."""

    @property
    def target_is_updated(self) -> bool:
        return self.runner.target.is_updated

    @target_is_updated.setter
    def target_is_updated(self, is_updated: bool) -> None:
        self.runner.target.is_updated = is_updated

    def check_weights(self, weights: Any, draft: bool) -> Mapping[str, Any]:
        return self._sleep_manager.check_weights(weights, draft)

    def update_weights(self, tensors: Mapping[str, Any], draft: bool) -> None:
        self.reset_prefix_cache(recompute_running=True)
        self._sleep_manager.update_weights(tensors, draft)
        if draft:
            self.scheduler.policy.forget_text()
            self._watch.restart()

    def reload_weights(self) -> None:
        self._sleep_manager.check_weights_awake()
        self.reset_prefix_cache(recompute_running=True)
        self._sleep_manager.reload_weights()

    def lend_models(self, borrower: Callable[..., Any]) -> Any:
        self.reset_prefix_cache(recompute_running=True)
        self.runner.free()
        return borrower(self.runner.target.model(), self.runner.drafter.model(), self.runner.programs.proposer)

    def enter_baseline(self) -> "EngineCore":
        if not self.info.proposers:
            return self
        self.reset_prefix_cache(recompute_running=True)
        self.runner.free_kv_cache()
        if self._baseline is None:
            self._baseline = EngineCore(
                self.runner.without_drafter(),
                self._sleep_manager,
                self.info,
                self.async_scheduling,
                self._vocabulary,
                self._grammar_compiler,
            )
        self._baseline.other_preemptions = self.scheduler.num_preemptions
        self._baseline.runner.wait()
        return self._baseline

    def leave_baseline(self) -> None:
        if self._baseline:
            self.other_preemptions = self._baseline.scheduler.num_preemptions
            self._baseline.restart()
        self.runner.restore_kv_cache()

    def run_largest_dummy_step(self) -> None:
        self.runner.dummy_run(DummyRun(self.runner.buckets.largest_shape))
        self.runner.wait()

    def memory_use(self) -> MemoryUse:
        return self._sleep_manager.memory_use()

    def shutdown(self) -> None:
        self.restart()
        self._image_arrivals.wait()
        self._sleep_manager.close()


def _scheduler_for(runner: ModelRunner, watch: AcceptanceWatch) -> Scheduler:
    proposer = runner.programs.proposer
    has_model_free = proposer is not None and not all(source.absorbs for source in proposer.source_proposers)
    return Scheduler(runner.buckets.limits, policy_for(runner.buckets, has_model_free, watch))
