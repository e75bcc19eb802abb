"""Hands out the pages of the KV pool. Host side only."""

from collections.abc import Sequence


def pages_for(slots: int, page_size: int) -> int:
    return -(-slots // page_size)


class PageAllocator:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._free = list(reversed(range(num_pages)))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int] | None:
        """All `count` pages, or None if the pool is short."""
        if count > len(self._free):
            return None
        return [self._free.pop() for _ in range(count)]

    def release(self, pages: Sequence[int]) -> None:
        self._free.extend(reversed(pages))
