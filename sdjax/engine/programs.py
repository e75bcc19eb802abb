"""The functions of `sdjax.spec`, grouped into the programs that the runner compiles.

Weights arrive as flat tuples of arrays: flattening a model on every call would cost milliseconds.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sdjax.cache.batch import Runs
from sdjax.cache.paged import KVCache, Paging
from sdjax.engine.buckets import Shape
from sdjax.engine.plan import Limits
from sdjax.engine.wire import Orders, Snapshot, pack_report, pack_step, unpack_report, unpack_step
from sdjax.models.decoder import Lent
from sdjax.ops.linear import Matrix
from sdjax.sampling import Rules
from sdjax.sampling.masks import Masks
from sdjax.spec import News, Proposer, Requests, accept, commit, make_batch, proposing
from sdjax.spec.logprobs import LogprobBlock, committed_logprobs
from sdjax.spec.proposers.merged import odds_by_source
from sdjax.spec.requests import NO_ROW, Effort, put_rows
from sdjax.spec.scoring import step_logits
from sdjax.spec.setup import RowFormat
from sdjax.spec.tree import Tree

Leaves = tuple[Array, ...]
MASK_BLOCK = 32  # masks that go to the device together


class Activations(NamedTuple):
    """Of the last step's tokens. They fit any step, so that their readers are not compiled for each size."""

    hidden: Array
    features: Array | None


