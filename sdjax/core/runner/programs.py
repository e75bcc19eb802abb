"""The functions of `sdjax.spec`, grouped into the programs that the runner compiles.

Weights arrive as flat tuples of arrays: flattening a model on every call would cost milliseconds.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.cache.batch import NO_ROW, Runs, put_rows
from sdjax.cache.paged import KVCache, Paging
from sdjax.core.limits import Limits
from sdjax.core.runner.buckets import Shape
from sdjax.core.runner.rows import Rows
from sdjax.core.runner.step_io import (
    DraftSnapshot,
    StepInput,
    pack_report,
    pack_step,
    unpack_drafts,
    unpack_report,
    unpack_step,
)
from sdjax.models.adapters import Bank, attach, empty_bank, fill_slot
from sdjax.models.decoder import Decoder, SharedWeights
from sdjax.ops.linear import Matrix
from sdjax.sampling import LogitsProcessors
from sdjax.sampling.masks import Masks
from sdjax.spec import Accepted, Draft, Proposer, Requests, Step
from sdjax.spec.draft import Tree
from sdjax.spec.logprobs import LogprobBlock, committed_logprobs
from sdjax.spec.proposer import ProposerState
from sdjax.spec.proposers.given import unwrapped
from sdjax.spec.requests import DraftBudget
from sdjax.spec.row_format import RowFormat
from sdjax.spec.step import Assignment, accept, commit, make_batch, propose, score, step_logits

Leaves = tuple[Array, ...]
MASK_BLOCK = 32  # This many masks go to the device together.
WINDOW_PAGE_BLOCK = 256  # So do this many pages' twins.


class Activations(NamedTuple):
    """What the target computed for the last step's tokens. The arrays fit any step, so their readers compile once."""

    hidden: Array
    features: Array | None


class DeviceState(NamedTuple):
    """All that the engine holds on the device, beside weights."""

    cache: KVCache  # This is the target's. A drafter's is in its state.
    rows: Rows
    proposer: ProposerState
    activations: Activations
    masks: Masks  # Their `first` says that no request has any. A step with grammars replaces it.
    adapters: Bank


