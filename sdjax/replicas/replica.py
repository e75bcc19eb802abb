"""The front end's record of one replica."""

import collections
import itertools
from collections.abc import Collection
from concurrent.futures import Future

import cachetools

from sdjax.core.messages import CoreInfo, CoreLoad, NewSequence
from sdjax.images import keys_between
from sdjax.replicas.keeper import Keeper, Offer
from sdjax.replicas.worker import Reply, Status

_STEPS_AHEAD = 2  # While the front end reads one step, the replica runs the next.
_KEPT_ADAPTERS = 16


def prefix_keys(sequence: NewSequence, page_size: int) -> list[int]:
    """Returns a key for each full page of the prompt, which stands for all the tokens and images up to there."""
    if sequence.salt is None:
        return []
    prompt = tuple(sequence.prompt)
    keys = [hash(sequence.salt)]
    for end in range(page_size, len(prompt), page_size):
        images = keys_between(sequence.images, end - page_size, end)
        keys.append(hash((keys[-1], prompt[end - page_size : end], images)))
    return keys[1:]


class Replica:
    """A replica's sequences, its steps in flight, and a guess at what it has cached."""

    def __init__(self, number: int, keeper: Keeper, page_size: int) -> None:
        self.number = number
        self.keeper = keeper
        self.link = keeper.link
        self.is_alive = True
        self.status = Status()
        self.ids: dict[int, None] = {}  # Its unfinished sequences, in order of arrival.
        self.steps: collections.deque[Future[Reply]] = collections.deque()  # Its steps in flight.
        self.awaited: Future[Reply] | None = None  # A control call, which an interrupt may leave in flight.
        self._page_size = page_size
        self._unsent: list[NewSequence] = []
        self._adapters = cachetools.LRUCache[bytes, None](_KEPT_ADAPTERS)  # The digests of those that it holds.
        self._prefixes = cachetools.LRUCache[int, None](1)  # The keys of the pages that it probably has.
        self._restarts = 0
        self._earlier_preemptions = 0  # Those of the processes that have died.

    def begin(self, info: CoreInfo) -> None:
        """Notes that its process has built a core, whose prefix cache is empty."""
        self._prefixes = cachetools.LRUCache(max(1, info.kv_cache_tokens // self._page_size))

    def take(self, offer: Offer) -> None:
        """Goes on with the new process that its keeper offers."""
        self._earlier_preemptions += self.status.load.preemptions
        self._restarts += 1
        self.begin(offer.info)
        self.awaited = None
        self.status = offer.status
        self.link = self.keeper.taken = offer.link
        self.is_alive = True

    @property
    def responds(self) -> bool:
        """Whether it, or a new process that is ready to take its place, gives signs of life. Any thread may ask."""
        offer = self.keeper.offer
        return self.link.responds or (offer is not None and offer.link.responds)

    def cached_pages(self, keys: list[int]) -> int:
        """Returns how many of a prompt's first pages it probably has."""
        return sum(1 for _ in itertools.takewhile(self._prefixes.__contains__, keys))

    def add(self, sequence: NewSequence, keys: list[int]) -> None:
        """Takes a sequence, which is sent with the next step."""
        self.ids[sequence.id] = None
        self._unsent.append(sequence)
        for key in reversed(keys):  # A prefix is forgotten from its end, as in the cache itself.
            self._prefixes[key] = None

    def abort(self, ids: Collection[int]) -> None:
        if own := self.ids.keys() & ids:
            self._unsent = [sequence for sequence in self._unsent if sequence.id not in own]
            for one in own:
                del self.ids[one]
            self.link.call("abort", own)

    def keep_busy(self) -> None:
        """Sends steps until enough are in flight, if it has any sequence."""
        while self.ids and len(self.steps) < _STEPS_AHEAD:
            added = [self._without_known_adapter(sequence) for sequence in self._unsent]
            self._unsent = []
            self.steps.append(self.link.call("advance", added, list(self._adapters)))

    def give_up(self) -> list[int]:
        """Drops its sequences and its steps in flight. Returns the sequences' ids."""
        ids = list(self.ids)
        self.steps.clear()
        self._unsent = []
        self._adapters = cachetools.LRUCache(_KEPT_ADAPTERS)
        self.ids = {}
        return ids

    def forget_prefixes(self) -> None:
        self._prefixes = cachetools.LRUCache(self._prefixes.maxsize)

    def load(self) -> CoreLoad:
        """Returns its load. Its last reply may be older than an abort, or than sequences that are still to be sent."""
        load = self.status.load
        running = min(load.running, len(self.ids))
        usage = load.kv_cache_usage if running else 0.0
        waiting = len(self.ids) - running
        preemptions = self._earlier_preemptions + load.preemptions
        return CoreLoad(running, waiting, usage, preemptions, load.programs, self.responds, self._restarts)

    def _without_known_adapter(self, sequence: NewSequence) -> NewSequence:
        """Returns the sequence to send, with only the digest of an adapter that the replica holds already."""
        if sequence.adapter is None:
            return sequence
        is_known = sequence.adapter.digest in self._adapters
        self._adapters[sequence.adapter.digest] = None
        return sequence._replace(adapter=sequence.adapter._replace(factors={})) if is_known else sequence
