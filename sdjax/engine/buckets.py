"""The static sizes that programs are compiled for. Each part of a step has its own, so their counts add up."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sdjax.engine.scheduler import Limits, Plan

_MAX_JOINED_TOKENS = 128  # beyond this a step outlasts its launches


class Shape(NamedTuple):
    tokens: int
    logits: int
    drafts: int  # requests that may be drafted for; 0 skips drafting
    filtered: bool
    absorbs: bool = True
    joined: bool = False  # one program for the whole step, on `drafts` rows


@dataclasses.dataclass(frozen=True)
class Buckets:
    limits: Limits
    tokens: tuple[int, ...]
    logits: tuple[int, ...]
    drafts: tuple[int, ...]
    joined: tuple[int, ...]  # the request counts at which decode-only steps are one program
    filtered: tuple[bool, ...]  # the variants of sampling; a CPU needs one, since it skips unused filters as it runs

    @classmethod
    def choose(cls, limits: Limits, launch_bound: bool) -> "Buckets":
        """On a GPU, launches are dear and small batches cost the same; on a CPU it is the other way round."""
        width, powers = 1 + limits.nodes, [2**n for n in range(25)]
        max_logits = min(limits.tokens, limits.rows * width)
        if not launch_bound:
            small = [*powers, width]
            drafts = _up_to(powers[::2], limits.rows)
            return cls(limits, _up_to(small, limits.tokens), _up_to(small, max_logits), drafts, (), (True,))
        tokens = powers[4:] + [3 * size for size in powers[6:]]
        most = min(limits.tokens, max(_MAX_JOINED_TOKENS, width))
        joined = tuple(rows for rows in powers[:5] if rows * width <= most and rows < 2 * limits.rows)
        drafts = _up_to(powers[2::2], limits.rows)
        return cls(limits, _up_to(tokens, limits.tokens), _up_to(powers[4:], max_logits), drafts, joined, (False, True))

    def shape_for(self, plan: Plan, absorbs: bool) -> Shape:
        sampling = [work for work in plan.work if work.logits]
        filtered = self.filtered[0] or any(work.request.params.is_filtered for work in sampling)
        drafting = sum(work.request.params.speculate for work in sampling) if self.limits.nodes else 0
        small = self.joined and len(plan.work) <= self.joined[-1] and all(work.decodes for work in plan.work)
        if small and (drafting or not self.limits.nodes):  # a joined program always runs the drafter
            return self._joined_shape(_fit(self.joined, len(plan.work)), filtered)
        tokens = sum(work.count for work in plan.work)
        absorbs = absorbs and any(work.request.params.speculate for work in plan.work)
        if absorbs:  # a drafter also takes in the token sampled after a prompt, or may be one behind
            tokens += sum(work.logits == 1 and work.request.params.speculate for work in sampling)
        logits = _fit(self.logits, sum(work.logits for work in sampling))
        return Shape(_fit(self.tokens, tokens), logits, drafting and _fit(self.drafts, drafting), filtered, absorbs)

    def covering_shapes(self) -> Iterator[Shape]:
        """A few shapes that between them use every program."""
        drafts = self.drafts if self.limits.nodes else (0,)
        for filtered in self.filtered:
            for i in range(max(len(self.tokens), len(self.logits), len(drafts))):
                tokens, logits, rows = (sizes[i % len(sizes)] for sizes in (self.tokens, self.logits, drafts))
                yield Shape(tokens, logits, rows, filtered)
        yield from itertools.starmap(self._joined_shape, itertools.product(self.joined, self.filtered))

    def _joined_shape(self, rows: int, filtered: bool) -> Shape:
        size = rows * (1 + self.limits.nodes)
        return Shape(size, size, rows, filtered, joined=True)


def _up_to(sizes: Iterable[int], largest: int) -> tuple[int, ...]:
    return (*sorted({size for size in sizes if size < largest}), largest)


def _fit(sizes: tuple[int, ...], needed: int) -> int:
    return sizes[min(bisect.bisect_left(sizes, needed), len(sizes) - 1)]
