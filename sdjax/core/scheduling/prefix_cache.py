"""Automatic prefix caching: which of a request's pages it can take from others, and which it offers them."""

from collections.abc import Iterator

from sdjax.cache.allocator import PageAllocator, page_digest
from sdjax.core.scheduling.sequence import Request


class PrefixCache:
    def __init__(self, allocator: PageAllocator, page_size: int) -> None:
        self._allocator, self._page_size = allocator, page_size

    def find(self, request: Request) -> tuple[list[int], int]:
        """As `PageAllocator.find`. Tokens whose logits are needed are left out, the last one always."""
        if request.salt is None:
            return [], 0
        usable = len(request.prompt_logprobs or ()) if request.scores_prompt else len(request.tokens)
        return self._allocator.find(self._digests(request, 0, (usable - 1) // self._page_size))

    def offer(self, request: Request, computed: int, absorbed: int) -> None:
        """Registers the full pages among its first `computed` tokens, of which the drafter has `absorbed`.

        The tokens must have been read back, and a step that writes their keys and values must have been planned.
        """
        before, drafted_before = request.registered
        full = computed // self._page_size
        drafted = max(drafted_before, min(full, absorbed // self._page_size))
        if request.salt is None or (full <= before and drafted == drafted_before):
            return
        start = drafted_before if drafted > drafted_before else before
        for index, digest in enumerate(self._digests(request, start, full), start):
            self._allocator.register(request.pages[index], digest, index < drafted)
        request.registered = max(before, full), drafted

    def _digests(self, request: Request, start: int, end: int) -> Iterator[bytes]:
        digests, size = request.digests, self._page_size
        for index in range(start, end):
            while len(digests) <= index:
                tokens = request.tokens[len(digests) * size : (len(digests) + 1) * size]
                digests.append(page_digest(digests[-1] if digests else request.salt or b"", tokens))
            yield digests[index]
