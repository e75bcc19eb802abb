"""Owns what is on the device, and launches each step's programs without waiting for them."""

from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from sdjax.cache.paged import Paging
from sdjax.engine.buckets import Buckets, Shape
from sdjax.engine.compiler import Compiler
from sdjax.engine.programs import Programs
from sdjax.engine.request import Request
from sdjax.engine.scheduler import Plan
from sdjax.engine.weights import Weights
from sdjax.ops import memory
from sdjax.spec import Proposer
from sdjax.spec.setup import RowFormat


class Runner:
    def __init__(
        self,
        target: Weights,
        drafter: Weights,
        proposer: Proposer | None,
        buckets: Buckets,
        bonus: bool,
        device: jax.Device,
    ) -> None:
        limits = buckets.limits
        paging = Paging(limits.rows, limits.num_pages, limits.page_size)
        self.target, self.drafter, self.buckets, self.device = target, drafter, buckets, device
        self.programs = Programs(target.structure, drafter.structure, proposer, paging, bonus, buckets.logits[-1])
        self.compiler = Compiler(device)
        self._format = RowFormat(limits.max_model_len, limits.page_size, proposer)
        self._absorbs = proposer is not None and proposer.absorbs
        self._cache: Any = None
        self._requests: Any = None
        self._state: Any = None  # the proposer's

    @property
    def state_bytes(self) -> int:
        return sum(array.nbytes for array in self._state_arrays())

    def allocate(self) -> None:
        """Empty pools, and rows with no requests in them."""
        self.free()
        self._cache, self._state = self.compiler.call(self.programs.allocate, self.target.arrays, self.drafter.arrays)
        unused = self._format.unused(self.buckets.limits.rows)
        self._requests = jax.tree.map(lambda field: memory.to_device(field, self.device), unused)

    def free(self) -> None:
        memory.free(self._state_arrays())
        self._cache = self._requests = self._state = None

    def launch(self, plan: Plan) -> jax.Array:
        """Returns the step's report, already on its way to the host."""
        for request in plan.admitted:
            self._admit(self._row_of(request))
        orders = self._no_orders()
        for work in plan.work:
            orders[work.request.row, 0] = work.count
            if work.new_pages:
                orders[work.request.row, 1 : 1 + len(work.new_pages)] = work.new_pages
        return self._step(self.buckets.shape_for(plan, self._absorbs), orders)

    def draft_sizes(self) -> list[int]:
        """By row. Waits for the last launched step."""
        return self._requests.draft.count.tolist()

    def warmup(self, use_tqdm: bool) -> None:
        """Runs every program on a step that schedules nothing, which changes no request."""
        nobody = self._format.unused(1)
        self._admit(nobody.replace(row=nobody.row + self.buckets.limits.rows))
        for shape in tqdm(list(self.buckets.covering_shapes()), desc="Compiling", disable=not use_tqdm):
            self._step(shape, self._no_orders())
        jax.block_until_ready(self._state_arrays())

    def _step(self, shape: Shape, orders: np.ndarray) -> jax.Array:
        call, programs, target, drafter = self.compiler.call, self.programs, self.target.arrays, self.drafter.arrays
        if shape.joined:
            self._cache, self._requests, self._state, report = call(
                programs.joined,
                target,
                drafter,
                self._cache,
                self._requests,
                self._state,
                orders,
                donate=(2, 3, 4),
                shape=shape,
            )
            report.copy_to_host_async()
            return report
        cache, requests, step, hidden, features = call(
            programs.score, target, self._cache, self._requests, orders, donate=(1, 2), size=shape.tokens
        )
        self._cache, self._requests, accepted, report = call(
            programs.accept,
            target,
            cache,
            requests,
            step,
            hidden,
            donate=(1, 2),
            size=shape.logits,
            filtered=shape.filtered,
        )
        report.copy_to_host_async()
        if self._absorbs and shape.absorbs:
            self._state = call(
                programs.absorb, drafter, self._state, self._requests, accepted, features, donate=(1,), key=shape.tokens
            )
        if shape.drafts:
            self._requests, self._state = call(
                programs.draft,
                drafter,
                self._state,
                self._requests,
                step.samples,
                donate=(1, 2),
                size=shape.drafts,
                filtered=shape.filtered,
            )
        return report

    def _admit(self, row: Any) -> None:
        self._requests, self._state = self.compiler.call(
            self.programs.admit, self._requests, self._state, row, donate=(0, 1)
        )

    def _row_of(self, request: Request) -> Any:
        row: Any = self._format.row(
            request.row, request.tokens, request.limit, request.params, request.seed, request.stop_ids
        )
        row.table[0, : len(request.pages)] = request.pages
        row.capacity[0] = len(request.pages) * self._format.page_size
        return row

    def _no_orders(self) -> np.ndarray:
        limits = self.buckets.limits
        orders = np.full((limits.rows, 1 + limits.max_new_pages), -1, np.int32)
        orders[:, 0] = 0
        return orders

    def _state_arrays(self) -> list[jax.Array]:
        return jax.tree.leaves((self._cache, self._requests, self._state))
