"""What the cache manager asks of each group of layers."""

import abc
from typing import NamedTuple

from sdjax.core.scheduler_output import CacheUpdates
from sdjax.core.sequence import Sequence


class PrefixHit(NamedTuple):
    """The part of a new sequence that the prefix cache has."""

    pages: list[int]  # Every group can go on from these, so the sequence shares them.
    matched: int  # This many pages had the same tokens, before the groups had their say.
    drafted: int  # This many of `pages`, from the first, also hold the drafter's keys and values.


class CacheGroup(abc.ABC):
    """Keeps the books for all the layers that have one kind of state."""

    @abc.abstractmethod
    def longest_hit(self, sequence: Sequence, pages: list[int]) -> int:
        """Returns how many of these cached pages, from the first, the sequence can go on from in these layers."""

    @abc.abstractmethod
    def admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Starts a sequence from its hit. Returns False if there is no room, and `free` then follows."""

    @abc.abstractmethod
    def allocate(self, sequence: Sequence, tokens: int) -> int:
        """Makes room for the sequence's first `tokens` tokens, if it can. Returns how many have room.

        That may be more than was asked for, since room comes in whole pages, or fewer if pages are short.
        """

    @abc.abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Gives back all that the sequence holds."""

    @abc.abstractmethod
    def take_updates(self, updates: CacheUpdates, rows: list[int]) -> CacheUpdates:
        """Adds what the device has yet to be told, for a step that runs these rows."""

    def free_skipped(self, running: list[Sequence]) -> None:
        """Gives back what these sequences will never read again."""
        return

    def end_chunk(self, sequence: Sequence, end: int) -> int:
        """Returns where the chunk of a prompt that is being scheduled has to end, which is `end` or before."""
        return end

    def should_wait(self, sequence: Sequence) -> bool:
        """Whether the sequence will get a longer hit if it is admitted in a later step."""
        return False

    def has_lost(self, page: int) -> bool:
        """Whether these layers have evicted their part of a page that the prefix cache still has."""
        return False

    def reset_prefix_cache(self) -> None:
        """Forgets all that it keeps for later sequences."""
        return
