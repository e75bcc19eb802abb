"""The pages of sliding-window layers, which a sequence holds only while they are within its window. No JAX.

Those layers have smaller pools of their own. A page of the sequence's table is given a twin there before it is written.
When the window has passed, the twin is free, but keeps its contents until the pool needs it. So a prefix can be shared
for as long as the twins of its last window are left.
"""

import collections
import dataclasses

from sdjax.cache.pages import pages_for
from sdjax.core.kv_cache.block_pool import PageAllocator
from sdjax.core.limits import Limits
from sdjax.core.sequence import Sequence


@dataclasses.dataclass
class _Span:
    """A sequence holds the twins of `pages[start:end]`."""

    start: int
    end: int


class WindowPages:
    """It is part of the scheduler."""

    def __init__(self, limits: Limits, allocator: PageAllocator) -> None:
        assert limits.window
        self.num_pages = limits.window_pages
        self._window = limits.window
        self._page_size = limits.page_size
        self._allocator = allocator
        self._blank = list(reversed(range(self.num_pages)))
        self._twins: dict[int, int] = {}  # These four are by page.
        self._holders: collections.Counter[int] = collections.Counter()
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # The least recently used is first.
        self._unsent: dict[int, int] = {}  # The device has not been told of these twins.
        self._spans: dict[Sequence, _Span] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def lacks_twin(self, page: int) -> bool:
        return page not in self._twins

    def usable_prefix(self, pages: list[int]) -> int:
        """Returns how many of these cached pages a sequence can go on from."""
        usable = 0
        run_start = 0  # Every page from this one on has its twin.
        for count, page in enumerate(pages, 1):
            if self.lacks_twin(page):
                run_start = count
            elif run_start <= self._first_needed(count * self._page_size):
                usable = count
        return usable

    def admit(self, sequence: Sequence, cached: int) -> bool:
        """Takes a sequence that shares `cached` tokens, if there is room for one window and its next token."""
        start = self._first_needed(cached)
        end = cached // self._page_size
        self._spans[sequence] = _Span(start, end)
        for page in sequence.pages[start:end]:
            self._hold(page)
        wanted = min(len(sequence.tokens), max(cached + 1, self._window))
        if self.cover(sequence, wanted, at_least=wanted) < wanted:
            self.release(sequence)
            return False
        return True

    def slide(self, sequence: Sequence, position: int) -> None:
        """No later step computes a token before this position. The device runs earlier steps before any reuse."""
        span = self._spans[sequence]
        while span.start < self._first_needed(position):
            self._let_go(sequence.pages[span.start])
            span.start += 1

    def cover(self, sequence: Sequence, slots: int, at_least: int = 0) -> int:
        """Gives twins to as many of its first `slots` as it can, and returns how many that is.

        If that would be fewer than `at_least`, it gives none.
        """
        span = self._spans[sequence]
        slots = min(slots, (span.end + self.num_free) * self._page_size)
        while slots >= at_least and span.end < pages_for(slots, self._page_size):
            page = sequence.pages[span.end]
            if page not in self._twins:  # Otherwise it has one left from its last use.
                self._twins[page] = self._take_twin()
            self._unsent[page] = self._twins[page]
            self._hold(page)
            span.end += 1
        return slots

    def release(self, sequence: Sequence) -> None:
        span = self._spans.pop(sequence)
        for page in sequence.pages[span.start : span.end]:
            self._let_go(page)

    def take_unsent(self) -> list[tuple[int, int]]:
        """Returns pages with their new twins."""
        unsent, self._unsent = self._unsent, {}
        return list(unsent.items())

    def _first_needed(self, position: int) -> int:
        """This keeps one token more than the window, which a drafter that reads the target's cache may see."""
        return max(0, position - self._window) // self._page_size

    def _take_twin(self) -> int:
        return self._blank.pop() if self._blank else self._twins.pop(self._idle.popitem(last=False)[0])

    def _hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def _let_go(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if self._allocator.is_registered(page):
            self._idle[page] = None
        else:
            self._blank.append(self._twins.pop(page))
