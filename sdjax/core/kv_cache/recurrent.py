"""The prefix cache of recurrent layers: a few states, each saved at the end of a page. No JAX.

A sequence can go on from a prefix only where a state was saved. A state weighs as much as thousands of tokens' keys and
values, so a prompt saves at most two. One is near its end, for the next turn of a chat and for its other choices. The
other is at the junction where it parts from an earlier prompt. Only a prompt's chunk saves, so no saved state has run
past a stop string.
"""

import collections
from typing import NamedTuple

from sdjax.core.kv_cache.full import PrefixCache
from sdjax.core.limits import Limits
from sdjax.core.sequence import Sequence

# A chat's next turn may rewrite the last tokens of a prompt, such as those that open the answer's reasoning.
_UNSETTLED_TOKENS = 6


class _Wanted(NamedTuple):
    path: list[bytes]  # These are the digests of all the pages before the state. The last is its name.
    is_junction: bool


class _Saved(NamedTuple):
    row: int
    wanted: _Wanted


class SavedStates:
    """It is part of the scheduler."""

    def __init__(self, limits: Limits, prefixes: PrefixCache) -> None:
        self._page_size = limits.page_size
        self._all_rows = range(limits.rows, limits.rows + limits.saved_states)
        self._prefixes = prefixes
        self._due: dict[Sequence, list[_Wanted]] = {}  # Each has these still to save, the nearest first.
        self._planned: set[bytes] = set()  # The step that is being planned saves these, at its end.
        self._restores: list[tuple[int, int]] = []
        self._saves: list[tuple[int, int]] = []
        self.forget_all()

    def forget_all(self) -> None:
        self._saved: collections.OrderedDict[bytes, _Saved] = collections.OrderedDict()  # The first is the next to go.
        self._free_rows = list(self._all_rows)

    def usable_prefix(self, sequence: Sequence, pages: int) -> int:
        """Returns how many of its first `pages`, which are cached, end with a saved state."""
        path = self._prefixes.path(sequence, pages)
        return next((count for count in range(pages, 0, -1) if self._is_ready(path[count - 1])), 0)

    def is_worth_a_wait(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to save a state that takes this one further than any other does."""
        coming = self._planned | {wanted.path[-1] for due in self._due.values() for wanted in due}
        if not coming or sequence.given.salt is None or sequence.scores_prompt:
            return False
        for digest in reversed(self._prefixes.path(sequence, (len(sequence.tokens) - 1) // self._page_size)):
            if self._is_ready(digest):
                return False
            if digest in coming:
                return True
        return False

    def admit(self, sequence: Sequence, shared: int, matched: int) -> None:
        """It goes on from `shared` pages, though the keys and values of `matched` pages were cached."""
        if sequence.given.salt is None:
            return
        settled = (len(sequence.tokens) - _UNSETTLED_TOKENS) // self._page_size
        path = self._prefixes.path(sequence, max(settled, matched))
        due = []
        if shared < matched < settled and self._leads_on(path[:matched]):
            due.append(_Wanted(path[:matched], is_junction=True))
        if shared < settled:
            due.append(_Wanted(path[:settled], is_junction=False))
        self._due[sequence] = due
        if shared:
            saved = self._saved[path[shared - 1]]
            self._restores.append((saved.row, sequence.row))
            is_superseded = bool(due) and not saved.wanted.is_junction  # It was a chat's last turn.
            self._saved.move_to_end(path[shared - 1], last=not is_superseded)

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Ends a chunk at the next state that the sequence is to save, if it comes so far."""
        due = self._due.get(sequence)
        if not due or end < len(due[0].path) * self._page_size:
            return end
        wanted = due.pop(0)
        digest = wanted.path[-1]
        if digest not in self._saved:
            row = self._free_rows.pop() if self._free_rows else self._saved.popitem(last=False)[1].row
            self._saved[digest] = _Saved(row, wanted)
            self._planned.add(digest)
            self._saves.append((sequence.row, row))
        return len(wanted.path) * self._page_size

    def release(self, sequence: Sequence) -> None:
        self._due.pop(sequence, None)

    def take_copies(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Returns the rows to copy from and to, before the step and after it."""
        copies = self._restores, self._saves
        self._restores = []
        self._saves = []
        self._planned = set()
        return copies

    def _is_ready(self, digest: bytes) -> bool:
        return digest in self._saved and digest not in self._planned

    def _leads_on(self, path: list[bytes]) -> bool:
        """Whether an earlier prompt went further this way. The end of a cached answer is no junction."""
        others = [saved.wanted for saved in self._saved.values()]
        others += [wanted for due in self._due.values() for wanted in due]
        return any(len(other.path) > len(path) and other.path[len(path) - 1] == path[-1] for other in others)
