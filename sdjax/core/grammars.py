"""Follows the constrained sequences in their grammars, and makes their masks.

A mask usually takes well under a millisecond, and is made while the target runs. An ambiguous grammar can take a
thousand times as long. Such a sequence gets no more drafts, its masks are made on another thread, and it sits steps
out until each is ready. So its cost is its own.
"""

import concurrent.futures
import time
from collections.abc import Iterable

import numpy as np

from sdjax.core.scheduling.plan import NewDrafts, Plan
from sdjax.core.scheduling.sequence import Sequence
from sdjax.text.background import Background
from sdjax.text.grammar import Grammar, GrammarMatcher

_SLOW_MASK = 0.005  # Masks may take this many seconds each, on average.
_GRACE = 0.03  # A sequence may overrun that by this many seconds. A grammar's first masks fill its caches.


class _Followed:
    def __init__(self, sequence: Sequence, grammar: Grammar) -> None:
        self.sequence = sequence
        self.matcher = GrammarMatcher(grammar)
        self.overrun = max(0.0, grammar.first_mask_seconds - _GRACE)
        self.mask: concurrent.futures.Future[np.ndarray] | None = None  # A slow one's next mask is made here.

    @property
    def is_slow(self) -> bool:
        return self.overrun > _GRACE

    def charge(self, began: float, masks: int) -> None:
        """The thread's own time is counted, so a busy machine makes no grammar slow."""
        self.overrun = max(0.0, self.overrun + time.thread_time() - began - masks * _SLOW_MASK)


class Grammars:
    def __init__(self, mask_words: int) -> None:
        self._mask_words = mask_words
        self._followed: dict[int, _Followed] = {}
        self._background = Background()

    def __bool__(self) -> bool:
        return bool(self._followed)

    def add(self, sequence: Sequence, grammar: Grammar) -> None:
        self._followed[sequence.id] = _Followed(sequence, grammar)

    def remove(self, ids: Iterable[int]) -> None:
        for one in ids:
            followed = self._followed.pop(one, None)
            if followed and followed.mask:
                followed.mask.cancel()

    def clear(self) -> None:
        self.remove(list(self._followed))

    def slow_ids(self) -> list[int]:
        return [one for one, followed in self._followed.items() if followed.is_slow]

    def start_slow_masks(self) -> set[int]:
        """Returns the ids of the sequences whose next mask is not ready."""
        unready = set()
        for one in self.slow_ids():
            followed = self._followed[one]
            if followed.mask is None:
                followed.mask = self._start_mask(followed)
            if not followed.mask.done():
                unready.add(one)
        return unready

    def wait_for_any(self, ids: Iterable[int], seconds: float) -> None:
        masks = [mask for one in ids if (mask := self._followed[one].mask)]
        concurrent.futures.wait(masks, seconds, concurrent.futures.FIRST_COMPLETED)

    def masks(self, plan: Plan) -> dict[int, np.ndarray]:
        """Returns, by row, the masks of the root and of the nodes that the step verifies."""
        masks = {}
        for work in plan.work if self._followed else ():
            followed = self._followed.get(work.sequence.id)
            if followed is None or not work.logits:
                continue
            if followed.mask:
                masks[work.row] = followed.mask.result()
                followed.mask = None
            else:
                began = time.thread_time()
                masks[work.row] = self._fill(followed.matcher, work.sequence.output, work.logits)
                followed.charge(began, work.logits)
        return masks

    def drafted(self, plan: Plan) -> list[Sequence]:
        """Returns the constrained sequences for which the step has drafted."""
        pairs = zip(plan.work, plan.drafting, strict=False) if self._followed else ()
        return [work.sequence for work, drafting in pairs if drafting.drafts and work.sequence.id in self._followed]

    def viable_nodes(self, sequence: Sequence, drafts: NewDrafts) -> list[bool]:
        """Takes note of the sequence's new draft, and tells which of its nodes the grammar can accept."""
        followed = self._followed[sequence.id]
        count = drafts.counts[sequence.row]
        if followed.is_slow:
            return [False] * count
        tokens = drafts.tokens[sequence.row, :count].tolist()
        parents = range(-1, count - 1) if drafts.parents is None else drafts.parents[sequence.row, :count].tolist()
        began = time.thread_time()
        viable = followed.matcher.viable(sequence.output, tokens, parents)
        followed.charge(began, 0)
        return viable

    def _start_mask(self, followed: _Followed) -> concurrent.futures.Future[np.ndarray]:
        output = followed.sequence.output
        return self._background.submit(lambda: self._fill(followed.matcher, output, 1))

    def _fill(self, matcher: GrammarMatcher, output: list[int], count: int) -> np.ndarray:
        masks = np.empty((count, self._mask_words), np.uint32)
        matcher.fill(masks, output)
        return masks
