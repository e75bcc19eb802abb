"""A pool of pages: a free list, reference counts, and a cache from which the least recently used page is evicted."""

import collections
from collections.abc import Hashable, Iterable, Sequence


class PagePool:
    """Hands out page numbers, and finds a page again by the key that it was registered under.

    A registered page that nobody holds counts as free, but keeps its contents until the pool has no other.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._ref_counts = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._evictable: collections.OrderedDict[int, None] = collections.OrderedDict()  # The first goes next.
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def allocate(self, count: int) -> list[int] | None:
        """Returns `count` pages, which the caller then holds, or None if fewer are free."""
        if count > self.num_free:
            return None
        while count > len(self._blank):
            self.evict(next(iter(self._evictable)))
        pages = [self._blank.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        """Adds a reference to each page."""
        for page in pages:
            self._ref_counts[page] += 1
            self._evictable.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        """Drops a reference to each page. The last goes first, so that a prefix is evicted from its end."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._key_of:
                self._evictable[page] = None
            else:
                self._blank.append(page)

    def is_held(self, page: int) -> bool:
        return self._ref_counts[page] > 0

    def is_registered(self, page: int) -> bool:
        return page in self._key_of

    def find(self, key: Hashable) -> int | None:
        """Returns the page that is registered under this key, if there is one."""
        return self._page_of.get(key)

    def register(self, page: int, key: Hashable) -> None:
        """Caches a held page under a key, in place of any other page that has the key."""
        previous = self._page_of.get(key, page)
        if previous != page:
            self.evict(previous)
        self._page_of[key] = page
        self._key_of[page] = key

    def evict(self, page: int) -> None:
        """Takes a registered page out of the cache. Whoever holds it keeps it."""
        del self._page_of[self._key_of.pop(page)]
        if not self._ref_counts[page]:
            del self._evictable[page]
            self._blank.append(page)

    def evict_all(self) -> None:
        for page in list(self._key_of):
            self.evict(page)
