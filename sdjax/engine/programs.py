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
from sdjax.engine.rows import Rows
from sdjax.engine.wire import Orders, Snapshot, pack_report, pack_step, unpack_report, unpack_step
from sdjax.models.decoder import Decoder, Lent
from sdjax.ops.linear import Matrix
from sdjax.sampling import Rules
from sdjax.sampling.masks import Masks
from sdjax.spec import Accepted, Draft, News, Proposer, Requests, Step, accept, commit, make_batch, proposing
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
    """Arguments named cache, rows, state and activations are donated wherever they are also returned."""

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

    def allocate(self) -> tuple[KVCache, Rows, Any, Activations, Masks]:
        limits, form, width = self.limits, self.row_format, self.target.config.hidden_size
        paging, layers = Paging(limits.rows, limits.num_pages, limits.page_size), len(self._feature_layers)
        hidden = jnp.zeros((limits.tokens, width), self.target.activation_dtype)
        features = jnp.zeros((limits.absorb_tokens, layers * width), hidden.dtype) if layers else None
        rows = Rows.pack(form.unused(limits.rows, jnp).replace(rules=form.no_rules(limits.rows, jnp)))
        state = ()
        if self.proposer:
            state = self.proposer.init(jax.eval_shape(self.proposer.bind, self.drafter, *self.target.lent), paging)
        blocks = -(-limits.max_logits // MASK_BLOCK)
        masks = Masks(
            jnp.zeros((blocks * MASK_BLOCK, self.mask_words), jnp.uint32), jnp.full(limits.rows, -1, jnp.int32)
        )
        return self.target.make_cache(paging), rows, state, Activations(hidden, features), masks

    def put_masks(self, bits: Array, block: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(bits, block, start, 0)

    def admit(self, rows: Rows, state: Any, new: Requests, absorbed: Array) -> tuple[Rows, Any]:
        return rows.put(new.row, new), self.proposer.reset(state, new.row, absorbed) if self.proposer else state

    def admit_rules(self, rows: Rows, row: Array, rules: Rules) -> Rows:
        return rows._replace(rules=put_rows(rows.rules, row, rules))

    def score(
        self, target: Leaves, cache: KVCache, rows: Rows, activations: Activations, orders: Array, *, size: int
    ) -> tuple[KVCache, Rows, Activations, Array, Array]:
        """Also returns the step, and the orders, which are now on the device."""
        model, requests = _filled(self.target, target), rows.unpack(self.row_format)
        cache, requests, new, step = self._score(model, cache, requests, Orders.unpack(orders), size)
        activations = jax.tree.map(lambda whole, part: whole.at[:size].set(part), activations, new)
        return cache, Rows.pack(requests), activations, pack_step(step), orders

    def accept(
        self,
        head: Matrix,
        cache: Any,
        rows: Rows,
        step: Array,
        hidden: Array,
        masks: Masks,
        *,
        size: int,
        filtered: bool,
    ) -> tuple[Any, Rows, Array, Array | None]:
        """Only trees need the cache, and only a proposer that observes gets the logits. Each array costs host time."""
        requests, scored = rows.unpack(self.row_format), unpack_step(step)
        logits = step_logits(head, hidden, scored, size)
        if filtered:
            runs = Runs.of(scored.num_logits, size)
            logits = masks.apply(logits, runs.row, runs.index)
        accepted = accept(logits, scored, requests.with_filters(filtered), self.bonus)
        cache, requests = commit(cache, requests, accepted, size)
        return cache, Rows.pack(requests), pack_report(accepted), logits if self.limits.observes else None

    def observe(self, state: Any, rows: Rows, report: Array, orders: Array, logits: Array, *, size: int) -> Any:
        requests = rows.unpack(self.row_format)
        return self._observe(state, requests, unpack_report(report), Orders.unpack(orders), logits[:size])

    def forget(self, state: Any) -> Any:
        return self.proposer.forget(state) if self.proposer else state

    def snapshot(self, state: Any, rows: Rows) -> Snapshot:
        """A copy of the drafts, which the next step overwrites."""
        assert self.proposer
        requests = rows.unpack(self.row_format)
        draft, odds = requests.draft, odds_by_source(self.proposer, state, requests)
        fields = draft.count, draft.tokens, Tree.of(draft).parents[:, 1:] - 1, draft.probs, odds
        return Snapshot(*map(jnp.copy, fields))

    def logprobs(
        self,
        head: Matrix,
        rows: Rows,
        report: Array,
        orders: Array,
        hidden: Array,
        masks: Masks,
        skip: Array,
        *,
        size: int,
        top: int,
    ) -> LogprobBlock:
        requests, accepted, asked = rows.unpack(self.row_format), unpack_report(report), Orders.unpack(orders)
        wanted, processed = (asked.prompt_logprobs, asked.output_logprobs), self.processed_logprobs
        return committed_logprobs(head, hidden, requests, accepted, *wanted, skip, size, top, processed, masks)

    def absorb(
        self,
        drafter: Leaves,
        lent: Lent,
        state: Any,
        rows: Rows,
        report: Array,
        orders: Array,
        features: Array | None,
        *,
        size: int,
    ) -> Any:
        assert self.proposer
        news = _news(unpack_report(report), features, Orders.unpack(orders), size)
        return proposing.absorb(self.proposer, self._bind(drafter, lent), state, rows.unpack(self.row_format), news)

    def draft(
        self,
        drafter: Leaves,
        lent: Lent,
        state: Any,
        rows: Rows,
        orders: Array,
        *,
        size: int,
        filtered: bool,
        depth: int | None,
    ) -> tuple[Rows, Any, Array | None]:
        """Also returns the forecast for the planner, if there is one."""
        requests = rows.unpack(self.row_format).with_filters(filtered)
        requests, state = self._draft(self._bind(drafter, lent), state, requests, Orders.unpack(orders), size, depth)
        return Rows.pack(requests), state, None if depth is None else state.forecast

    def joined(
        self,
        target: Leaves,
        drafter: Leaves,
        cache: KVCache,
        rows: Rows,
        state: Any,
        hidden: Array,
        orders: Array,
        *,
        shape: Shape,
    ) -> tuple[KVCache, Rows, Any, Array, Array, Array | None]:
        """A whole decode step, on the scheduled rows alone, so that attention's grid is no larger than they.

        The hidden states are kept for the logprobs program.
        """
        model, index = _filled(self.target, target), Orders.unpack(orders).scheduled[: shape.drafts]
        requests = rows.take(index, self.row_format).with_filters(shape.filtered)
        if rows.rules is None:  # A proposer may still read them. XLA drops what nothing reads.
            requests = requests.replace(rules=self.row_format.no_rules(self.limits.rows, jnp))
        asked, earlier_draft = Orders.unpack(orders.at[index].get(mode="clip")), requests.draft
        if shape.rests:
            requests = requests.replace(draft=Draft.empty(shape.drafts, 0, branches=False))

        cache, requests, new, step = self._score(model, cache, requests, asked, shape.tokens)
        logits = step_logits(model.head, new.hidden, step, shape.logits)
        accepted = accept(logits, step, requests, self.bonus)
        cache, requests = commit(cache, requests, accepted, shape.logits)
        if shape.rests:
            requests = requests.replace(draft=earlier_draft.replace(count=requests.draft.count))
            padding = ((0, 0), (0, self.limits.nodes))
            accepted = accepted.replace(tokens=jnp.pad(accepted.tokens, padding), path=jnp.pad(accepted.path, padding))

        forecast, drafts = None, self.proposer is not None and not shape.rests
        if drafts and self.limits.observes:
            state = self._observe(state, requests, accepted, asked, logits)
        if self.proposer and shape.absorbed:
            news = _news(accepted, new.features, asked, shape.absorbed)
            state = proposing.absorb(self.proposer, self._bind(drafter, model.lent), state, requests, news)
        if drafts:
            weights = self._bind(drafter, model.lent)
            requests, state = self._draft(weights, state, requests, asked, shape.drafts, shape.depth)
            forecast = None if shape.depth is None else state.forecast

        if rows.rules is None:
            requests = requests.replace(rules=None)
        report = pack_report(accepted)
        report = put_rows(jnp.zeros((self.limits.rows, report.shape[1]), report.dtype), index, report)
        return cache, rows.put(index, requests), state, hidden.at[: shape.tokens].set(new.hidden), report, forecast

    @property
    def _feature_layers(self) -> tuple[int, ...]:
        return self.proposer.feature_layers if self.proposer else ()

    def _bind(self, drafter: Leaves, lent: Lent) -> Any:
        assert self.proposer
        return self.proposer.bind(_filled(self.drafter, drafter), *lent)

    def _score(
        self, model: Decoder, cache: KVCache, requests: Requests, asked: Orders, size: int
    ) -> tuple[KVCache, Requests, Activations, Step]:
        requests = self._add_pages(requests, asked.new_pages)
        batch = make_batch(requests, size, asked.tokens)
        hidden, features, cache = model.extend(cache, batch.tokens, self._feature_layers)
        return cache, requests, Activations(hidden, features if self._feature_layers else None), batch.step

    def _observe(self, state: Any, requests: Requests, accepted: Accepted, asked: Orders, logits: Array) -> Any:
        """A request that is not drafted for leaves no trace."""
        assert self.proposer
        accepted = accepted.replace(count=jnp.where(asked.drafts, accepted.count, 0))
        return self.proposer.observe(state, requests, accepted, logits)

    def _draft(
        self, weights: Any, state: Any, requests: Requests, asked: Orders, size: int, depth: int | None
    ) -> tuple[Requests, Any]:
        assert self.proposer
        if depth is not None:
            deep = put_rows(jnp.zeros(self.limits.rows, bool), requests.row, asked.deep)
            requests = requests.replace(effort=Effort(deep, asked.floor[0], depth))
        return proposing.draft_next(self.proposer, weights, state, requests, asked.drafts, size)

    def _add_pages(self, requests: Requests, pages: Array) -> Requests:
        page_size, new = self.limits.page_size, pages >= 0
        column = jnp.where(new, requests.capacity[:, None] // page_size + jnp.arange(pages.shape[1])[None, :], NO_ROW)
        table = requests.table.at[jnp.arange(requests.num_rows)[:, None], column].set(pages, mode="drop")
        return requests.replace(table=table, capacity=requests.capacity + new.sum(1) * page_size)


def _news(accepted: Accepted, features: Array | None, asked: Orders, size: int) -> News:
    return News(accepted, jnp.zeros((size, 0)) if features is None else features[:size], asked.allowance)


def _filled(outline: Any, leaves: Leaves) -> Any:
    return jax.tree.unflatten(jax.tree.structure(outline), leaves)
