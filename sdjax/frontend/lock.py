"""The lock that callers of one engine share."""

import collections
import threading
import time
from collections.abc import Callable

_PATIENCE = 0.02  # A thread that has freed the lock waits this many seconds, at most, for another to take it.


class YieldingLock:
    """A re-entrant lock whose holder, on release, lets a waiting thread go first.

    A plain lock would let a loop of steps take it again and again while another thread waits.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0  # Its holder has entered it this many times.
        self._waiting: set[int] = set()
        self._deferred: collections.deque[Callable[[], None]] = collections.deque()

    def run_after_current_work(self, task: Callable[[], None]) -> None:
        """Runs the task under the lock. If this thread is within the lock already, it runs when that work ends.

        A finalizer or a signal handler can start at any line, such as one in the middle of a step.
        """
        with self:
            self._deferred.append(task)

    def __enter__(self) -> None:
        try:
            self._waiting.add(threading.get_ident())
            self._lock.acquire()
        finally:
            self._waiting.discard(threading.get_ident())
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        is_outermost = self._depth == 1
        try:
            while is_outermost and self._deferred:
                self._deferred.popleft()()
        finally:
            self._depth -= 1
            self._lock.release()
        if is_outermost and self._waiting:
            self._let_another_in()

    def _let_another_in(self) -> None:
        before = len(self._waiting)
        deadline = time.monotonic() + _PATIENCE
        while before and len(self._waiting) >= before and time.monotonic() < deadline:
            time.sleep(1e-4)
