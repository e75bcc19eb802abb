"""Which LoRA adapter lies in which of the device's slots, and who may run while the slots are all in use."""

import collections
import itertools
from collections.abc import Iterable, Iterator

from sdjax.core.sequence import Sequence

_LOOK_AHEAD = 1024  # Only this many of the waiting sequences are considered.


class AdapterSlots:
    """Gives each running adapter a slot. An adapter stays in its slot until that is needed for another."""

    def __init__(self, count: int, patience: int) -> None:
        self._patience = patience  # A sequence that finds no slot lets this many others pass, and prolong its wait.
        self._users = [0] * count
        self._slots: collections.OrderedDict[bytes, int] = collections.OrderedDict()  # The latest to be used is last.
        self._passes = 0

    def admissible(self, waiting: Iterable[Sequence]) -> Iterator[Sequence]:
        """Yields those that could run now, in order. Sequences of the base model need no slot, so they always pass."""
        is_passing = False
        for sequence in itertools.islice(waiting, _LOOK_AHEAD):
            if not self._has_slot_for(sequence):
                is_passing = True
            elif not (is_passing and sequence.given.adapter and self._passes >= self._patience):
                yield sequence

    def acquire(self, sequence: Sequence, first_waiting: Sequence) -> bool:
        """Gives an admissible sequence its slot. Returns whether the adapter has yet to be put there."""
        adapter = sequence.given.adapter
        if adapter is None:
            return False
        self._passes += not self._has_slot_for(first_waiting)
        is_new = adapter.digest not in self._slots
        if is_new:
            self._slots[adapter.digest] = self._vacate()
            self._passes = 0
        self._slots.move_to_end(adapter.digest)
        sequence.adapter_slot = self._slots[adapter.digest]
        self._users[sequence.adapter_slot] += 1
        return is_new

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's hold on its slot. A step in flight runs before the slot is filled again."""
        if sequence.adapter_slot >= 0:
            self._users[sequence.adapter_slot] -= 1
            sequence.adapter_slot = -1

    def forget_all(self) -> None:
        """Empties every slot. No sequence may be running."""
        self._slots.clear()

    def _has_slot_for(self, sequence: Sequence) -> bool:
        adapter = sequence.given.adapter
        return adapter is None or adapter.digest in self._slots or 0 in self._users

    def _vacate(self) -> int:
        if len(self._slots) < len(self._users):
            return len(self._slots)
        return self._slots.pop(next(digest for digest, slot in self._slots.items() if not self._users[slot]))
