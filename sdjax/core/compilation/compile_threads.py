"""The two threads on which programs are traced and compiled. A caller only ever waits, so Ctrl-C reaches it at once."""

import atexit
import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from sdjax._utils.command import exit_interrupted

_Result = TypeVar("_Result")

_exiting = threading.Event()


class CompileThread:
    """A thread that runs tasks in order."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._starting = threading.Lock()
        self._working = threading.Lock()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_busy(self) -> bool:
        return self._working.locked()

    def submit(self, task: Callable[[], _Result]) -> Future[_Result]:
        """Queues a task. Cancelling the future saves the work if it has not begun."""
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        future: Future[_Result] = Future()
        self._tasks.put((future, task))
        return future

    def wait_for_task(self) -> None:
        """Returns when the task that is running has ended. A forked child has no such thread."""
        if self._thread.is_alive():
            with self._working:
                pass

    def _serve(self) -> None:
        while True:
            self._run(*self._tasks.get())

    def _run(self, future: Future[_Result], task: Callable[[], _Result]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            with self._working:
                check_not_exiting()
                result = task()
        except BaseException as error:  # A user's proposer can raise anything.
            future.set_exception(error)
        else:
            future.set_result(result)


URGENT = CompileThread("sdjax-compiling")  # A request waits for these programs.
SPARE = CompileThread("sdjax-compiling-ahead")  # These only make steps faster.


def check_not_exiting() -> None:
    """Raises CancelledError if the process is ending. A task calls this between programs."""
    if _exiting.is_set():
        raise CancelledError("the process is ending")


@atexit.register
def _finish_current_programs() -> None:
    """Waits for the programs that are compiling, since XLA crashes if the interpreter is torn down meanwhile."""
    _exiting.set()
    try:
        URGENT.wait_for_task()
        SPARE.wait_for_task()
    except KeyboardInterrupt:
        exit_interrupted()
