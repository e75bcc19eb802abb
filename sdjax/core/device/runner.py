"""Owns what is on the device, and launches each step's programs without waiting for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from tqdm.auto import tqdm

from sdjax.core.device.compiler import Compiler
from sdjax.core.device.programs import MASK_BLOCK, Programs
from sdjax.core.device.step_io import DraftSnapshot, StepInput
from sdjax.core.device.weights import Weights
from sdjax.core.scheduling.buckets import Buckets, LogprobShape, Shape
from sdjax.core.scheduling.plan import Admission, Plan, Work
from sdjax.ops import memory
from sdjax.sampling.masks import Masks
from sdjax.spec import Draft
from sdjax.spec.logprobs import LogprobBlock
from sdjax.spec.requests import NO_ROW

_Tree = TypeVar("_Tree")


class Launched(NamedTuple):
    """A step's results, already on their way to the host."""

    plan: Plan
    rows: list[int]  # of the plan's work. A request that is aborted meanwhile loses its row.
    report: jax.Array
    logprobs: list[LogprobBlock]
    forecast: jax.Array | None  # of the drafts that it made, for the planner
    drafts: DraftSnapshot | None  # those that it verifies, if a request is traced


class Runner:
    def __init__(
        self, target: Weights, drafter: Weights, programs: Programs, buckets: Buckets, compiler: Compiler
    ) -> None:
        self.target, self.drafter, self.programs, self.buckets = target, drafter, programs, buckets
        self.compiler, self.devices = compiler, compiler.placement.device_set
        self._format, self._head = programs.row_format, target.part(target.outline.head)
        self._shared = target.part(target.outline.shared)
        self._cache: Any = None
        self._rows: Any = None
        self._state: Any = None  # the proposer's
        self._activations: Any = None
        self._masks: Any = None  # its `first` says that no request has any

    @property
    def state_bytes(self) -> int:
        return sum(array.nbytes for array in self._state_arrays())

    def allocate(self) -> None:
        """Empty pools, and rows with no requests in them."""
        self.free()
        fresh = self.compiler.call(self.programs.allocate)
        self._cache, self._rows, self._state, self._activations, self._masks = fresh

    def free(self) -> None:
        memory.free(self._state_arrays())
        self._cache = self._rows = self._state = self._activations = self._masks = None

    def launch(self, plan: Plan) -> Launched:
        for admission in plan.admitted:
            self._admit(admission)
        orders = StepInput.pack(plan, self.buckets.limits)
        drafts = self._snapshot() if any(work.request.tracer for work in plan.work) else None
        results = self._step(self.buckets.shape_for(plan), self.buckets.logprob_shape_for(plan), orders, plan.work)
        return Launched(plan, [work.request.row for work in plan.work], *results, drafts)

    def forget(self) -> None:
        if self.buckets.limits.observes:
            self._state = self.compiler.call(self.programs.forget, self._state, donate=(0,))

    def draft_sizes(self) -> list[int]:
        """By row. Waits for the last launched step."""
        return self.drafts().count.tolist()

    def drafts(self) -> Draft:
        """On the host, and without their distributions. Waits for the last launched step."""
        return (
            self._rows._replace(columns=np.asarray(self._rows.columns), distributions=None).unpack(self._format).draft
        )

    def warmup(self, use_tqdm: bool) -> None:
        """Compiles every program."""
        nobody = self._format.unused(1).replace(row=np.array([NO_ROW], np.int32))
        self._put_row(nobody, 0, self._format.no_rules(1))
        self._put_masks(np.zeros((MASK_BLOCK, self.programs.mask_words), np.uint32))
        shapes = list(self.buckets.covering_shapes())
        steps = [(shape, None) for shape in shapes] + [(shapes[0], shape) for shape in self.buckets.logprob_shapes()]
        for shape, logprob_shape in tqdm(steps, desc="Compiling", disable=not use_tqdm):
            self.rehearse(shape, logprob_shape)
        if self.buckets.limits.observes:
            self.compiler.prepare(self.programs.forget, self._state, donate=(0,))
        self._snapshot()
        self.wait()

    def wait(self) -> None:
        """Returns when all that was launched has run."""
        jax.block_until_ready(self._state_arrays())

    def rehearse(self, shape: Shape, logprob_shape: LogprobShape | None = None) -> None:
        """Launches a step that schedules nothing, which changes no request."""
        self._step(shape, logprob_shape, StepInput.pack(Plan([], []), self.buckets.limits), ())

    def _snapshot(self) -> DraftSnapshot | None:
        """A program of its own, so that the others are the same with tracing or without."""
        if not self.programs.proposer:
            return None
        return _send(self.compiler.call(self.programs.snapshot, self._state, self._rows))

    def _step(
        self, shape: Shape, logprob_shape: LogprobShape | None, orders: Any, work: Sequence[Work]
    ) -> tuple[jax.Array, list[LogprobBlock], jax.Array | None]:
        if shape.joined:
            (report, forecast), masks = self._run_joined(shape, orders), self._masks
        else:
            step, orders = self._score(shape, orders)
            masks = self._masks_for(work)
            report, logits = self._accept(shape, step, masks)
        _send(report)
        logprobs = self._logprobs(logprob_shape, report, orders, masks) if logprob_shape else []
        if not shape.joined:
            forecast = self._propose(shape, report, orders, logits)
        return report, logprobs, _send(forecast)

    def _run_joined(self, shape: Shape, orders: np.ndarray) -> tuple[jax.Array, jax.Array | None]:
        """Each array costs the host time, so the step neither gets nor returns those that it has no use for."""
        rows = self._rows if shape.filtered else self._rows._replace(rules=None)
        drafter, state = ((), None) if shape.rests and not shape.absorbed else (self.drafter.arrays, self._state)
        args = self.target.arrays, drafter, self._cache, rows, state, self._activations.hidden, orders
        self._cache, rows, state, hidden, report, forecast = self.compiler.call(
            self.programs.joined, *args, donate=(2, 3, 4, 5), shape=shape
        )
        self._rows = rows if shape.filtered else rows._replace(rules=self._rows.rules)
        self._state = self._state if state is None else state
        self._activations = self._activations._replace(hidden=hidden)
        return report, forecast

    def _score(self, shape: Shape, orders: np.ndarray) -> tuple[jax.Array, jax.Array]:
        args = self.target.arrays, self._cache, self._rows, self._activations, orders
        # Kept in attributes and not in locals, so that `free` finds them after an interrupt whose traceback lives on.
        self._cache, self._rows, self._activations, step, on_device = self.compiler.call(
            self.programs.score, *args, donate=(1, 2, 3), size=shape.tokens
        )
        return step, on_device

    def _masks_for(self, work: Sequence[Work]) -> Masks:
        constrained = [(one, grammar) for one in work if (grammar := one.request.grammar) and one.logits]
        if not constrained:
            return self._masks
        first, count = np.full(self._masks.first.shape, -1, np.int32), sum(one.logits for one, _ in constrained)
        bits, start = np.zeros((count + -count % MASK_BLOCK, self.programs.mask_words), np.uint32), 0
        for one, grammar in constrained:
            grammar.fill(bits[start : start + one.logits], one.request.output_ids)
            first[one.request.row], start = start, start + one.logits
        self._put_masks(bits)
        return self._masks._replace(first=first)

    def _put_masks(self, bits: np.ndarray) -> None:
        for start in range(0, len(bits), MASK_BLOCK):
            args = self._masks.bits, bits[start : start + MASK_BLOCK], np.int32(start)
            self._masks = self._masks._replace(bits=self.compiler.call(self.programs.put_masks, *args, donate=(0,)))

    def _accept(self, shape: Shape, step: jax.Array, masks: Masks) -> tuple[jax.Array, jax.Array | None]:
        moves_keys = self.programs.proposer and self.programs.proposer.branches
        args = self._head(), self._cache if moves_keys else None, self._rows, step, self._activations.hidden, masks
        moved, self._rows, report, logits = self.compiler.call(
            self.programs.accept, *args, donate=(1, 2), size=shape.logits, filtered=shape.filtered
        )
        self._cache = moved or self._cache
        return report, logits

    def _logprobs(self, shape: LogprobShape, report: jax.Array, orders: Any, masks: Masks) -> list[LogprobBlock]:
        args = self._head(), self._rows, report, orders, self._activations.hidden, masks
        blocks = [
            self.compiler.call(self.programs.logprobs, *args, np.int32(i * shape.size), size=shape.size, top=shape.top)
            for i in range(shape.blocks)
        ]
        return _send(blocks)

    def _propose(
        self, shape: Shape, report: jax.Array, orders: jax.Array, logits: jax.Array | None
    ) -> jax.Array | None:
        call, programs, drafter, forecast = self.compiler.call, self.programs, self.drafter.arrays, None
        if shape.drafts and logits is not None:
            seen = self._state, self._rows, report, orders, logits
            self._state = call(programs.observe, *seen, donate=(0,), size=shape.logits)
        if shape.absorbed:
            args = drafter, self._shared(), self._state, self._rows, report, orders, self._activations.features
            self._state = call(programs.absorb, *args, donate=(2,), size=shape.absorbed)
        if shape.drafts:
            static = {"size": shape.drafts, "filtered": shape.drafts_filtered, "depth": shape.depth}
            self._rows, self._state, forecast = call(
                programs.draft,
                drafter,
                self._shared(),
                self._state,
                self._rows,
                report,
                orders,
                donate=(2, 3),
                **static,
            )
        return forecast

    def _admit(self, admission: Admission) -> None:
        request, form = admission.request, self._format
        tokens, length, params = request.tokens, request.prompt_length, request.params
        row: Any = form.row(tokens, length, request.limit, params, (request.seed, request.choice), request.stop_ids)
        row.row[0], row.computed[0], row.capacity[0] = (
            request.row,
            admission.cached,
            len(request.pages) * form.page_size,
        )
        row.table[0, : len(request.pages)] = request.pages
        stops = request.stop_ids | request.eos_ids  # min_tokens masks even an ignored EOS, as in vLLM
        rules = form.rules(tokens, length, params, stops, request.bad_words) if params.has_rules else None
        self._put_row(row, admission.absorbed, rules)

    def _put_row(self, row: Any, absorbed: int, rules: Any) -> None:
        call, programs = self.compiler.call, self.programs
        self._rows, self._state = call(
            programs.admit, self._rows, self._state, row, np.array([absorbed], np.int32), donate=(0, 1)
        )
        if rules is not None:
            self._rows = call(programs.admit_rules, self._rows, row.row, rules, donate=(0,))

    def _state_arrays(self) -> list[jax.Array]:
        return jax.tree.leaves((self._cache, self._rows, self._state, self._activations, self._masks))


def _send(tree: _Tree) -> _Tree:
    """Starts its arrays on their way to the host."""
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array):  # A card that is only described returns shapes.
            array.copy_to_host_async()
    return tree
