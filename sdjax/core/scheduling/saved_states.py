"""The prefix cache of recurrent layers: a few states, each saved at the end of a page. No JAX.

A sequence can go on from a prefix only where a state was saved. A state weighs as much as thousands of tokens' keys and
values, so a prompt saves at most two: at its last page boundary, for the next turn of a chat and for its other choices,
and where it parts from a cached text. Only a prompt's chunk saves, so no saved state has run past a stop string.
"""

import collections

from sdjax.core.scheduling.limits import Limits
from sdjax.core.scheduling.prefix_cache import PrefixCache
from sdjax.core.scheduling.sequence import Sequence


class SavedStates:
    """It is part of the scheduler. A state is named by the digest of the page that it ends."""

    def __init__(self, limits: Limits, prefixes: PrefixCache) -> None:
        self._page_size = limits.page_size
        self._all_rows = range(limits.rows, limits.rows + limits.saved_states)
        self._prefixes = prefixes
        self._due: dict[Sequence, dict[int, bytes]] = {}  # Each has these states still to save, by their length.
        self._planned: set[bytes] = set()  # The step that is being planned saves these, at its end.
        self._restores: list[tuple[int, int]] = []
        self._saves: list[tuple[int, int]] = []
        self.forget_all()

    def forget_all(self) -> None:
        self._rows: collections.OrderedDict[bytes, int] = collections.OrderedDict()  # The least recently used is first.
        self._free_rows = list(self._all_rows)

    def usable_prefix(self, sequence: Sequence, pages: int) -> int:
        """Returns how many of its first `pages`, which are cached, end with a saved state."""
        usable = (count for count in range(pages, 0, -1) if self._is_saved(self._prefixes.digest(sequence, count)))
        return next(usable, 0)

    def is_worth_a_wait(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to save the state at this one's last page boundary."""
        pages = (len(sequence.tokens) - 1) // self._page_size
        if not pages or sequence.given.salt is None or sequence.scores_prompt:
            return False
        digest = self._prefixes.digest(sequence, pages)
        is_coming = digest in self._planned or any(digest in due.values() for due in self._due.values())
        return is_coming and not self._is_saved(digest)

    def admit(self, sequence: Sequence, shared: int, matched: int) -> None:
        """It goes on from `shared` pages, though the keys and values of `matched` pages were cached."""
        if shared:
            digest = self._prefixes.digest(sequence, shared)
            self._rows.move_to_end(digest)
            self._restores.append((self._rows[digest], sequence.row))
        if sequence.given.salt is not None:
            ends = sorted({matched, (len(sequence.tokens) - 1) // self._page_size})
            due = {pages * self._page_size: self._prefixes.digest(sequence, pages) for pages in ends if pages > shared}
            self._due[sequence] = due

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Ends a chunk at the next state that the sequence is to save, if it comes so far."""
        due = self._due.get(sequence)
        if not due or end < min(due):
            return end
        end = min(due)
        digest = due.pop(end)
        if digest not in self._rows:
            self._rows[digest] = self._free_rows.pop() if self._free_rows else self._rows.popitem(last=False)[1]
            self._planned.add(digest)
            self._saves.append((sequence.row, self._rows[digest]))
        return end

    def release(self, sequence: Sequence) -> None:
        self._due.pop(sequence, None)

    def take_copies(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Returns the rows to copy from and to, before the step and after it."""
        copies = self._restores, self._saves
        self._restores = []
        self._saves = []
        self._planned = set()
        return copies

    def _is_saved(self, digest: bytes) -> bool:
        return digest in self._rows and digest not in self._planned
