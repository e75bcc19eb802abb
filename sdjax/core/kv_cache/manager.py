"""The one owner of what sequences hold in the KV cache, and of the prefixes that it keeps for later ones.

A model's layers fall into up to three groups, each with its own kind of state:

    full       holds a page for every `page_size` tokens
    sliding    holds a page of a smaller pool only while it is within the window
    recurrent  holds one state, and can go on from a prefix only where a checkpoint of that was saved

A sequence has one page table, which is the full group's. The manager asks every group, and takes the least of their
answers: a prefix is a hit only as far as all of them can go on from it, and a token has room only if it has in all.

A page enters the prefix cache when it is full, under a hash of its tokens and images, of all before them, and of
the sequence's salt. A sequence whose salt is None shares nothing. A drafter with a KV cache has its own pool behind the
same page table. It may be behind the target, so the manager notes which cached pages are drafted, that is, filled in
the drafter's pool too.
"""

from sdjax.core.kv_cache.full import FullAttentionGroup
from sdjax.core.kv_cache.group import CacheGroup, PrefixHit
from sdjax.core.kv_cache.recurrent import RecurrentGroup
from sdjax.core.kv_cache.sliding import SlidingWindowGroup
from sdjax.core.limits import Limits
from sdjax.core.scheduler_output import CacheUpdates
from sdjax.core.sequence import Sequence


class KVCacheManager:
    """The methods stand in the order of a sequence's life."""

    def __init__(self, limits: Limits) -> None:
        self._page_size = limits.page_size
        self._drafter = limits.drafter
        self._drafted: set[int] = set()  # A page's entry is set when it enters the prefix cache.
        self._full = FullAttentionGroup(limits)
        self._groups: list[CacheGroup] = [self._full]
        self.pools = [self._full.pool]
        if limits.window:
            sliding = SlidingWindowGroup(limits, self._full.pool)
            self._groups.append(sliding)
            self.pools.append(sliding.pool)
        if limits.saved_states:  # It comes last, since its `admit` never fails and cannot be undone.
            self._groups.append(RecurrentGroup(limits))

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(1 - pool.num_free / pool.num_pages for pool in self.pools)

    def should_wait(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence will get a longer hit in a later step."""
        return any(group.should_wait(sequence) for group in self._groups)

    def longest_hit(self, sequence: Sequence) -> PrefixHit:
        """Returns the longest prefix of a waiting sequence that it need not compute."""
        pages = self._matching_pages(sequence)
        drafted = next((index for index, page in enumerate(pages) if page not in self._drafted), len(pages))
        if self._drafter.reads_features and self._drafter.may_prefill(len(sequence.tokens)):
            pages = pages[:drafted]  # The hidden states that it reads exist only while the target computes a token.
        matched = len(pages)

        # One group's cut may end the prefix where another cannot go on, so they are asked until all agree.
        while (usable := min(group.longest_hit(sequence, pages) for group in self._groups)) < len(pages):
            pages = pages[:usable]
        return PrefixHit(pages, matched, min(drafted, len(pages)) if self._drafter.shares_prefixes else 0)

    def admit(self, sequence: Sequence, hit: PrefixHit, tokens: int = 1) -> bool:
        """Starts a sequence, which has its row, from its hit.

        Returns False, and keeps nothing, without room for this many more tokens.
        """
        needed = len(hit.pages) * self._page_size + tokens
        if not all(group.admit(sequence, hit) for group in self._groups) or self.allocate(sequence, needed) < needed:
            self.free(sequence)
            return False
        sequence.cached_pages = len(hit.pages)
        sequence.drafted_pages = hit.drafted
        return True

    def take_page_table(self, sequence: Sequence) -> list[int]:
        """Returns the pages of a sequence that has just been admitted. `take_updates` gives only later ones."""
        return self._full.take_page_table(sequence)

    def allocate(self, sequence: Sequence, tokens: int, lookahead: int = 0) -> int:
        """Makes room for a sequence's first `tokens` tokens, if it can. Returns how many of them have room.

        The page table also grows to `lookahead` slots, which only the drafter writes. It gets all those pages or none.
        """
        self._full.allocate(sequence, max(tokens, lookahead))
        tokens = min(tokens, sequence.slots)
        sequence.room = min(group.allocate(sequence, tokens) for group in self._groups)
        return min(tokens, sequence.room)

    def allocate_chunk(self, sequence: Sequence, end: int) -> int:
        """Makes room for the chunk of a prompt that is being scheduled. Returns where it ends: at `end` or before."""
        end = self.allocate(sequence, end)
        for group in self._groups:
            end = group.end_chunk(sequence, end)
        return end

    def cache_full_pages(self, sequence: Sequence, computed: int, draft_computed: int) -> None:
        """Adds the full pages among a sequence's first `computed` tokens to the prefix cache.

        The tokens must have been read back, and a step that writes their keys and values must have been scheduled.
        The drafter has computed the first `draft_computed`.
        """
        full = computed // self._page_size
        drafted = min(full, draft_computed // self._page_size)
        more_are_drafted = drafted > sequence.drafted_pages
        if sequence.given.salt is None or (full <= sequence.cached_pages and not more_are_drafted):
            return
        start = sequence.drafted_pages if more_are_drafted else sequence.cached_pages
        sequence.cached_pages = max(sequence.cached_pages, full)
        sequence.drafted_pages = max(sequence.drafted_pages, drafted)
        hashes = sequence.page_hashes(full, self._page_size)
        for index in range(start, full):
            self._cache_page(sequence.pages[index], hashes[index], is_drafted=index < sequence.drafted_pages)

    def free_skipped(self, running: list[Sequence]) -> None:
        """Frees what the running sequences will never read again."""
        for group in self._groups:
            group.free_skipped(running)

    def free(self, sequence: Sequence) -> None:
        """Frees all that a sequence holds. What the prefix cache has of it stays until the room is needed."""
        for group in reversed(self._groups):  # The others find their parts by the page table.
            group.free(sequence)
        sequence.room = 0

    def take_updates(self, rows: list[int]) -> CacheUpdates:
        """Returns what the device has yet to be told, for a step that runs these rows."""
        updates = CacheUpdates()
        for group in self._groups:
            updates = group.take_updates(updates, rows)
        return updates

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix. Running sequences keep what they hold."""
        for group in self._groups:
            group.reset_prefix_cache()

    def _matching_pages(self, sequence: Sequence) -> list[int]:
        """Returns the cached pages that have the sequence's first tokens.

        Tokens whose logits are needed are left out: the last one, and those that still lack their prompt logprobs.
        """
        if sequence.given.salt is None:
            return []
        usable = len(sequence.prompt_logprobs or ()) if sequence.scores_prompt else len(sequence.tokens)
        pages = []
        for key in sequence.page_hashes((usable - 1) // self._page_size, self._page_size):
            page = self._full.pool.find(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def _cache_page(self, page: int, key: bytes, is_drafted: bool) -> None:
        """Adds a page to the prefix cache.

        It replaces a duplicate only if that lacks the drafter's keys and values, or has lost a group's part.
        """
        known = self._full.pool.find(key)
        if known is not None and known != page:
            adds_draft = is_drafted and known not in self._drafted
            if not adds_draft and not any(group.has_lost(known) for group in self._groups):
                return
        self._full.pool.register(page, key)
        if is_drafted:
            self._drafted.add(page)
        elif known != page:
            self._drafted.discard(page)
