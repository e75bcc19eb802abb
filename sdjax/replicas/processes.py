"""Replicas as child processes on this machine.

They are new interpreters, which never import the user's script, so that needs no guard for `__main__`.
"""

import collections
import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from sdjax.ops import cuda, native
from sdjax.replicas.worker import Link, Reply, Worker

_CHILD = "import sys; from sdjax.replicas.processes import serve; serve(int(sys.argv[1]))"


def start_processes(count: int, gpus_each: int) -> list[Link]:
    threads = os.environ.get("SDJAX_NUM_THREADS") or str(max(1, native.thread_count() // count))
    common = {"SDJAX_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return [_Process(common | own) for own in _gpu_shares(count, gpus_each)]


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
    """A `Link`. Threads do its reading and writing, so an interrupt cannot cut a message in two."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD, str(theirs.fileno())],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the front end alone.
            )
        self._owner = os.getpid()
        self._connection = Connection(ours.detach())
        self._calls: queue.SimpleQueue[tuple[bytes, Future[Reply]] | None] = queue.SimpleQueue()
        self._unanswered: collections.deque[Future[Reply]] = collections.deque()
        self._has_ended = False
        self._ending = threading.Lock()
        for target in (self._send, self._receive):
            threading.Thread(target=target, name="sdjax-replica", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Reply]:
        future: Future[Reply] = Future()
        self._calls.put((cloudpickle.dumps((method, *arguments)), future))
        return future

    def close(self) -> None:
        """A replica has nothing to save. Its group may hold a compiler that it has started."""
        if os.getpid() == self._owner and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._calls.put(None)

    def _send(self) -> None:
        while call := self._calls.get():
            with self._ending:
                self._unanswered.append(call[1])
                if self._has_ended:
                    self._fail_unanswered()
                    continue
            with contextlib.suppress(OSError):  # The other thread finds that the process has ended.
                self._connection.send_bytes(call[0])
            del call  # It may hold a whole tensor.

    def _receive(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    reply = pickle.loads(self._connection.recv_bytes())
                    self._unanswered.popleft().set_result(reply)
        finally:
            with self._ending:
                self._has_ended = True
                self._fail_unanswered()

    def _fail_unanswered(self) -> None:
        while self._unanswered:
            self._unanswered.popleft().set_exception(ConnectionError("its process has ended"))


def serve(descriptor: int) -> None:
    """This is all that a child does. It ends as soon as its parent does, even in the middle of a call."""
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                calls.put(connection.recv_bytes())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    worker = Worker()
    while True:
        connection.send_bytes(pickle.dumps(worker.answer(*pickle.loads(calls.get()))))
