"""The pages of layers with full attention, which a sequence holds from its first token to its last.

These pages are the sequence's page table, so every model has this group. The other groups and the drafter's pool are
indexed by the same page numbers.
"""

from sdjax.cache.pages import pages_for
from sdjax.core.kv_cache.group import CacheGroup, PrefixHit
from sdjax.core.kv_cache.page_pool import PagePool
from sdjax.core.limits import Limits
from sdjax.core.scheduler_output import CacheUpdates
from sdjax.core.sequence import Sequence


class FullAttentionGroup(CacheGroup):
    """Fills in `Sequence.pages` and `Sequence.slots`. Its pool finds a full page by the hash of its tokens."""

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.num_pages)
        self._page_size = limits.page_size
        self._unsent: dict[int, list[int]] = {}  # The device's page tables lack these, by row.

    def longest_hit(self, sequence: Sequence, pages: list[int]) -> int:
        return len(pages)

    def admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Shares the hit's pages, and allocates those of the whole rest of the prompt."""
        self.pool.hold(hit.pages)
        sequence.pages = list(hit.pages)
        sequence.slots = len(hit.pages) * self._page_size
        length = len(sequence.tokens)
        return self.allocate(sequence, length) >= length

    def allocate(self, sequence: Sequence, tokens: int) -> int:
        """Allocates all the missing pages, or none."""
        missing = pages_for(tokens, self._page_size) - len(sequence.pages)
        if missing > 0 and (pages := self.pool.allocate(missing)):
            sequence.pages += pages
            sequence.slots += missing * self._page_size
            self._unsent.setdefault(sequence.row, []).extend(pages)
        return sequence.slots

    def take_page_table(self, sequence: Sequence) -> list[int]:
        """Returns all the pages of a sequence that the device is about to be sent whole."""
        self._unsent.pop(sequence.row, None)
        return list(sequence.pages)

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self._unsent.pop(sequence.row, None)
        sequence.pages = []
        sequence.slots = 0

    def take_updates(self, updates: CacheUpdates, rows: list[int]) -> CacheUpdates:
        """A row that sits the step out keeps its new pages for a later one."""
        if not self._unsent:
            return updates
        return updates._replace(new_pages=[(row, self._unsent.pop(row)) for row in rows if row in self._unsent])

    def reset_prefix_cache(self) -> None:
        self.pool.evict_all()
