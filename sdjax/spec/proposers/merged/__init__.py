"""Several proposers as one: their drafts are merged, and ranked by calibrated chances that the planner also reads."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from sdjax.cache.batch import put_rows
from sdjax.cache.paged import Paging
from sdjax.ops.linear import Matrix
from sdjax.spec.batch import Accepted
from sdjax.spec.draft import MAX_NODES, Draft, Tree
from sdjax.spec.proposer import News, Proposer, absorb, draft_for, observe
from sdjax.spec.proposers.merged import trees
from sdjax.spec.proposers.merged.calibration import Calibration, Evidence
from sdjax.spec.requests import Requests


class State(struct.PyTreeNode):
    sources: tuple[Any, ...]
    calibration: Calibration
    evidence: Evidence
    # A row holds the planner's `Forecast`, with its fields side by side, so that the host reads one array.
    forecast: Float[Array, "rows 3*forecast_nodes+2"]


@dataclasses.dataclass(frozen=True)
class Merged(Proposer):
    """Drafts the likeliest nodes of several proposers, as in `Merged.of([Suffix(8), DraftModel(4)], nodes=15)`.

    At most one source is a draft model. It gets the weights, and the planner may pause it while the others draft.
    """

    sources: tuple[Proposer, ...] = ()
    tree_nodes: int = MAX_NODES

    @classmethod
    def of(cls, sources: Sequence[Proposer], nodes: int | None = None, max_length: int | None = None) -> "Merged":
        """Merges one to six `sources` into trees of at most `nodes`, which do not reach past `max_length`."""
        if not 1 <= len(sources) <= 6 or sum(source.absorbs for source in sources) > 1:
            raise ValueError("Merged takes one to six proposers, of which at most one absorbs")
        if any(source.distribution_size for source in sources):
            raise ValueError("drafts for the standard rejection sampler cannot be merged")
        nodes = min(nodes or MAX_NODES, sum(source.nodes for source in sources))
        depth = min(nodes, max(source.depth for source in sources))
        return cls(depth, tuple(sources), nodes, max_length=max_length)

    @property
    def branches(self) -> bool:
        return len(self.sources) > 1 or self.sources[0].branches

    @property
    def nodes(self) -> int:
        return self.tree_nodes

    @property
    def _forecast_nodes(self) -> int:
        """How many nodes a forecast describes, of which the first are the draft's.

        To tell what a draft model adds, the planner also needs the other sources' nodes that it has ruled out.
        """
        return max(self.nodes, sum(source.nodes for source in self.sources)) if self.absorbs else self.nodes

    @property
    def scratch(self) -> int:
        return max(source.scratch for source in self.sources)

    @property
    def draft_model(self) -> Proposer | None:
        return next((source for source in self.sources if source.absorbs), None)

    @property
    def absorbs(self) -> bool:
        return self.draft_model is not None

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return self.draft_model.feature_layers if self.draft_model else ()

    @property
    def reads_cache(self) -> bool:
        return any(source.reads_cache for source in self.sources)

    @property
    def logits_per_request(self) -> int:
        return self.draft_model.logits_per_request if self.draft_model else 1

    @property
    def source_proposers(self) -> tuple[Proposer, ...]:
        return self.sources

    def odds_by_source(self, state: State, requests: Requests) -> Float[Array, "rows nodes sources"]:
        if len(self.sources) == 1:
            return super().odds_by_source(state, requests)
        path, odds = requests.rows_of((state.evidence.path, state.evidence.odds))
        same = trees.pool([requests.draft]).path[:, :, None] == path[:, None, :]
        return jnp.where(same[..., None], odds[:, None], 0).sum(2)

    def planner_forecast(self, state: State) -> Array:
        return state.forecast

    def bind(self, weights: Any, embedding: Matrix, head: Matrix) -> tuple[Any, ...]:
        owners = [self.draft_model] if self.draft_model else self.sources
        return tuple(source.bind(weights if source in owners else None, embedding, head) for source in self.sources)

    def init(self, weights: Any, paging: Paging) -> State:
        sources = tuple(source.init(own, paging) for source, own in zip(self.sources, weights, strict=True))
        calibration = Calibration.neutral(len(sources), 2 * paging.scopes)
        paths = jnp.zeros((paging.rows, sum(source.nodes for source in self.sources)), jnp.uint32)
        odds = jnp.zeros((*paths.shape, len(sources)))
        evidence = Evidence(jnp.full(paging.rows, -1, jnp.int32), paths, jnp.zeros_like(paths), odds)
        return State(sources, calibration, evidence, forecast=jnp.zeros((paging.rows, 3 * self._forecast_nodes + 2)))

    def reset(self, state: State, row: Array, cached: Array) -> State:
        evidence = state.evidence.replace(start=state.evidence.start.at[row].set(-1, mode="drop"))
        return self._each(state.replace(evidence=evidence), lambda source, own: source.reset(own, row, cached))

    def begin_scope(self, state: State, initial: State, scope: Array) -> State:
        parts = zip(self.sources, state.sources, initial.sources, strict=True)
        sources = tuple(source.begin_scope(own, first, scope) for source, own, first in parts)
        groups = jnp.arange(len(state.calibration.values))
        return state.replace(sources=sources, calibration=state.calibration.without(groups // 2 == scope))

    def forget(self, state: State) -> State:
        return self._each(state, lambda source, own: source.forget(own))

    def absorb(self, weights: Any, state: State, requests: Requests, news: News) -> State:
        def take_in(source: Proposer, own: Any) -> Any:
            return absorb(source, weights[self.sources.index(source)], own, requests, news)

        return self._each(state, take_in)

    def observe(self, state: State, requests: Requests, accepted: Accepted, logits: Array) -> State:
        evidence = requests.rows_of(state.evidence)
        count = jnp.where(evidence.start == accepted.step.start, accepted.count, 0)  # It may predate a pause.
        calibration = state.calibration.learn(evidence, _groups(requests), accepted.tokens, count)
        state = self._each(state, lambda source, own: observe(source, own, requests, accepted, logits))
        return state.replace(calibration=calibration)

    def propose(self, weights: Any, state: State, requests: Requests) -> tuple[Draft, State]:
        parts = zip(self.sources, weights, state.sources, strict=True)
        drafts, states = zip(*(_draft(*part, requests) for part in parts), strict=True)
        nodes = trees.pool(drafts)
        evidence = Evidence(requests.computed, nodes.path, nodes.parent, nodes.odds)
        odds = state.calibration.odds(evidence, _groups(requests))
        ranked, chances, place = trees.best(nodes, odds, self._forecast_nodes)
        draft = jax.tree.map(lambda field: field[:, : self.nodes], ranked.replace(count=None))
        draft = draft.replace(count=jnp.minimum(ranked.count, self.nodes))

        forecast = self._forecast(drafts, nodes, chances, place)
        evidence, forecast = put_rows((state.evidence, state.forecast), requests.row, (evidence, forecast))
        draft = draft if self.branches else draft.replace(parents=None)
        return draft, State(states, state.calibration, evidence, forecast)

    def _forecast(self, drafts: Sequence[Draft], nodes: trees.Pool, chances: Array, place: Array) -> Array:
        """Describes these nodes for the planner, and what the draft model has added to them."""
        model_free_odds = jnp.zeros(nodes.path.shape)
        model_levels = jnp.zeros(len(place), jnp.int32)
        model_guess = jnp.full(len(place), -1)
        for index, source in enumerate(self.sources):
            if source.absorbs:
                model_levels += _depth(drafts[index])
                model_guess = jnp.where(drafts[index].count > 0, drafts[index].tokens[:, 0], -1)
            else:
                model_free_odds += nodes.odds[:, :, index]
        levels_needed = jnp.take_along_axis(jnp.where(model_free_odds > 0, 0, nodes.ancestry.sum(2)), place, 1)
        model_free_chances = chances
        if self.absorbs and len(self.sources) > 1:
            logprobs = trees.path_logprobs(nodes, trees.normalize(model_free_odds, nodes.parent))
            model_free_chances = jnp.exp(jnp.take_along_axis(logprobs, place, 1))
        return jnp.column_stack([chances, levels_needed, model_free_chances, model_guess, model_levels])

    def _each(self, state: State, change: Any) -> State:
        return state.replace(sources=tuple(map(change, self.sources, state.sources)))


def _groups(requests: Requests) -> Array:
    """Returns each request's group in the calibration. A scope has one for greedy requests, and one for the others."""
    return 2 * requests.scope + (requests.sampling.temperature > 0)


def _draft(source: Proposer, weights: Any, state: Any, requests: Requests) -> tuple[Draft, Any]:
    """Returns one source's drafts, which are empty where the planner's budget leaves it out, and its new state."""
    rows, budget = requests.num_rows, requests.budget
    empty = Draft.empty(rows, source.nodes, source.branches)
    wanted = ~requests.done
    if not source.absorbs:
        requests = requests.replace(budget=None)
    elif budget and not budget.depth:
        return empty, state
    elif budget:
        wanted &= requests.rows_of(budget.use_draft_model)
    draft, state, index = draft_for(source, weights, state, requests, wanted, rows)
    return put_rows(empty, index, draft), state


def _depth(draft: Draft) -> Array:
    present = jnp.arange(draft.tokens.shape[1] + 1)[None, :] <= draft.count[:, None]
    return jnp.where(present, Tree.of(draft).depths, 0).max(1)
