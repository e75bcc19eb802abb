"""Owns what is on the device, and launches each step's programs without waiting for them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from sdjax.cache.batch import NO_ROW
from sdjax.cache.images import ImageInputs
from sdjax.core.compilation.compiler import Compiler
from sdjax.core.runner import auxiliary
from sdjax.core.runner.buckets import Buckets
from sdjax.core.runner.dummy_runs import DummyRun
from sdjax.core.runner.image_encoder import ImageEncoder
from sdjax.core.runner.image_inputs import image_inputs, rope_shift
from sdjax.core.runner.programs import MASKS_PER_UPLOAD, Arrays, DeviceState, Program, Programs
from sdjax.core.runner.stages import LogprobShape, Shape, logprobs_program, step_programs
from sdjax.core.runner.step_io import DraftSnapshot, Launched, PredictedDrafts, StepInput, pack_drafts, pack_named_ids
from sdjax.core.runner.weights import Weights
from sdjax.core.scheduler_output import HostDraft, ImageStretch, NewDrafts, NewRow, SchedulerOutput
from sdjax.models.adapters import bank_of
from sdjax.platform import memory
from sdjax.sampling.masks import Masks

_Tree = TypeVar("_Tree")


class StartedStep(NamedTuple):
    """A step whose target has been launched: what `execute_model` hands on to `sample_tokens`."""

    plan: SchedulerOutput
    shape: Shape
    drafts: DraftSnapshot | None  # These are the drafts that it verifies, if masks or a trace need them.
    remaining: Sequence[Program]
    logprob_shape: LogprobShape | None
    arrays: Arrays  # These are its input and its results so far.


class ModelRunner:
    """Runs a step as two calls, `execute_model` and `sample_tokens`, between which the host can make masks.

    Results go straight into `state`, so that `free` finds them after an interrupt whose traceback lives on.
    """

    def __init__(
        self,
        target: Weights,
        drafter: Weights,
        programs: Programs,
        buckets: Buckets,
        compiler: Compiler,
        state: DeviceState | None = None,
        encoders: Sequence[ImageEncoder] = (),
    ) -> None:
        self.encoders = encoders  # The target's comes first, if it takes images, and then the draft model's.
        self.target = target
        self.drafter = drafter
        self.programs = programs
        self.buckets = buckets
        self.compiler = compiler
        self._limits = buckets.limits
        self._format = programs.row_format
        self._state = state
        self._step_programs = functools.cache(functools.partial(step_programs, limits=self._limits))
        # Sleep and updates replace the arrays, so each launch looks them up anew.
        self._weights: dict[str, Callable[[], Any]] = {
            "target": lambda: target.arrays,
            "drafter": lambda: drafter.arrays,
            "head": target.part(target.abstract.head),
            "shared": target.part(target.abstract.shared),
        }

    @property
    def state(self) -> DeviceState:
        """The device's state, which is allocated on first use."""
        if self._state is None:
            self._state = self.compiler.call(self.programs.allocate)
        return self._state

    @property
    def state_bytes(self) -> int:
        return memory.bytes_of(self._state)

    def execute_model(
        self, plan: SchedulerOutput, shape: Shape, logprob_shape: LogprobShape | None, takes_masks: bool = False
    ) -> StartedStep:
        """Makes the plan's changes to rows and cache, and launches the target, or the whole of a fused step."""
        for new in plan.admitted:
            self._admit(new)
        self._put_window_pages(plan.cache.window_pages)
        self._copy_states(plan.cache.restores)
        drafts = None
        if self.programs.proposer and (takes_masks or any([work.needs.traced for work in plan.scheduled])):
            drafts = _send(self._launch_with(auxiliary.snapshot)["drafts"])

        first, *remaining = self._step_programs(shape)
        arrays: Arrays = {"table": StepInput.pack(plan, self._limits)}
        if shape.images:
            arrays["images"] = self._image_inputs(0, plan.images, shape.tokens)
        arrays |= self._launch(first, arrays)
        return StartedStep(plan, shape, drafts, remaining, logprob_shape, arrays)

    def sample_tokens(self, step: StartedStep, masks: Mapping[int, np.ndarray]) -> Launched:
        """Launches the rest of the step. `masks` has, for each constrained row, those of the root and of each node."""
        arrays = step.arrays
        if masks:
            arrays["masks"] = self._upload_masks(masks)
        remaining = iter(step.remaining)
        while "report" not in arrays:
            arrays |= self._launch(next(remaining), arrays)
        # What the host reads comes before the drafter's work, so that it need not wait for that.
        report = _send(arrays["report"])
        logprobs = _send(self._logprobs(step.plan, step.logprob_shape, arrays)) if step.logprob_shape else []
        if step.shape.draft_images:
            arrays["draft_images"] = self._image_inputs(1, step.plan.draft_images, step.shape.draft_prefill)
        for program in remaining:
            arrays |= self._launch(program, arrays)
        forecast = _send(arrays.get("forecast"))
        predicted = self._predict(step.plan) if self.state.predictions else []
        self._copy_states(step.plan.cache.saves)
        return Launched(step.plan, report, logprobs, forecast, step.drafts, predicted)

    def dummy_run(self, run: DummyRun) -> None:
        """Launches the run's programs.

        A dummy step changes no sequence. An auxiliary program may, so only an abstract runner should be given one.
        """
        if run.shape:
            self.sample_tokens(self.execute_model(SchedulerOutput(), run.shape, run.logprobs), {})
        else:
            entry = auxiliary.AUXILIARY[run.auxiliary]
            if entry.is_for_predictions:
                self._allocate_predictions()
            self._launch_with(entry.program, *entry.dummy_inputs(self.programs))

    def read_drafts(self) -> NewDrafts:
        """Waits for the last launched step, and returns the drafts that it has made."""
        rows: Any = self.state.rows
        on_host = rows._replace(columns=np.asarray(rows.columns), distributions=None)
        draft = on_host.unpack(self._format).draft
        return NewDrafts(draft.count.tolist(), draft.tokens, draft.parents, draft.probs)

    def put_drafts(self, drafts: Mapping[int, HostDraft]) -> None:
        """Replaces the drafts of these rows."""
        self._launch_with(auxiliary.put_drafts, pack_drafts(drafts, self._limits))

    def forget(self) -> None:
        """Empties what the drafter has kept of earlier text."""
        if self._limits.drafter.observes and self._state:
            self._launch_with(auxiliary.forget)

    def wait(self) -> None:
        """Returns when the state exists and all that was launched has run."""
        jax.block_until_ready(self.state)

    def free(self) -> None:
        """Frees the whole state."""
        state, self._state = self._state, None
        memory.free(jax.tree.leaves(state))

    def free_kv_cache(self) -> None:
        """Frees the target's KV cache. The rest of the state stays, and with it all that the drafter has learned."""
        cache = self.state.cache
        self._state = self.state.updated(cache=None)
        memory.free(jax.tree.leaves(cache))

    def restore_kv_cache(self) -> None:
        """Allocates an empty KV cache for the target if it has none, and waits for it."""
        if self.state.cache is None:
            self._state = self.state.updated(cache=self.compiler.call(self.programs.allocate_kv_cache))
        self.wait()

    def without_drafter(self) -> "ModelRunner":
        """Returns the runner that these options would have without speculation. It shares the weights."""
        programs = self.programs.without_drafter()
        buckets = self.buckets.for_other(programs.limits)
        compiler = self.compiler.for_other(programs.description)
        return ModelRunner(self.target, self.drafter, programs, buckets, compiler, encoders=self.encoders[:1])

    def _launch(self, program: Program, arrays: Arrays) -> Arrays:
        """Launches a program, updates the state, and returns the other results.

        An argument comes from `arrays` if it is there, and otherwise from the weights or the state.
        """
        state = self.state
        donated = {name: getattr(state, name) for name in program.updates}
        others = {}
        for name in program.reads:
            if name in arrays:
                others[name] = arrays[name]
            else:
                others[name] = self._weights[name]() if name in self._weights else getattr(state, name)
        function = program.bind(self.programs)
        updated, results = self.compiler.call(function, donated, others, donate=(0,), **program.static)
        self._state = state.updated(**updated)
        return results

    def _launch_with(self, program: Program, *inputs: Any) -> Arrays:
        """Launches an auxiliary program, whose last arguments are these inputs from the host."""
        return self._launch(program, dict(zip(reversed(program.reads), reversed(inputs), strict=False)))

    def _image_inputs(self, index: int, stretches: Sequence[ImageStretch], size: int) -> ImageInputs:
        """Encodes the images in these stretches, for the target (0) or the draft model (1). A dummy run has none."""
        model = (self.programs.target, self.programs.drafter)[index]
        return image_inputs(model, stretches, self._limits.rows, size, lambda *part: self.encoders[index].embed(*part))

    def _logprobs(self, plan: SchedulerOutput, shape: LogprobShape, arrays: Arrays) -> list[Any]:
        program = logprobs_program(shape.size, shape.top)
        arrays = arrays | {"named_ids": pack_named_ids(plan, self._limits, shape.top)}
        skips = np.arange(shape.launches, dtype=np.int32) * shape.size
        return [self._launch(program, arrays | {"skip": skip})["logprobs"] for skip in skips]

    def _predict(self, plan: SchedulerOutput) -> list[PredictedDrafts]:
        """Launches the merging of predictions into the step's new drafts."""
        wanting = [work for work, drafting in zip(plan.scheduled, plan.drafting, strict=True) if drafting.predicts]
        size = auxiliary.PREDICTIONS_PER_LAUNCH
        launched = []
        for start in range(0, len(wanting), size):
            part = wanting[start : start + size]
            index = np.full(size, NO_ROW, np.int32)
            index[: len(part)] = [work.row for work in part]
            drafts = _send(self._launch_with(auxiliary.predict, index)["drafts"])
            launched.append(PredictedDrafts([work.id for work in part], *drafts))
        return launched

    def _allocate_predictions(self) -> None:
        if self.state.predictions is None:
            self._state = self.state.updated(predictions=self.compiler.call(self.programs.allocate_predictions))

    def _upload_masks(self, by_row: Mapping[int, np.ndarray]) -> Masks:
        """Copies the masks to the device, end to end, and returns them with the place of each row's first."""
        first: Any = np.full(self._limits.rows, -1, np.int32)
        count = 0
        for row, masks in by_row.items():
            first[row] = count
            count += len(masks)
        padding = np.zeros((-count % MASKS_PER_UPLOAD, self.programs.mask_words), np.uint32)
        bits = np.concatenate([*by_row.values(), padding])
        for start in range(0, count, MASKS_PER_UPLOAD):
            self._launch_with(auxiliary.put_masks, bits[start : start + MASKS_PER_UPLOAD], np.int32(start))
        return self.state.masks._replace(first=first)

    def _put_window_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        size = auxiliary.WINDOW_PAGES_PER_UPLOAD
        for start in range(0, len(pairs), size):
            padded = np.full((size, 2), NO_ROW, np.int32)
            padded[: len(pairs) - start] = pairs[start : start + size]
            self._launch_with(auxiliary.put_window_pages, padded)

    def _copy_states(self, pairs: Iterable[tuple[int, int]]) -> None:
        for pair in pairs:
            self._launch_with(auxiliary.copy_state, np.array(pair, np.int32))

    def _admit(self, new: NewRow) -> None:
        """Writes a sequence into its row, with its adapter, its logits processors and its prediction."""
        given = new.given
        text = new.tokens, len(given.prompt)
        row: Any = self._format.row(*text, given.limit, given.params, (given.seed, given.choice), given.stop_ids)
        row.row[0] = new.row
        row.scope[0] = new.scope_index
        row.computed[0] = new.computed
        row.capacity[0] = len(new.pages) * self._limits.page_size
        row.table[0, : len(new.pages)] = new.pages
        if self._format.shifts_rope:
            row.rope_shift[0] = rope_shift(given.images)
        if given.adapter:
            row.adapter[0] = new.adapter_slot
            if new.loads_adapter:
                single = bank_of(self.programs.target, given.adapter.factors, self._limits.adapter_rank)
                self._launch_with(auxiliary.put_adapter, np.int32(new.adapter_slot), single)
        new_scope = np.int32(new.scope_index if new.begins_scope else NO_ROW)
        self._launch_with(auxiliary.admit, row, np.array([new.draft_computed], np.int32), new_scope)
        if given.params.has_logits_processors:
            # As in vLLM, min_tokens masks even an ignored EOS. Under a grammar, the host's masks say when it may end.
            stop_ids = () if given.grammar else given.stop_ids | given.eos_ids
            end_ids = given.eos_ids if given.grammar else ()
            processors = self._format.processors(*text, given.params, stop_ids, given.bad_tokens, end_ids)
            self._launch_with(auxiliary.admit_processors, row.row, processors)
        if given.prediction and self._limits.drafter.takes_host_drafts:
            prediction = np.full((1, self.programs.prediction.width), -1, np.int32)
            prediction[0, : len(given.prediction)] = given.prediction
            self._allocate_predictions()
            self._launch_with(auxiliary.admit_prediction, row.row, prediction)


def _send(tree: _Tree) -> _Tree:
    """Starts copying the tree's arrays to the host, and returns it."""
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array):  # An abstract runner has only shapes.
            array.copy_to_host_async()
    return tree
