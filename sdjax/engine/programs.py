"""The functions of `sdjax.spec`, grouped into the programs that the runner compiles.

Weights arrive as flat tuples of arrays: flattening a model on every call would cost milliseconds.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import PyTreeDef

from sdjax.cache.paged import KVCache, Paging
from sdjax.engine.buckets import Shape
from sdjax.spec import Accepted, Proposer, Requests, Step, accept, commit, make_batch, proposing
from sdjax.spec.requests import NO_ROW
from sdjax.spec.scoring import score_hidden

Leaves = tuple[Array, ...]

REPORT_FIELDS = 4  # a report's row is: nodes verified, depth accepted, token count, broken; then the tokens


@dataclasses.dataclass(frozen=True)
class Programs:
    """Arguments named cache, requests and state are donated wherever they are also returned."""

    target_structure: PyTreeDef
    drafter_structure: PyTreeDef
    proposer: Proposer | None
    paging: Paging
    bonus: bool
    max_logits: int

    def allocate(self, target: Leaves, drafter: Leaves) -> tuple[KVCache, Any]:
        state = self.proposer.init(self.drafter_structure.unflatten(drafter), self.paging) if self.proposer else ()
        return self.target_structure.unflatten(target).make_cache(self.paging), state

    def admit(self, requests: Requests, state: Any, new: Requests) -> tuple[Requests, Any]:
        return requests.put(new.row, new), self.proposer.reset(state, new.row) if self.proposer else state

    def score(
        self, target: Leaves, cache: KVCache, requests: Requests, orders: Array, *, size: int
    ) -> tuple[KVCache, Requests, Step, Array, Array]:
        """A row of `orders` is the request's token count, then its new pages, padded with -1."""
        requests = self._add_pages(requests, orders[:, 1:])
        batch = make_batch(requests, size, orders[:, 0])
        layers = self.proposer.feature_layers if self.proposer else ()
        hidden, features, cache = score_hidden(self.target_structure.unflatten(target), cache, batch, layers)
        # One size for all, so that `accept` is not compiled again for each size of batch.
        hidden = jnp.pad(hidden[: self.max_logits], ((0, max(0, self.max_logits - size)), (0, 0)))
        return cache, requests, batch.step, hidden, features

    def accept(
        self,
        target: Leaves,
        cache: KVCache,
        requests: Requests,
        step: Step,
        hidden: Array,
        *,
        size: int,
        filtered: bool,
    ) -> tuple[KVCache, Requests, Accepted, Array]:
        logits = self.target_structure.unflatten(target).logits(hidden[:size], step.num_logits.sum())
        accepted = accept(logits, step, requests.with_filters(filtered), self.bonus)
        cache, requests = commit(cache, requests, accepted, size)
        report = jnp.column_stack([step.nodes, accepted.depth, accepted.count, accepted.broken, accepted.tokens])
        return cache, requests, accepted, report

    def absorb(self, drafter: Leaves, state: Any, requests: Requests, accepted: Accepted, features: Array) -> Any:
        assert self.proposer
        weights = self.drafter_structure.unflatten(drafter)
        return proposing.absorb(self.proposer, weights, state, requests, accepted, features)

    def draft(
        self, drafter: Leaves, state: Any, requests: Requests, sampled: Array, *, size: int, filtered: bool
    ) -> tuple[Requests, Any]:
        assert self.proposer
        weights, requests = self.drafter_structure.unflatten(drafter), requests.with_filters(filtered)
        requests, state = proposing.draft_next(self.proposer, weights, state, requests, sampled, size)
        return requests.with_filters(True), state

    def joined(
        self,
        target: Leaves,
        drafter: Leaves,
        cache: KVCache,
        requests: Requests,
        state: Any,
        orders: Array,
        *,
        shape: Shape,
    ) -> tuple[KVCache, Requests, Any, Array]:
        """A whole decode step, on the scheduled rows alone, so that attention's grid is no larger than they."""
        (index,) = jnp.nonzero(orders[:, 0], size=shape.drafts, fill_value=NO_ROW)
        rows, filtered = requests.take(index), shape.filtered
        orders = orders.at[index].get(mode="clip")
        cache, rows, step, hidden, features = self.score(target, cache, rows, orders, size=shape.tokens)
        cache, rows, accepted, report = self.accept(
            target, cache, rows, step, hidden, size=shape.logits, filtered=filtered
        )
        if self.proposer:
            state = self.absorb(drafter, state, rows, accepted, features)
            rows, state = self.draft(drafter, state, rows, step.samples, size=shape.drafts, filtered=filtered)
        report = jnp.zeros((requests.num_rows, report.shape[1]), report.dtype).at[index].set(report, mode="drop")
        return cache, requests.put(index, rows), state, report

    def _add_pages(self, requests: Requests, pages: Array) -> Requests:
        page_size, new = self.paging.page_size, pages >= 0
        column = jnp.where(new, requests.capacity[:, None] // page_size + jnp.arange(pages.shape[1])[None, :], NO_ROW)
        table = requests.table.at[jnp.arange(requests.num_rows)[:, None], column].set(pages, mode="drop")
        return requests.replace(table=table, capacity=requests.capacity + new.sum(1) * page_size)