@dataclasses.dataclass(frozen=True)
class Programs:
    """A step is either `fused`, or `score`, `accept`, `observe`, `absorb` and `draft` in a row.

    Arguments named cache, rows, state and activations are donated wherever they are also returned.
    """

    target: Decoder  # Each model has a shape and a type in place of each weight.
    drafter: Any
    proposer: Proposer | None
    limits: Limits
    bonus: bool = True
    processed_logprobs: bool = False
    kv_dtype: np.dtype | None = None  # By default each model's cache has the type of its weights.

    @property
    def description(self) -> Any:
        """All that the programs depend on, with each model as its structure and the shapes of its weights."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"target": jax.tree.flatten(self.target), "drafter": jax.tree.flatten(self.drafter)}

    @property
    def row_format(self) -> RowFormat:
        limits, config = self.limits, self.target.config
        sizes = limits.max_model_len, limits.page_size, config.vocab_size
        return RowFormat(*sizes, self.proposer, limits.adapter_slots > 0, config.suppressed_tokens)

    @property
    def mask_words(self) -> int:
        return -(-self.target.config.vocab_size // 32)

    def allocate(self) -> DeviceState:
        limits = self.limits
        form = self.row_format
        rows = Rows.pack(form.unused(limits.rows, jnp).replace(processors=form.no_processors(limits.rows, jnp)))

        width = self.target.config.hidden_size
        hidden = jnp.zeros((limits.tokens, width), self.target.activation_dtype)
        features = None
        if self._feature_layers:
            features = jnp.zeros((limits.draft_prefill_tokens, len(self._feature_layers) * width), hidden.dtype)

        blocks = -(-limits.max_logits // MASK_BLOCK)
        bits = jnp.zeros((blocks * MASK_BLOCK, self.mask_words), jnp.uint32)
        masks = Masks(bits, jnp.full(limits.rows, -1, jnp.int32))
        adapters = empty_bank(self.target, limits.adapter_slots, limits.adapter_rank) if limits.adapter_slots else ()
        activations = Activations(hidden, features)
        return DeviceState(self.allocate_kv_cache(), rows, self._initial_state(), activations, masks, adapters)

    def allocate_kv_cache(self) -> KVCache:
        limits = self.limits
        paging = dataclasses.replace(
            self._paging,
            window_pages=limits.window_pages if limits.window else None,
            nodes=min(limits.rows * limits.drafter.nodes, limits.max_decode_tokens),
            saved_states=limits.saved_states,
        )
        return self.target.make_cache(paging)

    def put_adapter(self, adapters: Bank, slot: Array, single: Bank) -> Bank:
        return fill_slot(adapters, slot, single)

    def put_masks(self, bits: Array, block: Array, start: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(bits, block, start, 0)

    def put_drafts(self, rows: Rows, table: Array) -> Rows:
        requests = rows.unpack(self.row_format)
        drafts = unpack_drafts(table, self.limits.drafter.branches)
        index = jnp.where(drafts.count < 0, NO_ROW, requests.row)
        return Rows.pack(requests.replace(draft=put_rows(requests.draft, index, drafts)))

    def put_window_pages(self, window_table: Array, pairs: Array) -> Array:
        """Takes pages with their twins. The padding's pages are NO_ROW."""
        return window_table.at[pairs[:, 0]].set(pairs[:, 1], mode="drop")

    def copy_state(self, cache: KVCache, rows: Array) -> KVCache:
        return cache.copy_state(rows[0], rows[1])

    def admit(
        self, rows: Rows, state: ProposerState, new: Requests, absorbed: Array, new_scope: Array
    ) -> tuple[Rows, ProposerState]:
        """`new_scope` is NO_ROW if the request joins a scope that the drafter knows."""
        if self.proposer:
            state = self.proposer.begin_scope(state, self._initial_state(), new_scope)
            state = self.proposer.reset(state, new.row, absorbed)
        return rows.put(new.row, new), state

    def admit_processors(self, rows: Rows, row: Array, processors: LogitsProcessors) -> Rows:
        return rows._replace(processors=put_rows(rows.processors, row, processors))

    def fused(
        self,
        target: Leaves,
        drafter: Leaves,
        cache: KVCache,
        rows: Rows,
        state: ProposerState,
        hidden: Array,
        table: Array,
        adapters: Bank,
        *,
        shape: Shape,
    ) -> tuple[KVCache, Rows, ProposerState, Array, Array, Array | None]:
        """A whole decode step, on the scheduled rows alone, so that attention's grid is no larger than they.

        It also returns the hidden states for the logprobs program, the report, and the planner's forecast.
        """
        model = _filled(self.target, target)
        index = StepInput.unpack(table).scheduled[: shape.drafts]
        asked = StepInput.unpack(table.at[index].get(mode="clip"))
        requests = rows.take(index, self.row_format).with_filters(shape.filtered)
        if rows.processors is None:  # A proposer may still read them. XLA drops what nothing reads.
            requests = requests.replace(processors=self.row_format.no_processors(self.limits.rows, jnp))
        full_width = requests.draft
        if shape.is_paused:  # With drafts of no width, this is the very step of an engine without a drafter.
            requests = requests.replace(draft=Draft.empty(shape.drafts, 0, branches=False))

        requests = self._add_pages(requests, asked.new_pages)
        logits, new, cache, step = self._score(model, adapters, cache, requests, asked, shape.tokens, shape.logits)
        accepted = accept(logits, step, requests, self.bonus)
        cache, requests = commit(cache, requests, accepted, shape.logits)

        if shape.is_paused:
            requests = requests.replace(draft=full_width.replace(count=requests.draft.count))
            accepted = _widened(accepted, self.limits.drafter.nodes)
        forecast = None
        if self.proposer and (shape.absorbed or not shape.is_paused):
            max_drafts = 0 if shape.is_paused else shape.drafts
            assignment = Assignment(
                asked.drafts, asked.token_budget, not shape.is_paused, shape.absorbed > 0, max_drafts
            )
            weights = self._bind(drafter, model.shared)
            features = _first_features(new.features, shape.absorbed)
            requests = self._with_budget(requests, asked, shape.depth)
            step_results = accepted, features, logits, assignment
            requests, state = propose(self.proposer, weights, state, requests, *step_results, cache=cache)
            if max_drafts and shape.depth is not None:
                forecast = self.proposer.planner_forecast(state)

        if rows.processors is None:
            requests = requests.replace(processors=None)
        report = pack_report(accepted)
        report = put_rows(jnp.zeros((self.limits.rows, report.shape[1]), report.dtype), index, report)
        return cache, rows.put(index, requests), state, hidden.at[: shape.tokens].set(new.hidden), report, forecast

    def score(
        self,
        target: Leaves,
        cache: KVCache,
        rows: Rows,
        activations: Activations,
        table: Array,
        adapters: Bank,
        *,
        size: int,
    ) -> tuple[KVCache, Rows, Activations, Array, Array]:
        """Also returns the step, and the table, which is now on the device.

        The logits are left to `accept`, whose size is that of the roots and nodes alone. XLA drops them here.
        """
        asked = StepInput.unpack(table)
        requests = self._add_pages(rows.unpack(self.row_format), asked.new_pages)
        _, new, cache, step = self._score(_filled(self.target, target), adapters, cache, requests, asked, size, 1)
        activations = jax.tree.map(lambda whole, part: whole.at[:size].set(part), activations, new)
        return cache, Rows.pack(requests), activations, pack_step(step), table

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
    ) -> tuple[KVCache | None, Rows, Array, Array | None]:
        """Each array costs host time, so it gets the cache, and returns the logits, only where they are needed."""
        requests = rows.unpack(self.row_format)
        scored = unpack_step(step)
        logits = step_logits(head, hidden, scored, size)
        if filtered:
            runs = Runs.of(scored.num_logits, size)
            logits = masks.apply(logits, runs.row, runs.index)
        accepted = accept(logits, scored, requests.with_filters(filtered), self.bonus)
        cache, requests = commit(cache, requests, accepted, size)
        return cache, Rows.pack(requests), pack_report(accepted), logits if self.limits.drafter.observes else None

    def observe(
        self, state: ProposerState, rows: Rows, report: Array, table: Array, logits: Array, *, size: int
    ) -> ProposerState:
        assert self.proposer
        asked = StepInput.unpack(table)
        assignment = Assignment(asked.drafts, asked.token_budget, observes=True)
        requests = rows.unpack(self.row_format)
        _, state = propose(self.proposer, None, state, requests, unpack_report(report), None, logits[:size], assignment)
        return state

    def absorb(
        self,
        drafter: Leaves,
        shared: SharedWeights,
        state: ProposerState,
        rows: Rows,
        report: Array,
        table: Array,
        features: Array | None,
        *,
        size: int,
    ) -> ProposerState:
        assert self.proposer
        asked = StepInput.unpack(table)
        assignment = Assignment(asked.drafts, asked.token_budget, absorbs=True)
        weights = self._bind(drafter, shared)
        requests = rows.unpack(self.row_format)
        features = _first_features(features, size)
        _, state = propose(self.proposer, weights, state, requests, unpack_report(report), features, None, assignment)
        return state

    def draft(
        self,
        drafter: Leaves,
        shared: SharedWeights,
        state: ProposerState,
        rows: Rows,
        report: Array,
        table: Array,
        cache: KVCache | None,
        *,
        size: int,
        filtered: bool,
        depth: int | None,
    ) -> tuple[Rows, ProposerState, Array | None]:
        """Also returns the forecast for the planner, if there is one."""
        assert self.proposer
        asked = StepInput.unpack(table)
        assignment = Assignment(asked.drafts, asked.token_budget, max_drafts=size)
        weights = self._bind(drafter, shared)
        requests = self._with_budget(rows.unpack(self.row_format).with_filters(filtered), asked, depth)
        accepted = unpack_report(report)
        requests, state = propose(self.proposer, weights, state, requests, accepted, None, None, assignment, cache)
        return Rows.pack(requests), state, None if depth is None else self.proposer.planner_forecast(state)

    def forget(self, state: ProposerState) -> ProposerState:
        return self.proposer.forget(state) if self.proposer else state

    def snapshot(self, state: ProposerState, rows: Rows) -> DraftSnapshot:
        """Copies the drafts, which the next step overwrites."""
        assert self.proposer
        requests = rows.unpack(self.row_format)
        draft = requests.draft
        parents = Tree.of(draft).parents[:, 1:] - 1
        odds = self.proposer.odds_by_source(state, requests)
        return DraftSnapshot(*map(jnp.copy, (draft.count, draft.tokens, parents, draft.probs, odds)))

    def logprobs(
        self,
        head: Matrix,
        rows: Rows,
        report: Array,
        table: Array,
        hidden: Array,
        masks: Masks,
        skip: Array,
        *,
        size: int,
        top: int,
    ) -> LogprobBlock:
        requests = rows.unpack(self.row_format)
        asked = StepInput.unpack(table)
        wanted = asked.prompt_logprobs, asked.output_logprobs
        return committed_logprobs(
            head, hidden, requests, unpack_report(report), *wanted, skip, size, top, self.processed_logprobs, masks
        )

    @property
    def _feature_layers(self) -> tuple[int, ...]:
        return self.proposer.feature_layers if self.proposer else ()

    @property
    def _paging(self) -> Paging:
        limits = self.limits
        return Paging(limits.rows, limits.num_pages, limits.page_size, kv_dtype=self.kv_dtype, scopes=limits.scopes)

    def _initial_state(self) -> ProposerState:
        if self.proposer is None:
            return ()
        weights = jax.eval_shape(self.proposer.bind, unwrapped(self.drafter), *self.target.shared)
        return self.proposer.init(weights, self._paging)

    def _bind(self, drafter: Leaves, shared: SharedWeights) -> Any:
        assert self.proposer
        return self.proposer.bind(unwrapped(_filled(self.drafter, drafter)), *shared)

    def _score(
        self,
        model: Decoder,
        adapters: Bank,
        cache: KVCache,
        requests: Requests,
        asked: StepInput,
        size: int,
        max_logits: int,
    ) -> tuple[Array, Activations, KVCache, Step]:
        """Asks for the final hidden states as one more feature, after the proposer's."""
        batch = make_batch(requests, size, asked.tokens)
        if requests.adapter is not None:
            attach(model, adapters, requests.adapter[batch.tokens.runs.row])
        layers = (*self._feature_layers, model.config.num_layers)
        logits, features, cache = score(model, cache, batch, layers, max_logits)
        width = model.config.hidden_size
        new = Activations(features[:, -width:], features[:, :-width] if self._feature_layers else None)
        return logits, new, cache, batch.step

    def _with_budget(self, requests: Requests, asked: StepInput, depth: int | None) -> Requests:
        if depth is None:
            return requests
        use_draft_model = put_rows(jnp.zeros(self.limits.rows, bool), requests.row, asked.use_draft_model)
        return requests.replace(budget=DraftBudget(use_draft_model, asked.p_min[0], depth))

    def _add_pages(self, requests: Requests, pages: Array) -> Requests:
        page_size = self.limits.page_size
        is_new = pages >= 0
        columns = requests.capacity[:, None] // page_size + jnp.arange(pages.shape[1])[None, :]
        row = jnp.arange(requests.num_rows)[:, None]
        table = requests.table.at[row, jnp.where(is_new, columns, NO_ROW)].set(pages, mode="drop")
        return requests.replace(table=table, capacity=requests.capacity + is_new.sum(1) * page_size)


def _first_features(features: Array | None, size: int) -> Array:
    """Their number tells a proposer how many tokens it can absorb, even if they have no width."""
    return jnp.zeros((size, 0)) if features is None else features[:size]


def _widened(accepted: Accepted, nodes: int) -> Accepted:
    padding = ((0, 0), (0, nodes))
    return accepted.replace(tokens=jnp.pad(accepted.tokens, padding), path=jnp.pad(accepted.path, padding))


def _filled(abstract: Any, leaves: Leaves) -> Any:
    return jax.tree.unflatten(jax.tree.structure(abstract), leaves)
