"""The static sizes that programs are compiled for. Each part of a step has its own, so their counts add up."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sdjax.engine.plan import Limits, Plan

_MAX_JOINED_TOKENS = 128  # beyond this a step outlasts its launches
_USUAL_TOP = 20  # a larger `max_logprobs` gets a program of its own
_POWERS = [2**n for n in range(25)]


class Shape(NamedTuple):
    tokens: int
    logits: int
    absorbed: int  # 0 skips absorbing
    drafts: int  # requests that may be drafted for; 0 skips drafting
    filtered: bool
    joined: bool = False  # one program for the whole step, on `drafts` rows
    depth: int | None = None  # under the planner, the most levels of the drafter that absorbs
    rests: bool = False  # a joined program that has a proposer does not draft


class LogprobShape(NamedTuple):
    size: int  # positions in one block
    top: int
    blocks: int = 1


@dataclasses.dataclass(frozen=True)
class Buckets:
    limits: Limits
    tokens: tuple[int, ...]
    logits: tuple[int, ...]
    absorbed: tuple[int, ...]
    drafts: tuple[int, ...]
    joined: tuple[int, ...]  # the request counts at which decode-only steps are one program
    filtered: tuple[bool, ...]  # the variants of sampling; a CPU needs one, since it skips unused filters as it runs
    logprob_sizes: tuple[int, ...]
    tops: tuple[int, ...]
    depths: tuple[int, ...] = ()  # for the planner to choose from. A CPU needs no middle one: it can stop as it runs.
    pays_for_padding: bool = False
    resting: int = 0  # the most requests in a joined step that has no drafts, on an engine with a drafter

    @classmethod
    def choose(cls, limits: Limits, max_logprobs: int, launch_bound: bool) -> "Buckets":
        """On a GPU, launches are dear and small batches cost the same; on a CPU it is the other way round."""
        width, most = 1 + limits.nodes, limits.tokens
        max_logits, small = min(most, limits.rows * width), [*_POWERS, width]
        tops = _up_to([_USUAL_TOP], max_logprobs)
        deepest = limits.planned_depth
        if not launch_bound:
            return cls(
                limits,
                tokens=_up_to(small, most),
                logits=_up_to(small, max_logits),
                absorbed=(*_up_to(small, most)[:-1], limits.absorb_tokens),
                drafts=_up_to(_POWERS[::2], limits.rows),
                joined=(),
                filtered=(True,),
                logprob_sizes=(min(32, most),),
                tops=tops,
                depths=() if deepest is None else _up_to([0], deepest),
            )
        joinable = min(most, max(_MAX_JOINED_TOKENS, width))
        return cls(
            limits,
            tokens=_up_to(_POWERS[4:] + [3 * size for size in _POWERS[6:]], most),
            logits=_up_to([16, 64, 128, 256, 512, *_POWERS[11:]], max_logits),
            absorbed=(*_up_to(_POWERS[4:], most)[:-1], limits.absorb_tokens),
            drafts=_up_to(_POWERS[2::2], limits.rows),
            joined=tuple(rows for rows in _POWERS[:5] if rows * width <= joinable and rows < 2 * limits.rows),
            filtered=(False, True),
            logprob_sizes=_up_to([16], min(256, most)),
            tops=tuple(sorted({0, *tops})),
            depths=() if deepest is None else _up_to([0, (deepest + 1) // 2], deepest),
            pays_for_padding=True,
            resting=min(16, limits.rows) if limits.nodes else 0,
        )

    def shape_for(self, plan: Plan) -> Shape:
        tokens = logits = absorbed = drafts = 0
        for work in plan.work:
            tokens, logits = tokens + work.count, logits + work.logits
            absorbed, drafts = absorbed + work.allowance, drafts + work.drafts
        filtered = self.filtered[0] or any(work.request.filtered for work in plan.work if work.logits)
        depth = plan.choice.depth * any(work.deep for work in plan.work) if self.depths else None
        # A grammar's masks are made while the target runs, so its steps are never joined.
        decodes = all(work.decodes and not work.request.grammar for work in plan.work)
        if decodes and not drafts and tokens == len(plan.work) <= self.resting:
            shape = self._resting_shape(filtered)
            if absorbed <= shape.absorbed:
                return shape
        if decodes and self.joined and len(plan.work) <= self.joined[-1] and (drafts or not self.limits.nodes):
            shape = self._joined_shape(_fit(self.joined, len(plan.work)), filtered, depth)
            if absorbed <= shape.absorbed:
                return shape
        if absorbed and self.limits.reads_features:
            absorbed = max(absorbed, tokens)
        return Shape(
            _fit(self.tokens, tokens),
            _fit(self.logits, logits),
            absorbed and _fit(self.absorbed, absorbed),
            drafts and _fit(self.drafts, drafts),
            filtered,
            depth=depth,
        )

    def charged(self, requests: int, tokens: Any) -> Any:
        """The tokens that a decode step pays for, for a count or an array of counts."""
        if not self.pays_for_padding:
            return tokens
        if self.joined and requests <= self.joined[-1]:
            return np.maximum(tokens, _fit(self.joined, requests) * (1 + self.limits.nodes))
        return np.maximum(tokens, np.take(self.tokens, np.searchsorted(self.tokens, tokens), mode="clip"))

    def logprob_shape_for(self, plan: Plan) -> LogprobShape | None:
        positions = top = 0
        for work in plan.work:
            if work.scores_prompt:
                positions, top = positions + work.count, max(top, work.request.params.prompt_logprobs or 0)
            if work.logits and work.request.logprobs is not None:
                positions, top = positions + work.logits, max(top, work.request.params.logprobs or 0)
        size = _fit(self.logprob_sizes, positions)
        return LogprobShape(size, _fit(self.tops, top), -(-positions // size)) if positions else None

    def covering_shapes(self) -> Iterator[Shape]:
        """A few shapes that between them use every program of a step."""
        absorbed, drafts = self.absorbed if self.limits.absorbs else (0,), self.drafts if self.limits.nodes else (0,)
        parts = (self.tokens, self.logits, absorbed, drafts)
        variants = list(itertools.product(self.filtered, self.depths or [None]))
        for (filtered, depth), i in itertools.product(variants, range(max(map(len, parts)))):
            tokens, logits, size, rows = (sizes[i % len(sizes)] for sizes in parts)
            yield Shape(tokens, logits, size, rows, filtered, depth=depth)
        yield from (self._joined_shape(rows, *variant) for rows in self.joined for variant in variants)
        yield from map(self._resting_shape, self.filtered if self.resting else ())

    def logprob_shapes(self) -> Iterator[LogprobShape]:
        return itertools.starmap(LogprobShape, itertools.product(self.logprob_sizes, self.tops))

    def _resting_shape(self, filtered: bool) -> Shape:
        rows = self.resting
        return Shape(rows, rows, rows * self.limits.reads_features, rows, filtered, joined=True, rests=True)

    def _joined_shape(self, rows: int, filtered: bool, depth: int | None) -> Shape:
        size = rows * (1 + self.limits.nodes)
        rests = depth == 0 and not self.limits.reads_features
        return Shape(size, size, 0 if rests else size, rows, filtered, joined=True, depth=depth)


def _up_to(sizes: Iterable[int], largest: int) -> tuple[int, ...]:
    return (*sorted({size for size in sizes if size < largest}), largest)


def _fit(sizes: tuple[int, ...], needed: int) -> int:
    return sizes[min(bisect.bisect_left(sizes, needed), len(sizes) - 1)]
