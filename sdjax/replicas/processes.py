"""Replicas as child processes on this machine.

They are new interpreters, which never import the user's script, so that needs no guard for `__main__`. A pool of
`multiprocessing` or loky would leave resource trackers running after `shutdown`, and has no channel for a pulse.
"""

import contextlib
import functools
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from sdjax.ops.cpu import native
from sdjax.platform import cuda
from sdjax.replicas.worker import Link, Reply, Worker

_PATIENCE = 10.0  # A process that has been killed gets this many seconds to be gone.
_CHILD = "import sys; from sdjax.replicas.processes import serve; serve(*map(int, sys.argv[1:]))"


@contextlib.contextmanager
def process_starters(count: int, gpus_each: int) -> Iterator[list[Callable[[], Link]]]:
    """Yields a function for each replica, which starts it as often as it is called."""
    threads = os.environ.get("SDJAX_NUM_THREADS") or str(max(1, native.thread_count() // count))
    import_path = os.pathsep.join(map(os.path.abspath, sys.path))
    common = {**os.environ, "SDJAX_NUM_THREADS": threads, "PYTHONPATH": import_path}
    yield [functools.partial(_Process, common | own, os.getcwd()) for own in _gpu_shares(count, gpus_each)]


def _gpu_shares(count: int, each: int) -> list[dict[str, str]]:
    """Returns the environment that gives each replica its GPUs, if there are any."""
    found = 0 if os.environ.get("JAX_PLATFORMS") == "cpu" else cuda.gpu_count()
    if not found:
        return [{}] * count
    if count * each > found:
        raise ValueError(
            f"data_parallel_size={count} times tensor_parallel_size={each} needs {count * each} GPUs, but there are "
            f"{found}; lower them, or reach other machines with data_parallel_backend='ray'"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(found)]
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[index * each :][:each])} for index in range(count)]


class _Process:
    """A `Link` to a child process. Its pulse has a channel of its own, on which no large tensor is ever in the way."""

    waits_for_a_machine = False

    def __init__(self, environment: Mapping[str, str], folder: str) -> None:
        calls, their_calls = Pipe()
        pulses, their_pulses = Pipe()
        with their_calls, their_pulses:
            descriptors = their_calls.fileno(), their_pulses.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD, *map(str, descriptors)],
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the front end alone.
            )
        self._owner = os.getpid()
        self._calls = _Channel(calls)
        self._pulses = _Channel(pulses)

    def call(self, method: str, *arguments: Any) -> Future[Reply]:
        return self._calls.ask(cloudpickle.dumps((method, *arguments)))

    def pulse(self) -> Future[float]:
        return self._pulses.ask(b"")

    def close(self) -> None:
        """Kills the process's whole group, which may hold a compiler. A replica has nothing to save."""
        if os.getpid() == self._owner and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # One that hangs in a driver cannot be killed.
                self._process.wait(_PATIENCE)
        self._calls.close()
        self._pulses.close()


class _Channel:
    """Sends messages that are answered in order. Threads write and read them, so no interrupt cuts one in two."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._calls: queue.SimpleQueue[tuple[bytes, Future[Any]] | None] = queue.SimpleQueue()
        self._unanswered: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
        for target in (self._send, self._receive):
            threading.Thread(target=target, name="sdjax-replica", daemon=True).start()

    def ask(self, message: bytes) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((message, future))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _send(self) -> None:
        while call := self._calls.get():
            self._unanswered.put(call[1])
            with contextlib.suppress(OSError):  # The other thread finds that the process has ended.
                self._connection.send_bytes(call[0])
            del call  # It may hold a whole tensor.
        self._unanswered.put(None)

    def _receive(self) -> None:
        while future := self._unanswered.get():
            try:
                future.set_result(self._connection.recv())
            except (EOFError, OSError):
                future.set_exception(ConnectionError("its process has ended"))
            except Exception as error:  # Unpickling can raise anything.
                future.set_exception(error)


def serve(calls_descriptor: int, pulses_descriptor: int) -> None:
    """Runs a child: it answers calls and pulses. It ends as soon as its parent does, even in the middle of a call."""
    calls = Connection(calls_descriptor)
    pulses = Connection(pulses_descriptor)
    for connection in (calls, pulses):
        os.set_inheritable(connection.fileno(), False)
    worker = Worker()

    def answer_pulses() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                pulses.recv_bytes()
                pulses.send(worker.busy_seconds())
        os._exit(0)

    threading.Thread(target=answer_pulses, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        while True:
            calls.send(worker.answer(*calls.recv()))
    os._exit(0)
