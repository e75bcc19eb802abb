"""Finds out that a replica has died or hangs, on a thread of its own, and ends it."""

import concurrent.futures
import contextlib
import logging
import threading
from concurrent.futures import Future, InvalidStateError
from typing import Any

from sdjax.replicas.worker import Link, Reply

logger = logging.getLogger(__name__)

_PULSE = 0.5  # The seconds between two requests for a sign of life.
# A call, or the start of a process, may take this many times the timeout. Compiling is not counted.
_STEP_PATIENCE = 10


class Watched:
    """A link whose calls all come back: they fail as soon as it has ended, whatever state its process is in."""

    def __init__(self, link: Link, number: int, timeout: float) -> None:
        self.cause: str | None = None  # Why the replica has ended.
        self.silence = 0.0  # The seconds since it was due to give a sign of life.
        self._link = link
        self._number = number
        self._timeout = timeout
        self._unanswered: set[Future[Reply]] = set()
        self._ended = threading.Event()
        threading.Thread(target=self._watch, name="sdjax-replica-watch", daemon=True).start()

    @property
    def responds(self) -> bool:
        """Whether the replica lives, and has given a sign of life lately."""
        return self.cause is None and self.silence < self._timeout / 3

    def call(self, method: str, *arguments: Any) -> Future[Reply]:
        """Sends a call, and returns the future of its reply. That fails only if the replica has ended."""
        future: Future[Reply] = Future()
        # `end` sets the cause before it reads this set, so either it finds the future, or the cause is seen here.
        self._unanswered.add(future)
        future.add_done_callback(self._unanswered.discard)
        if self.cause:
            self.end(self.cause)
        else:
            self._link.call(method, *arguments).add_done_callback(lambda answer: self._pass_on(answer, future))
        return future

    def end(self, cause: str) -> None:
        """Fails every unanswered call, and has the process ended. It does not wait for that to be gone."""
        self.cause = self.cause or cause
        self._ended.set()
        for future in self._unanswered.copy():
            with contextlib.suppress(InvalidStateError):  # Another thread has just settled it.
                future.set_exception(ConnectionError(self.cause))

    def close(self) -> None:
        self.end("the engine has been shut down")
        self._link.close()

    def wait_for_end(self, seconds: float | None = None) -> bool:
        """Waits at most this long for the replica to end. Returns whether it has."""
        return self._ended.wait(seconds)

    def _pass_on(self, answer: Future[Reply], future: Future[Reply]) -> None:
        if error := answer.exception():
            return self.end(str(error))
        with contextlib.suppress(InvalidStateError):  # `end` has failed it.
            future.set_result(answer.result())

    def _watch(self) -> None:
        with contextlib.closing(self._link):
            try:
                self._wait_for_start()
                while not self.wait_for_end(_PULSE):
                    busy_seconds = self._answer_within(self._link.pulse(), timeouts=1)
                    if busy_seconds > _STEP_PATIENCE * self._timeout:
                        self.end(f"one call has taken {busy_seconds:.0f} s, with nothing compiling")
            except Exception as error:  # Ray has errors of its own.
                self.end(str(error))

    def _wait_for_start(self) -> None:
        pulse = self._link.pulse()
        may_queue = self._link.waits_for_a_machine
        if may_queue and not concurrent.futures.wait([pulse], self._timeout).done:
            logger.warning("Replica %d waits for the cluster to give it a machine", self._number)
        self._answer_within(pulse, float("inf") if may_queue else _STEP_PATIENCE)

    def _answer_within(self, pulse: Future[float], timeouts: float) -> float:
        """Returns the pulse's answer, or raises `TimeoutError` after so many timeouts.

        It counts its own short waits and not the clock, so a front end that was suspended blames nobody.
        """
        while not concurrent.futures.wait([pulse], _PULSE).done:
            self.silence += _PULSE
            if self.cause or self.silence >= timeouts * self._timeout:
                raise TimeoutError(f"it has given no sign of life for {self.silence:.0f} s")
        self.silence = 0.0
        return pulse.result()
