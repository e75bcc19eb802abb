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

_MOST_DEATHS = 5  # A replica is given up at this many in a row.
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
    """Starts one replica, and replaces it whenever it ends.

    It holds no reference to the router, so an engine that is dropped still ends its replicas.
    """

    def __init__(
        self, number: int, start: Callable[[], Link], recipe: Recipe, history: History, timeout: float
    ) -> None:
        self.offer: Offer | None = None
        self.taken: Watched | None = None  # The latest new replica that the router has taken.
        self.has_given_up = False
        self.excused_deaths = 0  # The deaths that were a request's fault. Only the router counts them.
        self._is_building = False
        self._applied = -1  # The new replica has had the history up to this serial.
        self._serving_since: float | None = None
        self._number = number
        self._start = start
        self._recipe = recipe
        self._history = history
        self._timeout = timeout
        self._closed = threading.Event()
        self._starting = threading.RLock()  # A finalizer may close it on the very thread that holds this.
        self.link = Watched(start(), number, timeout)

    def keep(self, engine: CoreInfo) -> None:
        """Begins to replace the replica when it ends. A new one has to take the engine's longest request."""
        self._engine = engine
        self._serving_since = time.monotonic()
        threading.Thread(target=self._run, name="sdjax-replica-keeper", daemon=True).start()

    @property
    def leaves_the_device_free(self) -> bool:
        """Whether no new replica holds a GPU's memory that it would not hold in the present state."""
        return self._engine.on_cpu or not self._is_building or self._applied == self._history.state.serial

    def close(self) -> None:
        self._closed.set()
        with self._starting:
            self.link.close()

    def _run(self) -> None:
        deaths = 0
        forgotten = 0  # The deaths before its last steady spell.
        while True:
            self.link.wait_for_end()
            if self._closed.is_set():
                return
            self.offer = None
            if self._serving_since and time.monotonic() - self._serving_since > _STEADY:
                forgotten = deaths - self.excused_deaths
            self._serving_since = None
            deaths += 1
            in_a_row = max(1, deaths - self.excused_deaths - forgotten)
            cause = self.link.cause
            self.has_given_up = in_a_row >= _MOST_DEATHS
            if self.has_given_up:
                logger.error("Replica %d is given up, after dying %d times: %s", self._number, in_a_row, cause)
                return
            logger.error("Replica %d has died, and is started again: %s", self._number, cause)
            self._closed.wait(_BACKOFF * (in_a_row - 1) ** 2)
            try:
                self._start_again()
            except Exception as error:  # It fails as a first start can, and Ray has errors of its own.
                self.link.end(str(error))
            self._is_building = False

    def _start_again(self) -> None:
        """Starts a new replica, and keeps it up with the history until the router takes it or it ends."""
        with self._starting:
            if self._closed.is_set():
                return
            self.link.close()  # Its memory has to be free.
            self.link = link = Watched(self._start(), self._number, self._timeout)
            if self._closed.is_set():
                link.close()
        self._call("drop_staged")  # Its process is there.
        self._applied = -1
        self._wait_for_the_device()
        applied = self._history.state.reloaded_at
        info = self._call("build", self._recipe, self._number).value
        if info.max_model_len < self._engine.max_model_len:
            raise ValueError(f"it now has memory for only {info.max_model_len} tokens of {self._engine.max_model_len}")
        if self._history.state.is_warm:
            self._call("warmup", False)
        while not link.wait_for_end(_POLL):
            state = self._history.state  # The router takes a replica before it changes this, so the order matters.
            if self.taken is link:
                return
            if self._applied != state.serial:
                for call in state.calls_after(applied):
                    status = self._call(*call).status
                self._applied = applied = state.serial
                self._offer(Offer(link, applied, status, info), has_same_files=state.files in (None, status.files))

    def _wait_for_the_device(self) -> None:
        """Waits while the engine sleeps, since its GPUs are then a trainer's.

        The flag is set before the state is read, so that no sleep can miss it.
        """
        self._is_building = True
        while not self._engine.on_cpu and self._history.state.asleep and not self.link.cause:
            self._is_building = False
            self.link.wait_for_end(_POLL)
            self._is_building = True

    def _offer(self, offer: Offer, has_same_files: bool) -> None:
        """Offers the new replica to the router, unless it has read other files than the rest have."""
        if not has_same_files and not self.has_given_up:
            logger.error(
                "Replica %d is left out until the weights are reloaded or all updated: the checkpoint's files are no "
                "longer those that the other replicas have read",
                self._number,
            )
        if has_same_files and self.offer is None:
            logger.warning("Replica %d is back", self._number)
            self._serving_since = time.monotonic()
        self.has_given_up = not has_same_files
        self.offer = offer if has_same_files else None

    def _call(self, method: str, *arguments: Any) -> Reply:
        """Calls the new replica, waits for its reply, and raises its error."""
        reply = self.link.call(method, *arguments).result()
        if reply.error:
            raise reply.error
        return reply
