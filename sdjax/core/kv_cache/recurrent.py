"""The states of recurrent layers: one in each sequence's row, and a few checkpoints for the prefix cache.

A sequence can go on from a prefix only where a checkpoint was saved, which is at the end of a page. A state weighs as
much as thousands of tokens' keys and values, so a prompt saves at most two. One is near its end, for the next turn of a
chat and for its other choices. The other is at the junction where it parts from an earlier prompt. A decode step
saves none, since its state may have taken in accepted tokens past a stop string, which the sequence does not keep.

Each step of an agent's task extends the prompt before it, and supersedes that prompt's checkpoint. The task's first
checkpoint stays, since chat templates rewrite all of a task, without its reasoning, once the user asks again.
"""

import collections
import sys
from typing import NamedTuple

from sdjax.core.kv_cache.group import CacheGroup, PrefixHit
from sdjax.core.limits import Limits
from sdjax.core.scheduler_output import CacheUpdates
from sdjax.core.sequence import Sequence

# A chat's next turn may rewrite the last tokens of a prompt, such as those that open the answer's reasoning.
_UNSETTLED_TOKENS = 6


class _Checkpoint(NamedTuple):
    hashes: list[bytes]  # These are of all the pages before the state. The last is its key.
    is_junction: bool
    prompt_end: tuple[int, ...] = ()  # The prompt went on with these tokens, and one that may merge with the next.
    task: bytes = b""  # This is the key of the task's first checkpoint.


class _Saved(NamedTuple):
    row: int  # Checkpoints lie in further rows, after those of the running sequences.
    checkpoint: _Checkpoint
    is_superseded: bool = False


class RecurrentGroup(CacheGroup):
    """Chooses where to save checkpoints, and which to evict."""

    def __init__(self, limits: Limits) -> None:
        self._page_size = limits.page_size
        self._all_rows = range(limits.rows, limits.rows + limits.saved_states)
        self._to_save: dict[Sequence, list[_Checkpoint]] = {}  # Each list has the nearest first.
        self._being_saved: set[bytes] = set()  # The step that is being scheduled saves these, at its end.
        self._restores: list[tuple[int, int]] = []
        self._saves: list[tuple[int, int]] = []
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> None:
        self._saved: collections.OrderedDict[bytes, _Saved] = collections.OrderedDict()  # The first goes next.
        self._free_rows = list(self._all_rows)

    def longest_hit(self, sequence: Sequence, pages: list[int]) -> int:
        """Returns the length of the longest prefix that ends at a checkpoint."""
        hashes = sequence.page_hashes(len(pages), self._page_size)
        return next((count for count in range(len(pages), 0, -1) if self._is_ready(hashes[count - 1])), 0)

    def should_wait(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to save a checkpoint that takes this one further than any other."""
        coming = self._being_saved | {checkpoint.hashes[-1] for checkpoint in self._planned()}
        if not coming or sequence.given.salt is None or sequence.scores_prompt:
            return False
        usable_pages = (len(sequence.tokens) - 1) // self._page_size
        for key in reversed(sequence.page_hashes(usable_pages, self._page_size)):
            if self._is_ready(key):
                return False
            if key in coming:
                return True
        return False

    def admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Restores the state at the end of the hit, and plans where to save new checkpoints."""
        if sequence.given.salt is None:
            return True
        shared = len(hit.pages)
        settled = (len(sequence.tokens) - _UNSETTLED_TOKENS) // self._page_size
        hashes = sequence.page_hashes(max(settled, hit.matched), self._page_size)
        to_save = []
        if shared < hit.matched < settled and self._is_junction(hashes[: hit.matched]):
            to_save.append(_Checkpoint(hashes[: hit.matched], is_junction=True))
        restored = self._saved[hashes[shared - 1]] if shared else None
        task = restored.checkpoint.task if restored and self._extends(sequence, restored.checkpoint) else b""
        if shared < settled:
            prompt_end = tuple(sequence.tokens[settled * self._page_size : -1])
            to_save.append(_Checkpoint(hashes[:settled], False, prompt_end, task or hashes[settled - 1]))
        self._to_save[sequence] = to_save
        if restored:
            key = hashes[shared - 1]
            self._restores.append((restored.row, sequence.row))
            if not to_save or restored.checkpoint.is_junction:
                self._saved[key] = restored._replace(is_superseded=False)
                self._saved.move_to_end(key)
            elif key != task:  # A new question also supersedes the task that began here.
                for old in [key, *(other for other, saved in self._saved.items() if saved.checkpoint.task == key)]:
                    self._saved[old] = self._saved[old]._replace(is_superseded=True)
                    self._saved.move_to_end(old, last=False)
        return True

    def allocate(self, sequence: Sequence, tokens: int) -> int:
        """A state does not grow, so any number of tokens has room."""
        return sys.maxsize

    def end_chunk(self, sequence: Sequence, end: int) -> int:
        """Ends the chunk at the sequence's next checkpoint, if it comes so far, and has the step save that."""
        to_save = self._to_save.get(sequence)
        if not to_save or end < len(to_save[0].hashes) * self._page_size:
            return end
        checkpoint = to_save.pop(0)
        key = checkpoint.hashes[-1]
        if key not in self._saved:
            row = self._take_row()
            if checkpoint.task in self._saved:
                self._saved.move_to_end(checkpoint.task)
            self._saved[key] = _Saved(row, checkpoint)
            self._being_saved.add(key)
            self._saves.append((sequence.row, row))
        return len(checkpoint.hashes) * self._page_size

    def free(self, sequence: Sequence) -> None:
        self._to_save.pop(sequence, None)

    def take_updates(self, updates: CacheUpdates, rows: list[int]) -> CacheUpdates:
        updates = updates._replace(restores=self._restores, saves=self._saves)
        self._restores = []
        self._saves = []
        self._being_saved = set()
        return updates

    def _take_row(self) -> int:
        """Returns a row for a checkpoint, and evicts the least recently used if none is free.

        If that is the latest of an agent's task, which its next step needs, the start of some task goes instead.
        """
        if self._free_rows:
            return self._free_rows.pop()
        key, oldest = next(iter(self._saved.items()))
        if not oldest.is_superseded and oldest.checkpoint.task not in (key, b""):
            tasks = (saved.checkpoint.task for other, saved in self._saved.items() if saved.checkpoint.task != other)
            key = next(filter(self._is_ready, tasks), key)
        return self._saved.pop(key).row

    def _extends(self, sequence: Sequence, checkpoint: _Checkpoint) -> bool:
        """Whether the sequence begins with all of the prompt that saved the checkpoint."""
        start = len(checkpoint.hashes) * self._page_size
        return tuple(sequence.tokens[start : start + len(checkpoint.prompt_end)]) == checkpoint.prompt_end

    def _is_ready(self, key: bytes) -> bool:
        return key in self._saved and key not in self._being_saved

    def _planned(self) -> list[_Checkpoint]:
        return [checkpoint for to_save in self._to_save.values() for checkpoint in to_save]

    def _is_junction(self, hashes: list[bytes]) -> bool:
        """Whether an earlier prompt went on past these pages. The end of a cached answer is no junction."""
        count = len(hashes)
        others = [saved.checkpoint for saved in self._saved.values()] + self._planned()
        return any(len(other.hashes) > count and other.hashes[count - 1] == hashes[-1] for other in others)
