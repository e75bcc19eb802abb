"""Which scope has which place in the drafter's state. The sequences of one scope learn from each other's text."""

import collections

from sdjax.core.messages import Scope
from sdjax.core.sequence import Sequence


class Scopes:
    """Gives each scope an index. A scope keeps it, and what was learned there, until another needs it.

    With `serves_one`, the drafter works only for index 0, which passes on whenever its holder has nothing running.
    """

    def __init__(self, count: int, serves_one: bool) -> None:
        self._serves_one = serves_one
        self._users = [0] * count
        self._holders: list[Scope | None] = [None] * count
        self._indices: dict[Scope, int] = {}
        self._idle = collections.OrderedDict.fromkeys(range(count))  # The first is the next to go.

    def acquire(self, sequence: Sequence) -> bool:
        """Gives the sequence its scope's index. Returns whether the scope is new to that index."""
        scope = sequence.given.scope
        held = self._indices.get(scope)
        index = next(iter(self._idle)) if held is None else held
        if self._serves_one and 0 in self._idle and index in self._idle:
            index = 0
        if index != held:
            self._vacate(held)
            self._vacate(index)
            self._holders[index] = scope
            self._indices[scope] = index
        self._idle.pop(index, None)
        self._users[index] += 1
        sequence.scope_index = index
        return index != held

    def release(self, sequence: Sequence) -> None:
        index = sequence.scope_index
        self._users[index] -= 1
        if not self._users[index]:
            self._idle[index] = None
            is_one_request = isinstance(sequence.given.scope, int)
            self._idle.move_to_end(index, last=not is_one_request)

    def _vacate(self, index: int | None) -> None:
        if index is not None and (holder := self._holders[index]) is not None:
            del self._indices[holder]
            self._holders[index] = None
