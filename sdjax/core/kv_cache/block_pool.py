"""Hands out the pages of the KV pool, and finds full pages again by the tokens that they hold. Host side only."""

import array
import collections
import hashlib
from collections.abc import Callable, Iterable, Sequence


def page_digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and, through the digest of the page before it, by all earlier ones."""
    return hashlib.blake2b(previous + array.array("i", tokens).tobytes(), digest_size=20).digest()


class PageAllocator:
    """A registered page that nobody holds is free, but keeps its contents until the pool needs it."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # least recently used first
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._drafted: set[int] = set()  # registered pages that are filled in the drafter's pool too

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self, count: int) -> list[int] | None:
        """All `count` pages, or None if the pool is short."""
        if count > self.num_free:
            return None
        while count > len(self._blank):
            self._forget(next(iter(self._idle)))
        pages = [self._blank.pop() for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digests:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def is_registered(self, page: int) -> bool:
        return page in self._digests

    def register(self, page: int, digest: bytes, drafted: bool, is_worn: Callable[[int], bool] | None = None) -> None:
        """Of two pages with the same tokens the first is kept, unless only the second is drafted, or it `is_worn`."""
        known = self._pages.get(digest, page)
        if known != page:
            is_better = (drafted and known not in self._drafted) or (is_worn and is_worn(known))
            if not is_better:
                return
            self._forget(known)
        self._pages[digest], self._digests[page] = page, digest
        if drafted:
            self._drafted.add(page)

    def find(self, digests: Iterable[bytes]) -> tuple[list[int], int]:
        """The pages of the longest known prefix, and how many of them from the first are drafted."""
        pages, drafted = [], 0
        for index, digest in enumerate(digests):
            if digest not in self._pages:
                break
            pages.append(self._pages[digest])
            drafted += drafted == index and pages[-1] in self._drafted
        return pages, drafted

    def forget_all(self) -> None:
        for page in list(self._digests):
            self._forget(page)

    def _forget(self, page: int) -> None:
        del self._pages[self._digests.pop(page)]
        self._drafted.discard(page)
        if not self._holders[page]:
            del self._idle[page]
            self._blank.append(page)
