"""Automatic prefix caching: which of a sequence's pages it can take from others, and which it offers them."""

from collections.abc import Iterator

from sdjax.core.kv_cache.block_pool import PageAllocator, page_digest
from sdjax.core.kv_cache.sliding import WindowPages
from sdjax.core.sequence import Sequence


class PrefixCache:
    """It is part of the scheduler."""

    def __init__(self, allocator: PageAllocator, page_size: int, windows: WindowPages | None) -> None:
        self._is_worn = windows.lacks_twin if windows else None
        self._allocator = allocator
        self._page_size = page_size

    def find(self, sequence: Sequence) -> tuple[list[int], int]:
        """Returns the pages of the longest known prefix, and how many of them the drafter has filled too.

        Tokens whose logits are needed are left out, the last one always.
        """
        if sequence.given.salt is None:
            return [], 0
        usable = len(sequence.prompt_logprobs or ()) if sequence.scores_prompt else len(sequence.tokens)
        return self._allocator.find(self._digests(sequence, 0, (usable - 1) // self._page_size))

    def offer(self, sequence: Sequence, computed: int, absorbed: int) -> None:
        """Registers the full pages among its first `computed` tokens, of which the drafter has `absorbed`.

        The tokens must have been read back, and a step that writes their keys and values must have been planned.
        """
        full = computed // self._page_size
        drafted = min(full, absorbed // self._page_size)
        more_are_drafted = drafted > sequence.drafted_pages
        if (full <= sequence.offered_pages and not more_are_drafted) or sequence.given.salt is None:
            return
        start = sequence.drafted_pages if more_are_drafted else sequence.offered_pages
        sequence.offered_pages = max(sequence.offered_pages, full)
        sequence.drafted_pages = max(sequence.drafted_pages, drafted)
        for index, digest in enumerate(self._digests(sequence, start, full), start):
            self._allocator.register(sequence.pages[index], digest, index < sequence.drafted_pages, self._is_worn)

    def path(self, sequence: Sequence, pages: int) -> list[bytes]:
        """Returns the digests of its first so many pages."""
        return list(self._digests(sequence, 0, pages))

    def _digests(self, sequence: Sequence, start: int, end: int) -> Iterator[bytes]:
        digests = sequence.digests
        for index in range(start, end):
            while len(digests) <= index:
                first = len(digests) * self._page_size
                previous = digests[-1] if digests else sequence.given.salt or b""
                digests.append(page_digest(previous, sequence.tokens[first : first + self._page_size]))
            yield digests[index]
