"""The static sizes that programs are compiled for. Each part of a step has its own, so their counts add up."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdjax.core.limits import Limits
from sdjax.core.scheduler_output import SchedulerOutput

MAX_PROGRAMS = 60
MAX_FUSED_REQUESTS = 64  # With more, a step outlasts its launches.
_USUAL_TOP = 20  # a larger `max_logprobs` gets a program of its own
_LEAST_COVER = 256  # A stand-in has room for this many tokens, so that one serves most prompts.
_POWERS = [2**n for n in range(25)]
# Under the planner, the requests and tokens of joined steps. A GPU verifies 128 tokens in little more time than one.
_PLANNED_RUNGS = ((1, 64), (2, 128), (4, 128), (8, 128), (16, 128), (16, 256), (32, 256), (64, 256), (64, 512))


class _Cost(NamedTuple):
    """What padding costs in one kind of program. The figures are rough ones, for an 8B model on an H100."""

    doubling: int  # At this size, the program adds as much time as the shortest step takes.
    frequency: int = 1


# When there are too many programs, the sizes that save the least time are dropped.
_COSTS = {
    "tokens": _Cost(200, frequency=2),
    "logits": _Cost(400),
    "absorbed": _Cost(2000),
    "drafts": _Cost(64),
    "fused": _Cost(200, frequency=6),
    "resting": _Cost(200),
}
_TOKENS_PER_ROW = 3  # Drafting for one request takes about as long as verifying this many tokens.


class Shape(NamedTuple):
    tokens: int
    logits: int
    absorbed: int  # 0 skips absorbing
    drafts: int  # requests that may be drafted for; 0 skips drafting
    filtered: bool
    fused: bool = False  # one program for the whole step, on `drafts` rows
    depth: int | None = None  # under the planner, the most levels of the drafter that absorbs
    is_paused: bool = False  # a joined program that has a proposer neither verifies nor drafts

    @property
    def drafts_filtered(self) -> bool:
        return _drafts_filtered(self.filtered, self.depth)


class LogprobShape(NamedTuple):
    size: int  # positions in one block
    top: int
    blocks: int = 1


class Rung(NamedTuple):
    """The size of a joined program."""

    requests: int
    tokens: int


@dataclasses.dataclass(frozen=True)
class Buckets:
    limits: Limits
    tokens: tuple[int, ...]
    logits: tuple[int, ...]
    absorbed: tuple[int, ...]
    drafts: tuple[int, ...]
    fused: tuple[Rung, ...]  # the sizes at which a decode step is one program; each holds all before it
    filtered: tuple[bool, ...]  # the variants of sampling; a CPU needs one, since it skips unused filters as it runs
    logprob_sizes: tuple[int, ...]
    tops: tuple[int, ...]
    depths: tuple[int, ...] = ()  # for the planner to choose from. A CPU needs no middle one: it can stop as it runs.
    pays_for_padding: bool = False
    resting: tuple[int, ...] = ()  # the requests in joined steps that have no drafts, on an engine with a drafter

    @classmethod
    def choose(cls, limits: Limits, max_logprobs: int, launch_bound: bool) -> "Buckets":
        """On a GPU, launches are dear and small batches cost the same; on a CPU it is the other way round."""
        tops = _up_to([_USUAL_TOP], max_logprobs)
        buckets = cls._for_gpu(limits, tops) if launch_bound else cls._for_cpu(limits, tops)
        while buckets.num_programs > MAX_PROGRAMS:
            buckets = buckets.without_least_useful()
        return buckets

    @classmethod
    def _for_cpu(cls, limits: Limits, tops: tuple[int, ...]) -> "Buckets":
        sizes, deepest = [*_POWERS, 1 + limits.drafter.nodes], limits.drafter.planned_depth
        return cls(
            limits,
            tokens=_up_to(sizes, limits.tokens),
            logits=_up_to(sizes, limits.max_logits),
            absorbed=(*_up_to(sizes, limits.tokens)[:-1], limits.draft_prefill_tokens),
            drafts=_up_to(_POWERS[::2], limits.rows),
            fused=(),
            filtered=(True,),
            logprob_sizes=(min(32, limits.tokens),),
            tops=tops,
            depths=() if deepest is None else _up_to([0], deepest),
        )

    @classmethod
    def _for_gpu(cls, limits: Limits, tops: tuple[int, ...]) -> "Buckets":
        deepest, most_fused = limits.drafter.planned_depth, min(limits.rows, MAX_FUSED_REQUESTS)
        # A head's levels cost so little that it is not worth the programs to stop halfway. A draft model's do not.
        halfway = [] if limits.drafter.reads_features else [((deepest or 0) + 1) // 2]
        return cls(
            limits,
            tokens=_up_to(_POWERS[4:] + [3 * size for size in _POWERS[6:]], limits.tokens),
            logits=_up_to([16, 64, 128, 256, *_POWERS[10:]], limits.max_logits),
            absorbed=(*_up_to(_POWERS[4:], limits.tokens)[:-1], limits.draft_prefill_tokens),
            drafts=_up_to(_POWERS[2::2], limits.rows),
            fused=_rungs(limits, most_fused),
            filtered=(False, True),
            logprob_sizes=_up_to([16], min(256, limits.tokens)),
            tops=tuple(sorted({0, *tops})),
            depths=() if deepest is None else _up_to([0, *halfway], deepest),
            pays_for_padding=True,
            resting=_up_to([1, 16], most_fused) if limits.drafter.nodes else (),
        )

    @property
    def num_programs(self) -> int:
        """All that the runner can ever compile."""
        limits, variants = self.limits, self._variants()
        drafting = {(_drafts_filtered(filtered, depth), depth) for filtered, depth in variants}
        counts = {
            "allocate": 1,
            "chores": len(limits.chores),
            "score": len(self.tokens),
            "accept": len(self.logits) * len(self.filtered),
            "logprobs": len(self.logprob_sizes) * len(self.tops),
            "observe": len(self.logits) * limits.drafter.observes,
            "absorb": len(self.absorbed) * limits.drafter.absorbs,
            "draft": len(self.drafts) * len(drafting) * (limits.drafter.nodes > 0),
            "fused": len(self.fused) * len(variants) + len(self.resting) * len(self.filtered),
        }
        return sum(counts.values())

    @property
    def largest_shape(self) -> Shape:
        """A full batch of prompts and drafts, with every filter. No step needs more memory."""
        limits = self.limits
        absorbed = limits.draft_prefill_tokens if limits.drafter.absorbs else 0
        drafts = limits.rows if limits.drafter.nodes else 0
        return Shape(
            limits.tokens, limits.max_logits, absorbed, drafts, filtered=True, depth=limits.drafter.planned_depth
        )

    def cover_for(self, prompt_tokens: int) -> Shape:
        """Returns a shape that can take any step with at most this many tokens of prompts.

        That is the largest one, unless the budget of tokens is so large that padding up to it would take seconds.
        """
        largest = self.largest_shape
        tokens = _fit(self.tokens, max(_LEAST_COVER, prompt_tokens + largest.logits))
        absorbed = largest.absorbed and _fit(self.absorbed, tokens + self.limits.rows)
        return largest._replace(tokens=tokens, absorbed=absorbed)

    def logprob_cover_for(self, top: int) -> LogprobShape:
        """Returns a shape that can take any step of a request that asks for this many logprobs."""
        return LogprobShape(self.logprob_sizes[-1], _fit(self.tops, top))

    def shape_for(self, plan: SchedulerOutput, may_join: bool = True) -> Shape:
        _, _, counts, logit_counts, decodes, _, needs = zip(*plan.scheduled, strict=True)
        tokens = sum(counts)
        logits = sum(logit_counts)
        filtered = self.filtered[0] or any(one.filtered for one in itertools.compress(needs, logit_counts))
        absorbed = drafts = 0
        depth = None
        if plan.drafting:
            token_budgets, _, drafted, use_draft_model = zip(*plan.drafting, strict=True)
            absorbed = sum(token_budgets)
            drafts = sum(drafted)
            if self.depths:
                depth = plan.draft_limits.depth if any(use_draft_model) else 0

        # A grammar's masks are made while the target runs, so its steps are never joined.
        if may_join and self.fused and all(decodes) and not any(one.constrained for one in needs):
            shape = self.fused_shape_for(len(plan.scheduled), tokens, drafts > 0, filtered, depth)
            if shape and absorbed <= shape.absorbed:
                return shape
        if absorbed and self.limits.drafter.reads_features:
            absorbed = max(absorbed, tokens)
        return Shape(
            _fit(self.tokens, tokens),
            _fit(self.logits, logits),
            absorbed and _fit(self.absorbed, absorbed),
            drafts and _fit(self.drafts, drafts),
            filtered,
            depth=depth,
        )

    def fused_shape_for(
        self, requests: int, tokens: int, drafts: bool, filtered: bool, depth: int | None
    ) -> Shape | None:
        """The one program that takes such a decode step, if there is one."""
        if self.resting and not drafts and tokens == requests <= self.resting[-1]:
            return self._resting_shape(_fit(self.resting, requests), filtered)
        rung = next((rung for rung in self.fused if requests <= rung.requests and tokens <= rung.tokens), None)
        return self._fused_shape(rung, filtered, depth) if rung else None

    def charged(self, requests: int, tokens: Any) -> Any:
        """The tokens that a decode step pays for, for a count or an array of counts."""
        if not self.pays_for_padding:
            return tokens
        sizes = [rung.tokens for rung in self.fused if requests <= rung.requests] or self.tokens
        return np.maximum(tokens, np.take(sizes, np.searchsorted(sizes, tokens), mode="clip"))

    def charged_for(self, plan: SchedulerOutput) -> int:
        """Returns the tokens that this step pays for."""
        if self.pays_for_padding:
            return self.shape_for(plan).tokens
        return sum(part.tokens for part in plan.scheduled)

    def logprob_shape_for(self, plan: SchedulerOutput) -> LogprobShape | None:
        positions = top = 0
        for work in plan.scheduled:
            if work.scores_prompt:
                positions += work.tokens
                top = max(top, work.needs.prompt_logprobs or 0)
            if work.needs.logprobs is not None and work.logits:
                positions += work.logits
                top = max(top, work.needs.logprobs or 0)
        size = _fit(self.logprob_sizes, positions)
        return LogprobShape(size, _fit(self.tops, top), -(-positions // size)) if positions else None

    def covering_shapes(self) -> Iterator[Shape]:
        """A few shapes that between them use every program of a step."""
        absorbed, drafts = (
            self.absorbed if self.limits.drafter.absorbs else (0,),
            self.drafts if self.limits.drafter.nodes else (0,),
        )
        parts, variants = (self.tokens, self.logits, absorbed, drafts), self._variants()
        for (filtered, depth), i in itertools.product(variants, range(max(map(len, parts)))):
            tokens, logits, size, rows = (sizes[i % len(sizes)] for sizes in parts)
            yield Shape(tokens, logits, size, rows, filtered, depth=depth)
        yield from (self._fused_shape(rung, *variant) for rung in self.fused for variant in variants)
        yield from itertools.starmap(self._resting_shape, itertools.product(self.resting, self.filtered))

    def logprob_shapes(self) -> Iterator[LogprobShape]:
        return itertools.starmap(LogprobShape, itertools.product(self.logprob_sizes, self.tops))

    def _variants(self) -> list[tuple[bool, int | None]]:
        return list(itertools.product(self.filtered, self.depths or [None]))

    def _resting_shape(self, rows: int, filtered: bool) -> Shape:
        absorbed = rows if self.limits.drafter.reads_features else 0
        return Shape(rows, rows, absorbed, rows, filtered, fused=True, is_paused=True)

    def _fused_shape(self, rung: Rung, filtered: bool, depth: int | None) -> Shape:
        absorbs = depth != 0 or self.limits.drafter.reads_features
        absorbed = rung.tokens if absorbs else 0
        return Shape(rung.tokens, rung.tokens, absorbed, rung.requests, filtered, fused=True, depth=depth)

    def without_least_useful(self) -> "Buckets":
        """Drops the size whose loss adds the least time, for each program that it saves."""
        options = []
        for kind, cost in _COSTS.items():
            sizes = getattr(self, kind)
            # The largest size has to stay, and so does the joined program for a lone request.
            first = 1 if kind == "fused" else 0
            for index in range(first, len(sizes) - 1):
                fewer = dataclasses.replace(self, **{kind: sizes[:index] + sizes[index + 1 :]})
                if saved := self.num_programs - fewer.num_programs:
                    options.append((_loss(sizes, index, cost) / saved, fewer))
        return min(options, key=lambda option: option[0])[1]


def _loss(sizes: Sequence[int | Rung], index: int, cost: _Cost) -> float:
    """How much slower steps become without this size, if each octave of sizes is needed as often as any other."""
    work = [size.tokens + _TOKENS_PER_ROW * size.requests if isinstance(size, Rung) else size for size in sizes]
    below = work[index - 1] if index else 0.5
    octaves_served = math.log2(work[index] / below)
    slowdown = (work[index + 1] - work[index]) / (cost.doubling + work[index])
    return cost.frequency * octaves_served * slowdown


def _drafts_filtered(filtered: bool, depth: int | None) -> bool:
    """The variant of the draft program. Lookups have no logits to filter, so one variant serves them."""
    return filtered or depth == 0


def _rungs(limits: Limits, most_requests: int) -> tuple[Rung, ...]:
    """The last holds whatever that many requests may verify. A fixed drafter's others hold whole drafts too."""
    width = 1 + limits.drafter.nodes
    wanted = [(rows, rows * width) for rows in _POWERS] if limits.drafter.planned_depth is None else _PLANNED_RUNGS
    rungs = set()
    for requests, tokens in (*wanted, (most_requests, limits.tokens)):
        requests = min(requests, most_requests)
        rungs.add(Rung(requests, min(tokens, requests * width, limits.max_decode_tokens)))
    return tuple(sorted(rungs))


def _up_to(sizes: Iterable[int], largest: int) -> tuple[int, ...]:
    return (*sorted({size for size in sizes if size < largest}), largest)


def _fit(sizes: tuple[int, ...], needed: int) -> int:
    return sizes[min(bisect.bisect_left(sizes, needed), len(sizes) - 1)]