@dataclasses.dataclass(frozen=True)
class Programs:
    """Arguments named cache, requests, state and activations are donated wherever they are also returned."""

    target: Any  # the models, with a shape and a type in place of each weight
    drafter: Any
    proposer: Proposer | None
    limits: Limits
    bonus: bool = True
    processed_logprobs: bool = False

    @property
    def row_format(self) -> RowFormat:
        return RowFormat(self.limits.max_model_len, self.limits.page_size, self.target.config.vocab_size, self.proposer)

    @property
    def mask_words(self) -> int:
        return -(-self.target.config.vocab_size // 32)

    def allocate(self) -> tuple[KVCache, Requests, Any, Activations, Masks]:
        limits, form, width = self.limits, self.row_format, self.target.config.hidden_size
        paging, layers = Paging(limits.rows, limits.num_pages, limits.page_size), len(self._feature_layers)
        hidden = jnp.zeros((limits.tokens, width), self.target.activation_dtype)
        features = jnp.zeros((limits.absorb_tokens, layers * width), hidden.dtype) if layers else None
        requests = form.unused(limits.rows, jnp).replace(rules=form.no_rules(limits.rows, jnp))
        state = ()
        if self.proposer:
            state = self.proposer.init(jax.eval_shape(self.proposer.bind, self.drafter, *self.target.lent), paging)
        blocks = -(-min(limits.tokens, limits.rows * (1 + limits.nodes)) // MASK_BLOCK)
        masks = Masks(
            jnp.zeros((blocks * MASK_BLOCK, self.mask_words), jnp.uint32), jnp.full(limits.rows, -1, jnp.int32)
        )
        return self.target.make_cache(paging), requests, state, Activations(hidden, features), masks

    def put_masks(self, bits: Array, block: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(bits, block, start, 0)

    def admit(self, requests: Requests, state: Any, new: Requests, absorbed: Array) -> tuple[Requests, Any]:
        return requests.put(new.row, new), self.proposer.reset(state, new.row, absorbed) if self.proposer else state

    def admit_rules(self, requests: Requests, row: Array, rules: Rules) -> Requests:
        return requests.replace(rules=put_rows(requests.rules, row, rules))

    def score(
        self, target: Leaves, cache: KVCache, requests: Requests, activations: Activations, orders: Array, *, size: int
    ) -> tuple[KVCache, Requests, Activations, Array, Array]:
        """Also returns the step, and the orders, which are now on the device."""
        unpacked = Orders.unpack(orders)
        requests = self._add_pages(requests, unpacked.new_pages)
        batch = make_batch(requests, size, unpacked.tokens)
        hidden, features, cache = _filled(self.target, target).extend(cache, batch.tokens, self._feature_layers)
        new = Activations(hidden, features if self._feature_layers else None)
        activations = jax.tree.map(lambda whole, part: whole.at[:size].set(part), activations, new)
        return cache, requests, activations, pack_step(batch.step), orders

    def accept(
        self,
        head: Matrix,
        cache: Any,
        requests: Requests,
        step: Array,
        hidden: Array,
        masks: Masks | None,
        *,
        size: int,
        filtered: bool,
    ) -> tuple[Any, Requests, Array, Array | None]:
        """Only trees need the cache, and only a proposer that observes gets the logits. Each array costs host time."""
        logits = step_logits(head, hidden, unpack_step(step), size)
        if masks and filtered:
            runs = Runs.of(unpack_step(step).num_logits, size)
            logits = masks.apply(logits, runs.row, runs.index)
        accepted = accept(logits, unpack_step(step), requests.with_filters(filtered), self.bonus)
        return *commit(cache, requests, accepted, size), pack_report(accepted), logits if self.limits.observes else None

    def observe(self, state: Any, requests: Requests, report: Array, orders: Array, logits: Array, *, size: int) -> Any:
        """A request that is not drafted for leaves no trace."""
        assert self.proposer
        accepted = unpack_report(report)
        accepted = accepted.replace(count=jnp.where(Orders.unpack(orders).drafts, accepted.count, 0))
        return self.proposer.observe(state, requests, accepted, logits[:size])

    def forget(self, state: Any) -> Any:
        return self.proposer.forget(state) if self.proposer else state

    def snapshot(self, state: Any, requests: Requests) -> Snapshot:
        """A copy of the drafts, which the next step overwrites."""
        assert self.proposer
        draft, odds = requests.draft, odds_by_source(self.proposer, state, requests)
        fields = draft.count, draft.tokens, Tree.of(draft).parents[:, 1:] - 1, draft.probs, odds
        return Snapshot(*map(jnp.copy, fields))

    def logprobs(
        self,
        head: Matrix,
        requests: Requests,
        report: Array,
        orders: Array,
        hidden: Array,
        masks: Masks,
        skip: Array,
        *,
        size: int,
        top: int,
    ) -> LogprobBlock:
        accepted, asked = unpack_report(report), Orders.unpack(orders)
        wanted, processed = (asked.prompt_logprobs, asked.output_logprobs), self.processed_logprobs
        return committed_logprobs(head, hidden, requests, accepted, *wanted, skip, size, top, processed, masks)

    def absorb(
        self,
        drafter: Leaves,
        lent: Lent,
        state: Any,
        requests: Requests,
        report: Array,
        orders: Array,
        features: Array | None,
        *,
        size: int,
    ) -> Any:
        assert self.proposer
        features = jnp.zeros((size, 0)) if features is None else features[:size]
        news = News(unpack_report(report), features, Orders.unpack(orders).allowance)
        return proposing.absorb(
            self.proposer, self.proposer.bind(_filled(self.drafter, drafter), *lent), state, requests, news
        )

    def draft(
        self,
        drafter: Leaves,
        lent: Lent,
        state: Any,
        requests: Requests,
        orders: Array,
        *,
        size: int,
        filtered: bool,
        depth: int | None,
    ) -> tuple[Requests, Any, Array | None]:
        """Also returns the forecast for the planner, if there is one."""
        assert self.proposer
        weights, asked = self.proposer.bind(_filled(self.drafter, drafter), *lent), Orders.unpack(orders)
        requests = requests.with_filters(filtered)
        if depth is not None:
            deep = put_rows(jnp.zeros(self.limits.rows, bool), requests.row, asked.deep)
            requests = requests.replace(effort=Effort(deep, asked.floor[0], depth))
        requests, state = proposing.draft_next(self.proposer, weights, state, requests, asked.drafts, size)
        return requests.with_filters(True).replace(effort=None), state, None if depth is None else state.forecast

    def joined(
        self,
        target: Leaves,
        drafter: Leaves,
        cache: KVCache,
        requests: Requests,
        state: Any,
        activations: Activations,
        orders: Array,
        *,
        shape: Shape,
    ) -> tuple[KVCache, Requests, Any, Activations, Array, Array | None]:
        """A whole decode step, on the scheduled rows alone, so that attention's grid is no larger than they."""
        (index,) = jnp.nonzero(Orders.unpack(orders).tokens, size=shape.drafts, fill_value=NO_ROW)
        rows, orders, filtered = requests.take(index), orders.at[index].get(mode="clip"), shape.filtered
        cache, rows, activations, step, _ = self.score(target, cache, rows, activations, orders, size=shape.tokens)
        lent, (hidden, features) = _filled(self.target, target).lent, activations
        cache, rows, report, logits = self.accept(
            lent.head, cache, rows, step, hidden, None, size=shape.logits, filtered=filtered
        )
        forecast = None
        if logits is not None and not shape.rests:
            state = self.observe(state, rows, report, orders, logits, size=shape.logits)
        if self.proposer and shape.absorbed:
            state = self.absorb(drafter, lent, state, rows, report, orders, features, size=shape.absorbed)
        if self.proposer and not shape.rests:
            static = {"size": shape.drafts, "filtered": filtered, "depth": shape.depth}
            rows, state, forecast = self.draft(drafter, lent, state, rows, orders, **static)  # type: ignore[arg-type]
        report = put_rows(jnp.zeros((requests.num_rows, report.shape[1]), report.dtype), index, report)
        return cache, requests.put(index, rows), state, activations, report, forecast

    @property
    def _feature_layers(self) -> tuple[int, ...]:
        return self.proposer.feature_layers if self.proposer else ()

    def _add_pages(self, requests: Requests, pages: Array) -> Requests:
        page_size, new = self.limits.page_size, pages >= 0
        column = jnp.where(new, requests.capacity[:, None] // page_size + jnp.arange(pages.shape[1])[None, :], NO_ROW)
        table = requests.table.at[jnp.arange(requests.num_rows)[:, None], column].set(pages, mode="drop")
        return requests.replace(table=table, capacity=requests.capacity + new.sum(1) * page_size)


def _filled(outline: Any, leaves: Leaves) -> Any:
    return jax.tree.unflatten(jax.tree.structure(outline), leaves)
