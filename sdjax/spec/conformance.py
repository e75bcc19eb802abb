"""Checks that a proposer keeps the rules on which the engine relies.

The engine gives the right text whatever is drafted, so a proposer's faults would otherwise show only as lost speed.
Each request is decoded alone, and again in circumstances that must not change its drafts.
"""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from sdjax.cache.batch import NO_ROW
from sdjax.cache.paged import KVCache, Paging
from sdjax.config import Name
from sdjax.host_proposer import HostProposer
from sdjax.models import Decoder, load_model
from sdjax.outputs import SpecStats
from sdjax.sampling_params import SamplingParams
from sdjax.spec.batch import Accepted
from sdjax.spec.by_hand import first_rows
from sdjax.spec.draft import MAX_NODES, Draft
from sdjax.spec.proposer import TRACING_HINT, Proposer, check_settings
from sdjax.spec.requests import Requests
from sdjax.spec.step import Assignment, accept, commit, make_batch, propose, score

_ROWS = 6
_NEIGHBOUR = 2  # the row of a request that shares the batch
_FEW = 2  # tokens of its prompt, and of its share of a step
_WIDTH = 1024  # of `requests.tokens`, as far as the target's context allows; in the engine it is max_model_len + 1
_MOST = MAX_NODES + 1  # of the request's tokens in a step
_CHUNK = 5
_STEP = "observe, absorb or propose"


class ConformanceError(ValueError):
    """A proposer broke a rule. The message names it."""


class _Run(NamedTuple):
    drafts: dict[int, Draft]  # the request's own nodes, by its length
    state: Any
    stats: SpecStats


def check_proposer(
    proposer: Proposer,
    model: Decoder | Name,
    prompts: Sequence[Sequence[int]] | None = None,
    weights: Any = None,
    max_tokens: int = 24,
) -> SpecStats:
    """Decodes with a proposer, greedily and at temperature 1, and checks that it keeps the protocol.

        stats = check_proposer(Ngram(4, shortest=2), "HuggingFaceTB/SmolLM2-135M-Instruct")

    Args:
        proposer: What is checked.
        model: The target: a hub id, a folder or a float32 `Decoder`.
        prompts: Each prompt's token ids. By default there are two, which repeat themselves.
        weights: Those that the proposer's functions get, as `load_drafter` returns them.
        max_tokens: The length of each output.

    Returns:
        How its drafts fared.

    Raises:
        ConformanceError: It broke a rule, which the message names.
    """
    if isinstance(proposer, HostProposer):
        raise ValueError(
            "a HostProposer needs no such check, since each draft is checked as it comes; use bench.replay"
        )
    if not isinstance(proposer, Proposer):
        raise ConformanceError(f"a proposer is an instance of a subclass of sdjax.spec.Proposer, not {proposer!r}")
    target = load_model(model, dtype="float32") if isinstance(model, str | os.PathLike) else model
    if not isinstance(target, Decoder):
        raise ValueError(f"model must be a hub id, a folder or what load_model returns, not {type(model).__name__}")
    try:
        check_settings(proposer, target.config)
    except ValueError as error:
        raise ConformanceError(str(error)) from None
    random = np.random.default_rng(0)
    if prompts is None:
        prompts = [random.integers(target.config.vocab_size, size=period).tolist() * 4 for period in (7, 3)]
    if not len(prompts):
        raise ValueError("give at least one prompt, as a list of token ids")
    checker = _Checker(proposer, target, weights, prompts, max_tokens)
    runs = [checker.check(prompt, temperature, random) for temperature in (0, 1) for prompt in prompts]
    stats = sum(runs, SpecStats())
    if not stats.num_drafts:
        raise ConformanceError(f"{checker.name} never drafted, so nothing was checked; give prompts on which it does")
    return stats


