"""A thread for slow work that cannot be interrupted. The end of the process does not wait for it."""

import collections
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")

# llguidance follows references by recursion, so a long chain of them would overflow an ordinary stack.
# Only the part that is used takes memory.
_STACK_BYTES = 2**30 - 2**20
_STARTING = threading.Lock()  # The stack size is a setting of the whole process.


class Background:
    """Runs tasks in order, on a daemon thread that lives while there are any.

    A `ThreadPoolExecutor` would not do: the process waits for its thread at exit, and its stack has the usual size.
    """

    def __init__(self) -> None:
        self._tasks: collections.deque[Callable[[], None]] = collections.deque()  # The first is the one that runs.
        self._lock = threading.Lock()

    def submit(self, task: Callable[[], _Result]) -> Future[_Result]:
        """Queues a task and returns its future. Cancelling that saves the work if it has not begun."""
        future: Future[_Result] = Future()
        with self._lock:
            if not self._tasks:
                self._start_thread()
            self._tasks.append(functools.partial(_fulfil, future, task))
        return future

    def _start_thread(self) -> None:
        with _STARTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                threading.Thread(target=self._run, name="sdjax-grammars", daemon=True).start()
            finally:
                threading.stack_size(usual)

    def _run(self) -> None:
        with self._lock:
            task = self._tasks[0] if self._tasks else None
        while task:
            task()
            with self._lock:
                self._tasks.popleft()
                task = self._tasks[0] if self._tasks else None


def _fulfil(future: Future[_Result], task: Callable[[], _Result]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(task())
    except BaseException as error:  # A panic in llguidance is no Exception.
        future.set_exception(error)
