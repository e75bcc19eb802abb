"""The lock that callers of one engine share."""

import threading
import time


class YieldingLock:
    """Re-entrant. A plain lock would let a loop of steps take it again and again while another thread waits."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: set[int] = set()

    def __enter__(self) -> None:
        try:
            self._waiting.add(threading.get_ident())
            self._lock.acquire()
        finally:
            self._waiting.discard(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        before, deadline = len(self._waiting), time.monotonic() + 0.02  # a nested exit frees nothing, so do not insist
        while before and len(self._waiting) >= before and time.monotonic() < deadline:
            time.sleep(1e-4)