class _Checker:
    """Decodes with one proposer, through programs that all its runs share."""

    def __init__(
        self, proposer: Proposer, target: Decoder, weights: Any, prompts: Sequence[Sequence[int]], max_tokens: int
    ) -> None:
        self.proposer, self.target, self.max_tokens = proposer, target, max_tokens
        self.name = type(proposer).__name__
        self.weights = self._call("bind", jax.jit(proposer.bind), None, *target.shared) if weights is None else weights
        self.longest = max([[0] * _FEW, *prompts], key=np.size)
        self.verify, self.propose = jax.jit(self._verify), jax.jit(self._propose)
        self.reset, self.begin_scope = jax.jit(proposer.reset), jax.jit(proposer.begin_scope)
        # Which of the state's arrays have a row for each request.
        few, many = (jax.eval_shape(functools.partial(self._init, Paging(rows, 1))) for rows in (_ROWS, _ROWS + 1))
        self.by_row = jax.tree.map(lambda a, b: (a.shape[:1], b.shape[:1]) == ((_ROWS,), (_ROWS + 1,)), few, many)

    def check(self, prompt: Sequence[int], temperature: float, random: np.random.Generator) -> SpecStats:
        """Decodes one prompt alone, and compares its drafts with those of each variation. Returns how they fared."""
        other = random.integers(self.target.config.vocab_size, size=np.size(self.longest)).tolist()
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=self.max_tokens)
        # A padding row is a copy of the last row, and row 1 makes every run's arrays equally wide.
        alone = self._rows([prompt, other] + [prompt] * (_ROWS - 2), params)
        crowded = self._rows([other, other, other[:_FEW], prompt, other, other], params)
        paging = Paging(_ROWS, 2 * alone.table.shape[1], scopes=2)
        cache = self.target.make_cache(paging)
        fresh = self._init(paging)
        self._check_other_sizes(cache, alone, fresh)
        expected = self._decode(cache, alone, fresh, [0])
        variations = self._variations(cache, alone, crowded, fresh, random)
        if self.proposer.observes and not temperature:
            variations = itertools.chain(variations, self._in_other_scopes(cache, alone, fresh, expected.state))
        for fault, run in variations:
            for length in sorted(expected.drafts.keys() | run.drafts.keys()):
                if not _same(usual := expected.drafts.get(length), changed := run.drafts.get(length)):
                    before, after = ([] if one is None else one.tokens.tolist() for one in (usual, changed))
                    change = f"{before} became {after}" if before != after else "their parents or probs differ"
                    raise ConformanceError(f"{self.name}'s drafts depend on {fault} (at length {length}, {change})")
        return expected.stats

    def _variations(
        self, cache: KVCache, alone: Requests, crowded: Requests, fresh: Any, random: np.random.Generator
    ) -> Iterator[tuple[str, _Run]]:
        """Yields runs that must draft the same, each with what the drafts depend on if they differ."""
        junk = random.integers(self.target.config.vocab_size, size=alone.tokens.shape, dtype=np.int32)
        soiled = jnp.where(jnp.arange(junk.shape[1])[None, :] < alone.length[:, None], alone.tokens, junk)
        fault = "tokens past `requests.length`, which mean nothing"
        yield fault, self._decode(cache, alone.replace(tokens=soiled), fresh, [0])
        fault = (
            "a request's row or its neighbours; index the state by `requests.row` and the logits by "
            "`accepted.step.scored`, and learn nothing from a row whose count or token budget is 0"
        )
        yield fault, self._decode(cache, crowded, fresh, [_NEIGHBOUR, 3])
        fault = "how a prompt is split over steps; `absorb` gets it in chunks"
        yield fault, self._decode(cache, alone, fresh, [0], _CHUNK)
        # What it has learned for all requests may last, so only the rows' part of the used state is kept.
        used = self._decode(cache, crowded, fresh, [0]).state
        used = jax.tree.map(lambda by_row, old, new: old if by_row else new, self.by_row, used, fresh)
        yield "the request that had the row before; clear it in `reset`", self._decode(cache, alone, used, [0])

    def _in_other_scopes(self, cache: KVCache, alone: Requests, fresh: Any, used: Any) -> Iterator[tuple[str, _Run]]:
        """As `_variations`, from a `used` state that has learned this very request's text in scope 0."""
        renewed = self._call("begin_scope", self.begin_scope, used, fresh, jnp.int32(0))
        self._check_kept("begin_scope", used, renewed)
        yield "its scope's last holder; clear that in `begin_scope`", self._decode(cache, alone, renewed, [0])
        if self.proposer.keeps_scopes_apart:
            fault = "the text of another scope; keep what is learned by `requests.scope`"
            yield fault, self._decode(cache, alone.replace(scope=alone.scope + 1), used, [0])

    def _rows(self, prompts: list[Sequence[int]], params: SamplingParams) -> Requests:
        """Returns the prompts' rows. Only the neighbour runs beside another, so all others share the first's pages."""
        config = self.target.config
        requests = first_rows(config, prompts, params, self.proposer, Paging.page_size)
        missing = max(0, min(_WIDTH, config.max_length + 1) - requests.tokens.shape[1])
        table = requests.table[(np.arange(_ROWS) == _NEIGHBOUR).astype(int)]
        return requests.replace(table=table, tokens=jnp.pad(requests.tokens, ((0, 0), (0, missing))))

    def _init(self, paging: Paging) -> Any:
        abstract = jax.eval_shape(lambda weights: weights, self.weights)
        init = jax.jit(lambda: self.proposer.init(abstract, paging))
        state = self._call("init, given only its weights' shapes,", init)
        self._check_kept("forget", state, self._call("forget", jax.eval_shape, self.proposer.forget, state))
        return state

    def _check_other_sizes(self, cache: KVCache, requests: Requests, state: Any) -> None:
        """Traces the proposer for other numbers of rows, as the engine does."""
        for size in (1, 4):
            rows, counts = requests.take(jnp.arange(size)), jnp.ones(size, int)
            _, rows, *news = jax.eval_shape(self.verify, self.target, cache, rows, counts)
            self._call(_STEP, jax.eval_shape, self.propose, self.weights, state, rows, counts > 0, *news)

    def _decode(self, cache: KVCache, requests: Requests, state: Any, live: list[int], chunk: int = _MOST) -> _Run:
        """Follows the request in the last of the `live` rows. As in the engine, places are not rows."""
        before = state
        place = len(live) - 1
        rows = requests.take(jnp.array([*live, NO_ROW, NO_ROW][:3]))
        for row in reversed(live):
            state = self._call("reset", self.reset, state, jnp.array([row]), jnp.zeros(1, jnp.int32))
        self._check_kept("reset", before, state)
        drafts, stats = {}, SpecStats()
        own = np.arange(rows.num_rows) == place
        while not rows.done[place]:
            decodes = bool(rows.length[place] > rows.prompt_length[place])
            counts = np.where(own, _MOST if decodes else chunk, _FEW).astype(np.int32)
            cache, rows, *news = self.verify(self.target, cache, rows, counts)
            rows, state = self._call(_STEP, self.propose, self.weights, state, rows, own, *news)
            accepted, draft = jax.tree.map(lambda field: np.asarray(field)[place], (news[0], rows.draft))
            if accepted.broken:
                raise ValueError("the target's logits are not finite; load it in float32")
            if draft.count:
                drafts[int(rows.length[place])] = self._checked(draft)
            stats.count_step(decodes, int(accepted.step.nodes), int(accepted.depth), int(accepted.count))
        self._check_untouched(before, state, live)
        return _Run(drafts, state, stats)

    def _verify(self, target: Decoder, cache: KVCache, rows: Requests, counts: Array) -> tuple[Any, ...]:
        batch = make_batch(rows, _MOST + _FEW + 1, counts)
        logits, features, cache = score(target, cache, batch, self.proposer.feature_layers)
        accepted = accept(logits, batch.step, rows)
        cache, rows = commit(cache, rows, accepted)
        return cache, rows, accepted, features, logits, cache if self.proposer.reads_cache else None

    def _propose(
        self, weights: Any, state: Any, rows: Requests, own: Array, accepted: Accepted, *results: Any
    ) -> tuple[Requests, Any]:
        """Returns drafts for all requests, and the state as if only the followed request had been there.

        A neighbour is left out of the state as a request with speculate=False is, so it teaches the proposer nothing.
        """
        features, logits, cache = results
        step, before = accepted.step, state
        token_budget = jnp.where(own, step.known + step.nodes + step.samples, 0)

        def run(state: Any, assignment: Assignment) -> tuple[Requests, Any]:
            return propose(self.proposer, weights, state, rows, accepted, features, logits, assignment, cache)

        _, state = run(state, Assignment(own, token_budget, observes=True, absorbs=True))
        drafted, _ = run(state, Assignment(step.samples, token_budget, max_drafts=rows.num_rows))
        _, state = run(state, Assignment(step.samples & own, token_budget, max_drafts=rows.num_rows))
        self._check_kept(_STEP, before, state)
        return drafted, state

    def _check_untouched(self, before: Any, after: Any, live: list[int]) -> None:
        leaves = zip(jax.tree.leaves_with_path(self.by_row), *map(jax.tree.leaves, (before, after)), strict=True)
        for (path, by_row), *arrays in leaves:
            if by_row and len({np.delete(_plain(array), live, 0).tobytes() for array in arrays}) > 1:
                raise ConformanceError(
                    f"{self.name} changed another request's row of state{jax.tree_util.keystr(path)}; "
                    'write with `.at[requests.row].set(..., mode="drop")`'
                )

    def _call(self, name: str, function: Any, *args: Any) -> Any:
        try:
            return function(*args)
        except ConformanceError:
            raise
        except Exception as error:  # the proposer's own code can raise anything
            cause = str(error).partition("\n")[0]
            if TRACING_HINT in getattr(error, "__notes__", ()):
                cause += f"\n{TRACING_HINT}"
            raise ConformanceError(f"{self.name}'s {name} fails under jit: {cause}") from error

    def _check_kept(self, name: str, before: Any, after: Any) -> None:
        old, new = (jax.tree.map(_described, state) for state in (before, after))
        if jax.tree.flatten(old) != jax.tree.flatten(new):
            raise ConformanceError(f"{self.name}'s {name} must keep the state's form, but {old} became {new}")

    def _checked(self, draft: Draft) -> Draft:
        """Checks one request's draft, and returns it cut to the nodes that it proposes."""
        count, vocab_size = int(draft.count), self.target.config.vocab_size
        tokens, probs = draft.tokens[:count], draft.probs[:count]
        parents = np.arange(-1, count - 1) if draft.parents is None else draft.parents[:count]
        if not ((tokens >= 0) & (tokens < vocab_size)).all():
            raise ConformanceError(f"{self.name} drafted {tokens.tolist()}, outside the vocabulary of {vocab_size}")
        if not ((probs >= 0) & (probs <= 1 + 1e-5)).all():
            raise ConformanceError(f"{self.name}'s probs must lie between 0 and 1, not {probs.tolist()}")
        if not ((parents >= -1) & (parents < np.arange(count))).all():
            raise ConformanceError(f"{self.name}'s parents must be -1 or an earlier node, not {parents.tolist()}")
        depths = [0] * (count + 1)  # the last is the root's
        for node, parent in enumerate(parents):
            depths[node] = depths[parent] + 1
        if max(depths) > self.proposer.depth:
            raise ConformanceError(f"{self.name} declares depth={self.proposer.depth}, but drafted {max(depths)} deep")
        return Draft(tokens, probs, draft.count, parents)  # type: ignore[arg-type]


def _same(a: Draft | None, b: Draft | None) -> bool:
    if a is None or b is None:
        return a is b
    shaped = np.array_equal(a.tokens, b.tokens) and np.array_equal(np.asarray(a.parents), np.asarray(b.parents))
    return shaped and np.allclose(a.probs, b.probs, atol=1e-2)


def _plain(array: Array) -> np.ndarray:
    return np.asarray(jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array)


def _described(leaf: Any) -> str:
    return f"{jax.typeof(leaf).dtype}{list(jax.typeof(leaf).shape)}"
