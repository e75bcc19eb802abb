"""The sizes that programs are compiled for, and the choice among them for each step.

Each stage has a ladder of sizes, and a step is padded up to the next on each. An engine takes the finest ladders that
keep it within `MAX_PROGRAMS`.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sdjax.core.limits import Limits
from sdjax.core.runner.auxiliary import AUXILIARY, auxiliary_names
from sdjax.core.runner.dummy_runs import DummyRun
from sdjax.core.runner.stages import LogprobShape, Shape
from sdjax.core.scheduler_output import SchedulerOutput

MAX_PROGRAMS = 60
MAX_FUSED_REQUESTS = 64  # With more, a step outlasts its launches.
LEAST_FREE_TOKENS, MOST_FREE_TOKENS = 16, 64
_LEAST_TOKENS_EACH = 4  # However the planned sizes shrink, each request keeps room for this many.
_USUAL_TOP = 20  # A larger `max_logprobs` gets a program of its own.
_MIN_FALLBACK_TOKENS = 256  # A fallback bucket has room for this many tokens, so that one serves most prompts.

_Ladders = dict[str, tuple[Any, ...]]


def _series(first: int, factor: int = 2) -> tuple[int, ...]:
    return tuple(first * factor**power for power in range(25))


# The first entry has the finest ladders, and each further one replaces some with coarser ones. A ladder is cut off at
# the engine's own limit, which is always its last size. With default settings a CPU has the finest.
_CPU_LADDERS: tuple[_Ladders, ...] = (
    {"tokens": _series(1), "logits": _series(1), "draft_prefill": _series(1), "drafts": _series(1, 4)},
    {"draft_prefill": _series(1, 4)},
    {"tokens": (*_series(1)[:8], *_series(256, 4)), "logits": (*_series(1)[:6], *_series(64, 4))},
    {"logits": (1, 4, 16, 64, 256), "draft_prefill": (16, 256, 4096), "drafts": (1, 4, 16, 64)},
)
# "planned" has the requests and tokens of fused steps under the planner, for a card that verifies `MOST_FREE_TOKENS`
# in little more time than one. They shrink on one that does not. Most steps are fused, so those sizes give way late.
_GPU_LADDERS: tuple[_Ladders, ...] = (
    {
        "tokens": (*_series(16), *_series(192)),
        "logits": (16, 64, 128, 256, *_series(1024)),
        "draft_prefill": _series(16),
        "drafts": _series(4, 4),
        "paused": (1, 16),
        "planned": ((1, 64), (2, 128), (4, 128), (8, 128), (16, 128), (16, 256), (32, 256), (64, 256), (64, 512)),
    },
    {"paused": (16,), "draft_prefill": (64, *_series(256))},
    {"logits": (16, 64, 256, *_series(4096, 4))},
    {"planned": ((1, 64), (4, 128), (16, 128), (16, 256), (64, 256), (64, 512))},
    {"tokens": (*_series(16), *_series(384))},
    {"tokens": _series(16)},
    {"draft_prefill": _series(256, 4), "drafts": _series(16, 4)},
    {"tokens": (16, *_series(64)), "logits": (64, 256, *_series(4096, 4))},
    {"planned": ((1, 64), (16, 128), (16, 256), (64, 256), (64, 512))},
    {"planned": ((1, 64), (16, 256), (64, 512))},
    {"drafts": (64,), "planned": ((1, 64), (16, 256))},
    {"paused": ()},
    {"tokens": (16, 64, *_series(256)), "logits": (64,)},
    {"tokens": _series(16, 4), "draft_prefill": (256,)},
    {"planned": ((1, 64),)},
)


class FusedBucket(NamedTuple):
    """The size of a fused program."""

    requests: int
    tokens: int


@dataclasses.dataclass(frozen=True)
class Buckets:
    """An engine's ladders. Each of the first four is named as the field of `Shape` that takes its sizes."""

    limits: Limits
    tokens: tuple[int, ...]
    logits: tuple[int, ...]
    draft_prefill: tuple[int, ...]  # These two hold only 0 if the drafter has no such stage.
    drafts: tuple[int, ...]
    filtered: tuple[bool, ...]  # A CPU needs only one variant of sampling, since it skips unused filters as it runs.
    logprob_sizes: tuple[int, ...]
    tops: tuple[int, ...]
    depths: tuple[int, ...]  # The planner chooses from these. A CPU needs no middle one: it can stop as it runs.
    fused: tuple[FusedBucket, ...] = ()  # At these sizes a decode step is one program. Each holds all before it.
    paused: tuple[int, ...] = ()  # These are the requests in fused steps whose speculation is paused.
    pays_for_padding: bool = False

    @classmethod
    def choose(
        cls, limits: Limits, max_logprobs: int, launch_bound: bool, free_tokens: int = MOST_FREE_TOKENS
    ) -> "Buckets":
        """Returns the finest buckets that need at most `MAX_PROGRAMS`.

        A GPU is `launch_bound`: launches are dear, and small batches cost the same. On a CPU it is the other way round.
        `free_tokens` is how many a GPU can multiply while it reads the weights, as a power of two.
        """
        build: Any = functools.partial(cls._for_gpu, free_tokens=free_tokens) if launch_bound else cls._for_cpu
        ladders: _Ladders = {}
        for coarser in _GPU_LADDERS if launch_bound else _CPU_LADDERS:
            ladders |= coarser
            buckets = build(limits, ladders, _up_to([_USUAL_TOP], max_logprobs))
            if buckets.num_programs <= MAX_PROGRAMS:
                break
        return buckets

    def for_other(self, limits: Limits) -> "Buckets":
        """Returns the buckets of an engine like this one, but with other limits."""
        return self.choose(limits, self.tops[-1], self.pays_for_padding)

    @classmethod
    def _for_cpu(cls, limits: Limits, ladders: _Ladders, tops: tuple[int, ...]) -> "Buckets":
        deepest = limits.drafter.planned_depth
        return cls(
            limits,
            *_stage_sizes(limits, ladders, 1 + limits.drafter.nodes),  # A lone request's whole draft is not padded.
            filtered=(True,),
            logprob_sizes=(min(32, limits.tokens),),
            tops=tops,
            depths=() if deepest is None else _up_to([0], deepest),
        )

    @classmethod
    def _for_gpu(cls, limits: Limits, ladders: _Ladders, tops: tuple[int, ...], free_tokens: int) -> "Buckets":
        deepest = limits.drafter.planned_depth
        most_fused = min(limits.rows, MAX_FUSED_REQUESTS)
        # A head's levels cost so little that it is not worth the programs to stop halfway. A draft model's do not.
        halfway = [] if limits.drafter.reads_features else [((deepest or 0) + 1) // 2]
        return cls(
            limits,
            *_stage_sizes(limits, ladders),
            filtered=(False, True),
            logprob_sizes=_up_to([16], min(limits.logprob_tokens, limits.tokens)),
            tops=tuple(sorted({0, *tops})),
            depths=() if deepest is None else _up_to([0, *halfway], deepest),
            fused=_fused_buckets(limits, _shrunk(ladders["planned"], free_tokens), most_fused),
            paused=_up_to(ladders["paused"], most_fused) if limits.drafter.nodes else (),
            pays_for_padding=True,
        )

    @property
    def num_programs(self) -> int:
        """The number of programs that a warm-up compiles: those of the dummy runs, and `allocate`."""
        return 1 + len({key for run in self.dummy_runs() for key in run.programs(self.limits)})

    @property
    def largest_shape(self) -> Shape:
        """The shape of a full batch of prompts and drafts, with every filter. No step needs more memory."""
        sizes = self.tokens[-1], self.logits[-1], self.draft_prefill[-1], self.drafts[-1]
        return Shape(*sizes, filtered=True, depth=self.limits.drafter.planned_depth)

    def fallback_for(self, prompt_tokens: int) -> Shape:
        """Returns a shape that can take any step with at most this many tokens of prompts.

        That is the largest one, unless the budget of tokens is so large that padding up to it would take seconds.
        """
        tokens = _fit(self.tokens, max(_MIN_FALLBACK_TOKENS, prompt_tokens + self.logits[-1]))
        draft_prefill = _fit(self.draft_prefill, tokens + self.limits.rows)
        return self.largest_shape._replace(tokens=tokens, draft_prefill=draft_prefill)

    def logprob_fallback_for(self, top: int) -> LogprobShape:
        """Returns a shape that can take any step of a request that asks for this many logprobs."""
        return LogprobShape(self.logprob_sizes[-1], _fit(self.tops, top))

    def shape_for(self, plan: SchedulerOutput, may_fuse: bool = True) -> Shape:
        """Returns the smallest shape that can take the step."""
        _, _, counts, logit_counts, decodes, _, needs = zip(*plan.scheduled, strict=True)
        tokens = sum(counts)
        filtered = self.filtered[0] or any(one.filtered for one in itertools.compress(needs, logit_counts))
        draft_prefill = drafts = 0
        depth = None
        if plan.drafting:
            token_budgets, _, drafted, use_draft_model, _ = zip(*plan.drafting, strict=True)
            draft_prefill = sum(token_budgets)
            drafts = sum(drafted)
            if self.depths:
                depth = plan.draft_limits.depth if any(use_draft_model) else 0

        # A grammar's masks are made while the target runs, so its steps are never fused.
        if (
            may_fuse
            and self.fused
            and all(decodes)
            and not plan.draft_images
            and not any(one.constrained for one in needs)
        ):
            shape = self.fused_shape_for(len(plan.scheduled), tokens, drafts > 0, filtered, depth)
            if shape and draft_prefill <= shape.draft_prefill:
                return shape
        if draft_prefill and self.limits.drafter.reads_features:
            draft_prefill = max(draft_prefill, tokens)
        return Shape(
            _fit(self.tokens, tokens),
            _fit(self.logits, sum(logit_counts)),
            draft_prefill and _fit(self.draft_prefill, draft_prefill),
            drafts and _fit(self.drafts, drafts),
            filtered,
            depth,
            images=bool(plan.images),
            draft_images=bool(plan.draft_images),
        )

    def fused_shape_for(
        self, requests: int, tokens: int, drafts: bool, filtered: bool, depth: int | None
    ) -> Shape | None:
        """Returns the shape of the one program that takes such a decode step, if there is one."""
        if self.paused and not drafts and tokens == requests <= self.paused[-1]:
            return self._paused_shape(_fit(self.paused, requests), filtered)
        for bucket in self.fused:
            if requests <= bucket.requests and tokens <= bucket.tokens:
                return self._fused_shape(bucket, filtered, depth)
        return None

    def charged(self, requests: int, tokens: Any) -> Any:
        """Returns the tokens that a decode step pays for, with its padding, for a count or an array of counts."""
        if not self.pays_for_padding:
            return tokens
        sizes = [bucket.tokens for bucket in self.fused if requests <= bucket.requests] or self.tokens
        return np.maximum(tokens, np.take(sizes, np.searchsorted(sizes, tokens), mode="clip"))

    def charged_for(self, plan: SchedulerOutput) -> int:
        """Returns the tokens that this step pays for."""
        if self.pays_for_padding:
            return self.shape_for(plan).tokens
        return sum(part.tokens for part in plan.scheduled)

    def logprob_shape_for(self, plan: SchedulerOutput) -> LogprobShape | None:
        """Returns the smallest shape for the step's logprobs, or None if no sequence wants any."""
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

    def logprob_shapes(self) -> Iterator[LogprobShape]:
        return itertools.starmap(LogprobShape, itertools.product(self.logprob_sizes, self.tops))

    def covering_shapes(self) -> Iterator[Shape]:
        """Yields a few shapes that between them use every program of a step."""
        ladders = self.tokens, self.logits, self.draft_prefill, self.drafts
        for filtered, depth in itertools.product(self.filtered, self.depths or [None]):
            for index in range(max(map(len, ladders))):
                tokens, logits, draft_prefill, drafts = (sizes[index % len(sizes)] for sizes in ladders)
                yield Shape(tokens, logits, draft_prefill, drafts, filtered, depth)
            yield from (self._fused_shape(bucket, filtered, depth) for bucket in self.fused)
        yield from itertools.starmap(self._paused_shape, itertools.product(self.paused, self.filtered))

    def dummy_runs(self) -> list[DummyRun]:
        """Returns dummy runs that between them launch every program but `allocate` and those for predictions."""
        shapes = list(self.covering_shapes())
        names = [name for name in auxiliary_names(self.limits) if not AUXILIARY[name].is_for_predictions]
        return [
            *(DummyRun(auxiliary=name) for name in names),
            *map(DummyRun, shapes),
            *(DummyRun(shapes[0], logprobs) for logprobs in self.logprob_shapes()),
        ]

    def _paused_shape(self, rows: int, filtered: bool) -> Shape:
        """Returns a fused shape with no drafts. A drafter that reads features still takes them, or they are lost."""
        draft_prefill = rows if self.limits.drafter.reads_features else 0
        return Shape(rows, rows, draft_prefill, 0, filtered, fused_rows=rows)

    def _fused_shape(self, bucket: FusedBucket, filtered: bool, depth: int | None) -> Shape:
        drafter = self.limits.drafter
        prefills = drafter.absorbs and (depth != 0 or drafter.reads_features)
        draft_prefill = bucket.tokens if prefills else 0
        drafts = bucket.requests if drafter.nodes else 0
        return Shape(bucket.tokens, bucket.tokens, draft_prefill, drafts, filtered, depth, bucket.requests)


def _stage_sizes(
    limits: Limits, ladders: _Ladders, *more_tokens: int
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """Returns the ladders of tokens, logits, draft prefill and drafts, each cut off at the engine's limit."""
    draft_prefill = _up_to([*ladders["draft_prefill"], *more_tokens], limits.tokens)
    return (
        _up_to([*ladders["tokens"], *more_tokens], limits.tokens),
        _up_to([*ladders["logits"], *more_tokens], limits.max_logits),
        (*draft_prefill[:-1], limits.draft_prefill_tokens) if limits.drafter.absorbs else (0,),
        _up_to(ladders["drafts"], limits.rows) if limits.drafter.nodes else (0,),
    )


def _shrunk(planned: Iterable[tuple[int, int]], free_tokens: int) -> list[tuple[int, int]]:
    """Returns the planned sizes for a card with this many free tokens."""
    return [
        (requests, max(tokens * free_tokens // MOST_FREE_TOKENS, _LEAST_TOKENS_EACH * requests))
        for requests, tokens in planned
    ]


def _fused_buckets(limits: Limits, planned: Iterable[tuple[int, int]], most_requests: int) -> tuple[FusedBucket, ...]:
    """Returns the sizes of fused steps.

    The last holds whatever `most_requests` may verify. A fixed drafter's others hold whole drafts too.
    """
    width = 1 + limits.drafter.nodes
    wanted = [(rows, rows * width) for rows in _series(1)] if limits.drafter.planned_depth is None else planned
    buckets = set()
    for requests, tokens in (*wanted, (most_requests, limits.tokens)):
        requests = min(requests, most_requests)
        buckets.add(FusedBucket(requests, min(tokens, requests * width, limits.max_decode_tokens)))
    return tuple(sorted(buckets))


def _up_to(sizes: Iterable[int], largest: int) -> tuple[int, ...]:
    """Returns the sizes below `largest` in order, and then that one."""
    return (*sorted({size for size in sizes if size < largest}), largest)


def _fit(sizes: tuple[int, ...], needed: int) -> int:
    """Returns the first size that is large enough, or else the last."""
    return sizes[min(bisect.bisect_left(sizes, needed), len(sizes) - 1)]
