"""What the router knows of one replica, and its calls that are on their way."""

import collections
import itertools
from collections.abc import Collection
from concurrent.futures import Future

from sdjax.core.messages import CoreLoad, NewSequence
from sdjax.replicas.keeper import Keeper, Offer
from sdjax.replicas.worker import Reply, Status

_STEPS_AHEAD = 2  # While the front end reads one step, the replica runs the next.
_KEPT_ADAPTERS = 16


def prefix_keys(sequence: NewSequence, page_size: int) -> list[int]:
    """Returns a key for each full page of the prompt, which stands for all the tokens up to there."""
    if sequence.salt is None:
        return []
    prompt = tuple(sequence.prompt)
    pages = (prompt[end - page_size : end] for end in range(page_size, len(prompt), page_size))
    return list(itertools.accumulate(pages, lambda key, page: hash((key, page)), initial=hash(sequence.salt)))[1:]


class Replica:
    def __init__(self, number: int, keeper: Keeper) -> None:
        self.number = number
        self.keeper = keeper
        self.link = keeper.link
        self.is_alive = True
        self.status = Status()
        self.ids: dict[int, None] = {}  # Its unfinished sequences stand in order of arrival.
        self.steps: collections.deque[Future[Reply]] = collections.deque()  # These have not been read.
        self.awaited: Future[Reply] | None = None  # An interrupt may leave this call unread.
        self.cache_pages = 0
        self._unsent: list[NewSequence] = []
        self._adapters: collections.OrderedDict[bytes, None] = collections.OrderedDict()  # It has had these.
        self._prefixes: collections.OrderedDict[int, None] = collections.OrderedDict()  # It probably has these pages.
        self._restarts = 0
        self._earlier_preemptions = 0  # These were in its earlier lives.

    def take(self, offer: Offer, page_size: int) -> None:
        """Goes on with a new process."""
        self._earlier_preemptions += self.status.load.preemptions
        self._restarts += 1
        self.forget_prefixes()
        self.cache_pages = offer.info.kv_cache_tokens // page_size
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
        return sum(1 for _ in itertools.takewhile(self._prefixes.__contains__, keys))

    def add(self, sequence: NewSequence, keys: list[int]) -> None:
        self.ids[sequence.id] = None
        self._unsent.append(sequence)
        for key in reversed(keys):  # A prefix is forgotten from its end, as in the cache itself.
            _note_use(self._prefixes, key, self.cache_pages)

    def abort(self, ids: Collection[int]) -> None:
        if own := self.ids.keys() & ids:
            self._unsent = [sequence for sequence in self._unsent if sequence.id not in own]
            for one in own:
                del self.ids[one]
            self.link.call("abort", own)

    def keep_busy(self) -> None:
        while self.ids and len(self.steps) < _STEPS_AHEAD:
            added = [self._without_known_adapter(sequence) for sequence in self._unsent]
            self._unsent = []
            self.steps.append(self.link.call("advance", added, list(self._adapters)))

    def give_up(self) -> list[int]:
        """Returns its sequences, of which no update will be read any more."""
        ids = list(self.ids)
        self.steps.clear()
        self._unsent = []
        self._adapters.clear()
        self.ids = {}
        return ids

    def forget_prefixes(self) -> None:
        self._prefixes.clear()

    def load(self) -> CoreLoad:
        """Its last word may be older than an abort, or than sequences that it has yet to be sent."""
        load = self.status.load
        running = min(load.running, len(self.ids))
        usage = load.kv_cache_usage if running else 0.0
        waiting = len(self.ids) - running
        preemptions = self._earlier_preemptions + load.preemptions
        return CoreLoad(running, waiting, usage, preemptions, load.programs, self.responds, self._restarts)

    def _without_known_adapter(self, sequence: NewSequence) -> NewSequence:
        if sequence.adapter is None:
            return sequence
        is_known = sequence.adapter.digest in self._adapters
        _note_use(self._adapters, sequence.adapter.digest, _KEPT_ADAPTERS)
        return sequence._replace(adapter=sequence.adapter._replace(factors={})) if is_known else sequence


def _note_use(latest: collections.OrderedDict, key: object, most: int) -> None:
    latest[key] = None
    latest.move_to_end(key)
    if len(latest) > most:
        latest.popitem(last=False)
