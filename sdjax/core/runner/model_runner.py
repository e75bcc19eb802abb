"""Owns what is on the device, and launches each step's programs without waiting for them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from sdjax.cache.batch import NO_ROW
from sdjax.core.compilation.compiler import Compiler
from sdjax.core.limits import DrafterLimits
from sdjax.core.runner.buckets import Buckets, LogprobShape, Shape
from sdjax.core.runner.programs import MASK_BLOCK, WINDOW_PAGE_BLOCK, DeviceState, Programs
from sdjax.core.runner.step_io import DraftSnapshot, Launched, StepInput, pack_drafts
from sdjax.core.runner.weights import Weights
from sdjax.core.scheduler_output import HostDraft, NewDrafts, NewRow, SchedulerOutput
from sdjax.models.adapters import bank_of
from sdjax.platform import memory
from sdjax.sampling import LogitsProcessors
from sdjax.sampling.masks import Masks
from sdjax.spec import Requests
from sdjax.spec.logprobs import LogprobBlock

_Tree = TypeVar("_Tree")

# It takes the step's drafts. It returns, for each constrained row, a mask for the root and for each node.
# It is called while the target runs.
MakeMasks = Callable[[NewDrafts | None], dict[int, np.ndarray]]


class ModelRunner:
    """Results go straight into `state`, so that `free` finds them after an interrupt whose traceback lives on."""

    def __init__(
        self,
        target: Weights,
        drafter: Weights,
        programs: Programs,
        buckets: Buckets,
        compiler: Compiler,
        state: DeviceState | None = None,
    ) -> None:
        self.target = target
        self.drafter = drafter
        self.programs = programs
        self.buckets = buckets
        self.compiler = compiler
        self._format = programs.row_format
        self._head = target.part(target.abstract.head)
        self._shared = target.part(target.abstract.shared)
        self._state = state

    @property
    def state(self) -> DeviceState:
        """It starts with empty pools, and rows with no sequences in them."""
        if self._state is None:
            self._state = self.compiler.call(self.programs.allocate)
        return self._state

    @property
    def state_bytes(self) -> int:
        return memory.bytes_of(self._state)

    def wait(self) -> None:
        """Returns when the state exists and all that was launched has run."""
        jax.block_until_ready(self.state)

    def free(self) -> None:
        state, self._state = self._state, None
        memory.free(jax.tree.leaves(state))

    def launch(
        self,
        plan: SchedulerOutput,
        shape: Shape,
        logprob_shape: LogprobShape | None,
        make_masks: MakeMasks | None = None,
    ) -> Launched:
        for new in plan.admitted:
            self._admit(new)
        for start in range(0, len(plan.cache.window_pages), WINDOW_PAGE_BLOCK):
            self._put_window_pages(plan.cache.window_pages[start : start + WINDOW_PAGE_BLOCK])
        self._copy_states(plan.cache.restores)
        drafts = self._snapshot() if make_masks or any([work.needs.traced for work in plan.scheduled]) else None

        def masks() -> dict[int, np.ndarray]:
            return make_masks(drafts.read() if drafts else None) if make_masks else {}

        table = StepInput.pack(plan, self.buckets.limits)
        results = self._step(shape, logprob_shape, table, masks)
        self._copy_states(plan.cache.saves)
        return Launched(plan, *results, drafts)

    def read_drafts(self) -> NewDrafts:
        """Waits for the last launched step."""
        rows: Any = self.state.rows
        draft = rows._replace(columns=np.asarray(rows.columns), distributions=None).unpack(self._format).draft
        return NewDrafts(draft.count.tolist(), draft.tokens, draft.parents, draft.probs)

    def put_drafts(self, drafts: Mapping[int, HostDraft]) -> None:
        """Replaces the drafts of these rows."""
        table = pack_drafts(drafts, self.buckets.limits)
        self._update(rows=self.compiler.call(self.programs.put_drafts, self.state.rows, table, donate=(0,)))

    def forget(self) -> None:
        """Empties what the drafter has kept of earlier text."""
        if self.buckets.limits.drafter.observes and self._state:
            self._update(proposer=self.compiler.call(self.programs.forget, self._state.proposer, donate=(0,)))

    def rehearse_chore(self, name: str) -> None:
        """Launches one of `Limits.chores`. Only an understudy may: some would overwrite what sequences need."""
        nobody = self._format.unused(1)
        chores: dict[str, Callable[[], Any]] = {
            "admit": lambda: self._put_row(nobody, 0, NO_ROW),
            "admit_processors": lambda: self._put_processors(nobody, self._format.no_processors(1)),
            "put_masks": lambda: self._put_masks(np.zeros((MASK_BLOCK, self.programs.mask_words), np.uint32)),
            "put_window_pages": lambda: self._put_window_pages([(NO_ROW, 0)]),
            "copy_state": lambda: self._copy_states([(0, 0)]),
            "put_adapter": lambda: self._put_adapter(NO_ROW, {}),
            "put_drafts": lambda: self.put_drafts({}),
            "snapshot": self._snapshot,
            "forget": self.forget,
        }
        chores[name]()

    def dummy_step(self, shape: Shape, logprob_shape: LogprobShape | None = None) -> None:
        """Launches a step that schedules nothing, which changes no sequence."""
        self._step(shape, logprob_shape, StepInput.pack(SchedulerOutput(), self.buckets.limits), dict)

    def without_drafter(self) -> "ModelRunner":
        """Returns the runner that these options would have without speculation. It shares the weights."""
        limits = dataclasses.replace(self.buckets.limits, drafter=DrafterLimits())
        programs = dataclasses.replace(self.programs, drafter=None, proposer=None, limits=limits, bonus=True)
        buckets = Buckets.choose(limits, self.buckets.tops[-1], self.buckets.pays_for_padding)
        return ModelRunner(self.target, self.drafter, programs, buckets, self.compiler.for_other(programs.description))

    def free_kv_cache(self) -> None:
        """Frees the target's KV cache. The rest of the state stays, and with it all that the drafter has learned."""
        cache = self.state.cache
        self._update(cache=None)
        memory.free(jax.tree.leaves(cache))

    def restore_kv_cache(self) -> None:
        """Allocates an empty KV cache for the target if it has none, and waits for it."""
        if self.state.cache is None:
            self._update(cache=self.compiler.call(self.programs.allocate_kv_cache))
        self.wait()

    def _update(self, **parts: Any) -> None:
        self._state = self.state._replace(**parts)

    def _snapshot(self) -> DraftSnapshot | None:
        """It is a program of its own, so that the others are the same with tracing or without."""
        if not self.programs.proposer:
            return None
        return _send(self.compiler.call(self.programs.snapshot, self.state.proposer, self.state.rows))

    def _step(
        self,
        shape: Shape,
        logprob_shape: LogprobShape | None,
        table: Any,
        make_masks: Callable[[], dict[int, np.ndarray]],
    ) -> tuple[jax.Array, list[LogprobBlock], jax.Array | None]:
        """Returns the report, the logprobs and the forecast."""
        if shape.fused:
            report, forecast = self._run_fused(shape, table)
            return _send(report), self._logprobs(logprob_shape, report, table, self.state.masks), _send(forecast)
        step, table = self._score(shape, table)
        masks = self._upload_masks(make_masks())
        report, logits = self._accept(shape, step, masks)
        _send(report)
        logprobs = self._logprobs(logprob_shape, report, table, masks)
        return report, logprobs, _send(self._propose(shape, report, table, logits))

    def _run_fused(self, shape: Shape, table: np.ndarray) -> tuple[jax.Array, jax.Array | None]:
        """Each array costs the host time, so the step neither gets nor returns those that it has no use for."""
        state = self.state
        uses_drafter = self.programs.proposer and (shape.absorbed or not shape.is_paused)
        cache, rows, proposer, hidden, report, forecast = self.compiler.call(
            self.programs.fused,
            self.target.arrays,
            self.drafter.arrays if uses_drafter else (),
            state.cache,
            state.rows if shape.filtered else state.rows._replace(processors=None),
            state.proposer if uses_drafter else None,
            state.activations.hidden,
            table,
            state.adapters,
            donate=(2, 3, 4, 5),
            shape=shape,
        )
        self._state = DeviceState(
            cache,
            rows if shape.filtered else rows._replace(processors=state.rows.processors),
            proposer if uses_drafter else state.proposer,
            state.activations._replace(hidden=hidden),
            state.masks,
            state.adapters,
        )
        return report, forecast

    def _score(self, shape: Shape, table: np.ndarray) -> tuple[jax.Array, jax.Array]:
        state = self.state
        args = self.target.arrays, state.cache, state.rows, state.activations, table, state.adapters
        cache, rows, activations, step, table_on_device = self.compiler.call(
            self.programs.score, *args, donate=(1, 2, 3), size=shape.tokens
        )
        self._state = DeviceState(cache, rows, state.proposer, activations, state.masks, state.adapters)
        return step, table_on_device

    def _upload_masks(self, by_row: dict[int, np.ndarray]) -> Masks:
        if not by_row:
            return self.state.masks
        first: Any = np.full(self.buckets.limits.rows, -1, np.int32)
        count = 0
        for row, masks in by_row.items():
            first[row] = count
            count += len(masks)
        padding = np.zeros((-count % MASK_BLOCK, self.programs.mask_words), np.uint32)
        self._put_masks(np.concatenate([*by_row.values(), padding]))
        return self.state.masks._replace(first=first)

    def _put_masks(self, bits: np.ndarray) -> None:
        for start in range(0, len(bits), MASK_BLOCK):
            masks = self.state.masks
            args = masks.bits, bits[start : start + MASK_BLOCK], np.int32(start)
            self._update(masks=masks._replace(bits=self.compiler.call(self.programs.put_masks, *args, donate=(0,))))

    def _put_window_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        block = np.full((WINDOW_PAGE_BLOCK, 2), NO_ROW, np.int32)
        block[: len(pairs)] = pairs
        cache = self.state.cache
        window_table = self.compiler.call(self.programs.put_window_pages, cache.window_table, block, donate=(0,))
        self._update(cache=cache.replace(window_table=window_table))

    def _put_adapter(self, slot: int, factors: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> None:
        single = bank_of(self.programs.target, factors, self.buckets.limits.adapter_rank)
        args = self.state.adapters, np.int32(slot), single
        self._update(adapters=self.compiler.call(self.programs.put_adapter, *args, donate=(0,)))

    def _copy_states(self, pairs: Sequence[tuple[int, int]]) -> None:
        for pair in pairs:
            rows = np.array(pair, np.int32)
            self._update(cache=self.compiler.call(self.programs.copy_state, self.state.cache, rows, donate=(0,)))

    def _accept(self, shape: Shape, step: jax.Array, masks: Masks) -> tuple[jax.Array, jax.Array | None]:
        state = self.state
        proposer = self.programs.proposer
        commits_nodes = proposer and (proposer.branches or self.buckets.limits.saved_states)
        args = self._head(), state.cache if commits_nodes else None, state.rows, step, state.activations.hidden, masks
        cache, rows, report, logits = self.compiler.call(
            self.programs.accept, *args, donate=(1, 2), size=shape.logits, filtered=shape.filtered
        )
        self._state = DeviceState(
            cache or state.cache, rows, state.proposer, state.activations, state.masks, state.adapters
        )
        return report, logits

    def _logprobs(self, shape: LogprobShape | None, report: jax.Array, table: Any, masks: Masks) -> list[LogprobBlock]:
        if shape is None:
            return []
        args = self._head(), self.state.rows, report, table, self.state.activations.hidden, masks
        blocks = [
            self.compiler.call(self.programs.logprobs, *args, np.int32(i * shape.size), size=shape.size, top=shape.top)
            for i in range(shape.blocks)
        ]
        return _send(blocks)

    def _propose(self, shape: Shape, report: jax.Array, table: jax.Array, logits: jax.Array | None) -> jax.Array | None:
        """Returns the forecast."""
        if not shape.drafts and not shape.absorbed:
            return None
        call = self.compiler.call
        weights = self.drafter.arrays, self._shared()
        step = self.state.rows, report, table
        if shape.drafts and logits is not None:
            seen = self.state.proposer, *step, logits
            self._update(proposer=call(self.programs.observe, *seen, donate=(0,), size=shape.logits))
        if shape.absorbed:
            args = *weights, self.state.proposer, *step, self.state.activations.features
            self._update(proposer=call(self.programs.absorb, *args, donate=(2,), size=shape.absorbed))
        if not shape.drafts:
            return None
        static = {"size": shape.drafts, "filtered": shape.drafts_filtered, "depth": shape.depth}
        cache = self.state.cache if self.programs.proposer and self.programs.proposer.reads_cache else None
        rows, proposer, forecast = call(
            self.programs.draft, *weights, self.state.proposer, *step, cache, donate=(2, 3), **static
        )
        self._update(rows=rows, proposer=proposer)
        return forecast

    def _admit(self, new: NewRow) -> None:
        given = new.given
        text = new.tokens, len(given.prompt)
        row: Any = self._format.row(*text, given.limit, given.params, (given.seed, given.choice), given.stop_ids)
        row.row[0] = new.row
        row.scope[0] = new.scope_index
        row.computed[0] = new.computed
        row.capacity[0] = len(new.pages) * self.buckets.limits.page_size
        row.table[0, : len(new.pages)] = new.pages
        if given.adapter:
            row.adapter[0] = new.adapter_slot
            if new.loads_adapter:
                self._put_adapter(new.adapter_slot, given.adapter.factors)
        self._put_row(row, new.draft_computed, new.scope_index if new.begins_scope else NO_ROW)
        if given.params.has_logits_processors:  # As in vLLM, min_tokens masks even an ignored EOS.
            processors = self._format.processors(*text, given.params, given.stop_ids | given.eos_ids, given.bad_tokens)
            self._put_processors(row, processors)

    def _put_row(self, row: Requests, absorbed: int, new_scope: int) -> None:
        args = self.state.rows, self.state.proposer, row, np.array([absorbed], np.int32), np.int32(new_scope)
        rows, proposer = self.compiler.call(self.programs.admit, *args, donate=(0, 1))
        self._update(rows=rows, proposer=proposer)

    def _put_processors(self, row: Requests, processors: LogitsProcessors) -> None:
        self._update(
            rows=self.compiler.call(self.programs.admit_processors, self.state.rows, row.row, processors, donate=(0,))
        )


def _send(tree: _Tree) -> _Tree:
    """Starts its arrays on their way to the host."""
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array):  # A card that is only described returns shapes.
            array.copy_to_host_async()
    return tree
