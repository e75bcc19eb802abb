"""The pages of sliding-window layers, which a sequence holds only while they are within its window.

Those layers have smaller pools of their own. Before a page of the sequence's table is written, it is mapped to a
window page there. When the window has passed, the window page is free, but keeps its contents until the pool needs it.
So a prefix can be shared for as long as the window pages of its last window are left.
"""

import dataclasses

from sdjax.cache.pages import pages_for
from sdjax.core.kv_cache.group import CacheGroup, PrefixHit
from sdjax.core.kv_cache.page_pool import PagePool
from sdjax.core.limits import Limits
from sdjax.core.scheduler_output import CacheUpdates
from sdjax.core.sequence import Sequence


@dataclasses.dataclass
class _Span:
    """A sequence holds the window pages of `pages[start:end]`."""

    start: int
    end: int


class SlidingWindowGroup(CacheGroup):
    """Its pool finds a window page by the number of its page in `full_pool`."""

    def __init__(self, limits: Limits, full_pool: PagePool) -> None:
        assert limits.window
        self.pool = PagePool(limits.window_pages)
        self._full_pool = full_pool
        self._window = limits.window
        self._page_size = limits.page_size
        self._spans: dict[Sequence, _Span] = {}
        self._unsent: dict[int, int] = {}  # The device's window table lacks these, by page.

    def longest_hit(self, sequence: Sequence, pages: list[int]) -> int:
        """Returns the length of the longest prefix whose whole last window is left."""
        longest = 0
        run_start = 0  # Every page from this one on has its window page.
        for count, page in enumerate(pages, 1):
            if self.has_lost(page):
                run_start = count
            elif run_start <= self._first_in_window(count * self._page_size):
                longest = count
        return longest

    def admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Holds the hit's last window. It needs room for one whole window and for the next token."""
        cached = len(hit.pages) * self._page_size
        start = self._first_in_window(cached)
        self._spans[sequence] = _Span(start, len(hit.pages))
        self.pool.hold(map(self._window_page, hit.pages[start:]))
        needed = min(len(sequence.tokens), max(cached + 1, self._window))
        if pages_for(needed, self._page_size) - len(hit.pages) > self.pool.num_free:
            return False
        self.allocate(sequence, needed)
        return True

    def allocate(self, sequence: Sequence, tokens: int) -> int:
        span = self._spans[sequence]
        end = min(pages_for(tokens, self._page_size), span.end + self.pool.num_free)
        for page in sequence.pages[span.end : end]:
            self._unsent[page] = self._hold_window_page(page)
            span.end += 1
        return span.end * self._page_size

    def free_skipped(self, running: list[Sequence]) -> None:
        """Frees the pages that each window has passed. The device runs the steps in flight before any reuse."""
        for sequence in running:
            span = self._spans[sequence]
            next_position = len(sequence.tokens) - max(1, sequence.prefill_left)
            while span.start < self._first_in_window(next_position):
                self._release(sequence.pages[span.start])
                span.start += 1

    def free(self, sequence: Sequence) -> None:
        span = self._spans.pop(sequence, _Span(0, 0))
        for page in sequence.pages[span.start : span.end]:
            self._release(page)

    def take_updates(self, updates: CacheUpdates, rows: list[int]) -> CacheUpdates:
        window_pages = list(self._unsent.items())
        self._unsent.clear()
        return updates._replace(window_pages=window_pages)

    def has_lost(self, page: int) -> bool:
        return self.pool.find(page) is None

    def _first_in_window(self, position: int) -> int:
        """Returns the index of the first page that the token at this position reads.

        This keeps one token more than the window, which a drafter that reads the target's cache may see.
        """
        return max(0, position - self._window) // self._page_size

    def _window_page(self, page: int) -> int:
        window_page = self.pool.find(page)
        assert window_page is not None
        return window_page

    def _hold_window_page(self, page: int) -> int:
        """Returns the window page that is left from this page's last use, or else a new one."""
        if self.has_lost(page):
            allocated = self.pool.allocate(1)
            assert allocated
            window_page = allocated[0]
            self.pool.register(window_page, page)
        else:
            window_page = self._window_page(page)
            self.pool.hold([window_page])
        return window_page

    def _release(self, page: int) -> None:
        """Releases a page's window page. That stays cached only if the page itself is."""
        window_page = self._window_page(page)
        self.pool.release([window_page])
        if not self.pool.is_held(window_page) and not self._full_pool.is_registered(page):
            self.pool.evict(window_page)
