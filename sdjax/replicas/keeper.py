"""Starts a replica again when it has ended, on a thread of its own, and brings it to the state of the others."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from sdjax.core.messages import CoreInfo
from sdjax.replicas.history import History
from sdjax.replicas.watch import Watched
from sdjax.replicas.worker import Link, Recipe, Reply, Status

logger = logging.getLogger(__name__)

_MOST_DEATHS = 5  # It is given up at this many in a row.
_STEADY = 600.0  # A replica that has served this many seconds starts that count again.
_BACKOFF = 1.0  # The wait before a start is 0 the first time, and then grows by this many seconds, squared.
_POLL = 0.05


class Offer(NamedTuple):
    """A new replica, which the router may take while the history still has this serial."""

    link: Watched
    serial: int
    status: Status
    info: CoreInfo


class Keeper:
    """It holds no reference to the router, so an engine that is dropped still ends its replicas."""

    def __init__(
        self, number: int, start: Callable[[], Link], recipe: Recipe, history: History, timeout: float
    ) -> None:
        self.offer: Offer | None = None
        self.taken: Watched | None = None  # The router has taken this one over.
        self.has_given_up = False
        self._number = number
        self._start = start
        self._recipe = recipe
        self._history = history
        self._timeout = timeout
        self._closed = threading.Event()
        self._starting = threading.Lock()  # No process starts once it is closed.
        self.link = Watched(start(), number, timeout)

    def keep(self, max_model_len: int) -> None:
        """From now on the replica is started again. A new one has to take requests of this length."""
        threading.Thread(target=self._run, args=[max_model_len], name="sdjax-replica-keeper", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with self._starting:
            self.link.close()

    def _run(self, max_model_len: int) -> None:
        deaths = 0
        while True:
            serving_since = time.monotonic()
            self.link.wait_for_end()
            if self._closed.is_set():
                return
            deaths = 1 if time.monotonic() - serving_since > _STEADY else deaths + 1
            self.offer = None
            if deaths == _MOST_DEATHS:
                logger.error("Replica %d is given up, after dying %d times: %s", self._number, deaths, self.link.cause)
                self.has_given_up = True
                return
            logger.error("Replica %d has died, and is started again: %s", self._number, self.link.cause)
            self._closed.wait(_BACKOFF * (deaths - 1) ** 2)
            # While the engine sleeps, a trainer may hold the memory that a start needs.
            while deaths > 2 and "weights" in self._history.state.asleep and not self._closed.wait(_POLL):
                pass
            try:
                self._start_again(max_model_len)
            except Exception as error:  # It fails as a first start can, and Ray has errors of its own.
                self.link.end(str(error))

    def _start_again(self, max_model_len: int) -> None:
        """Returns when the router has taken the new replica, or that has ended."""
        with self._starting:
            if self._closed.is_set():
                return
            self.link.close()  # Its memory has to be free.
            self.link = link = Watched(self._start(), self._number, self._timeout)
        applied = self._history.state.serial_of_files
        info = self._call("build", self._recipe, self._number).value
        if info.max_model_len < max_model_len:
            raise ValueError(f"it now has memory for only {info.max_model_len} tokens of {max_model_len}")
        if self._history.state.is_warm:
            self._call("warmup", False)
        while not link.wait_for_end(_POLL):
            state = self._history.state  # The router takes a replica before it changes this, so the order matters.
            if self.taken is link:
                return
            if self.offer and self.offer.serial == state.serial:
                continue
            for call in state.calls_after(applied):
                status = self._call(*call).status
            applied = state.serial
            if state.files not in (None, status.files):
                raise ValueError("the checkpoint's files are no longer those that the other replicas have read")
            if self.offer is None:
                logger.warning("Replica %d is back", self._number)
            self.offer = Offer(link, applied, status, info)

    def _call(self, method: str, *arguments: Any) -> Reply:
        reply = self.link.call(method, *arguments).result()
        if reply.error:
            raise reply.error
        return reply
