"""The thread that steps an `AsyncLLM`'s engine, and the way from it to event loops."""

import asyncio
import collections
import concurrent.futures
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sdjax.core.messages import PARTS
from sdjax.errors import EngineAsleepError, EngineDeadError, EngineNotReadyError
from sdjax.frontend.llm_engine import SHUT_DOWN, LLMEngine
from sdjax.frontend.outputs import Inbox, RequestState
from sdjax.outputs import RequestOutput
from sdjax.sampling_params import RequestOutputKind

logger = logging.getLogger(__name__)

Placed = list[tuple[int, RequestOutput]]  # Each output stands with its request's place in the stream.

_POLL = 0.05  # While requests cannot run, the thread looks this often whether another caller has changed that.


class OutputStream:
    """The outputs of some requests, for one consumer. Only its event loop calls its methods."""

    def __init__(self, requests: list[RequestState]) -> None:
        self.requests = requests
        self.unfinished = len(requests)  # The consumer has not had the last output of this many.
        self.loop = asyncio.get_running_loop()
        self._outputs: Placed = []
        self._cumulative: dict[int, int] = {}  # By place, this is where such a request's output stands in that list.
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    async def read(self) -> Placed:
        """Returns all that has come since the last call, once there is any."""
        if not self._failure:
            await self._changed.wait()
        if self._failure and not self._outputs:
            raise self._failure
        self._changed.clear()
        outputs, self._outputs = self._outputs, []
        self._cumulative.clear()
        self.unfinished -= sum(output.finished for _, output in outputs)
        return outputs

    def put(self, place: int, output: RequestOutput | Exception) -> None:
        if isinstance(output, Exception):
            self._failure = output
        elif place in self._cumulative:  # It holds all that the unread one does.
            self._outputs[self._cumulative[place]] = place, output
        else:
            if self.requests[place].kind is RequestOutputKind.CUMULATIVE:
                self._cumulative[place] = len(self._outputs)
            self._outputs.append((place, output))
        self._changed.set()


class _Command(NamedTuple):
    run: Callable[[], Any]
    future: concurrent.futures.Future[Any]
    after_requests: bool = False


class EngineThread:
    """Other threads only `send` it commands, which run between steps. Its other methods are such commands."""

    def __init__(self, engine: LLMEngine) -> None:
        self.inbox = Inbox()
        self.failure: str | None = None  # This says why it has stopped serving.
        self.paused = False  # New requests are held back.
        self._engine = engine
        self._frozen = False  # No step runs.
        self._streams: dict[RequestState, tuple[OutputStream, int]] = {}  # These requests have outputs to come.
        self._held: dict[RequestState, None] = {}  # These came during a pause, and are not in the engine yet.
        self._when_drained: list[concurrent.futures.Future[None]] = []
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._after_requests: list[_Command] = []
        self._sending = threading.Lock()  # No command is queued after the thread has failed the last.
        self._thread = threading.Thread(target=self._run, name="sdjax-engine", daemon=True)
        self._thread.start()

    def send(self, command: Callable[[], Any], after_requests: bool = False) -> concurrent.futures.Future[Any]:
        """An exception from the command goes to the future. Only a failed step ends the thread.

        With `after_requests`, as for a sleep, it runs when the requests have ended. New ones are refused meanwhile.
        """
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        with self._sending:
            if self.failure:
                future.set_exception(EngineDeadError(self.failure))
            else:
                self._commands.put(_Command(command, future, after_requests))
        return future

    def stop(self, wait: bool) -> None:
        """Any thread may call it. Unfinished requests are aborted."""
        self._commands.put(_Command(self._stop, concurrent.futures.Future()))  # A finalizer must take no lock.
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def add(self, stream: OutputStream) -> None:
        if self.paused:
            self._held.update(dict.fromkeys(stream.requests))
        elif self._after_requests:
            raise EngineAsleepError(tuple(sorted(PARTS)))
        else:
            self._engine.submit(stream.requests)
        for place, request in enumerate(stream.requests):
            self._streams[request] = stream, place

    def abort(self, requests: Iterable[RequestState]) -> None:
        known = [request for request in requests if request in self._streams]
        for request in known:
            self._held.pop(request, None)
        self._engine.abort(known)

    def abort_ids(self, ids: set[str] | None) -> None:
        """None stands for all."""
        self.abort(request for request in self._streams if ids is None or request.request_id in ids)

    def pause(self, mode: str) -> concurrent.futures.Future[None]:
        """Returns a future that is done when no request runs any more."""
        self.paused = True
        self._frozen = mode == "keep"
        if mode == "abort":
            self._engine.abort(self.inbox.unfinished)
        self._when_drained.append(concurrent.futures.Future())
        return self._when_drained[-1]

    def resume(self) -> None:
        if self._held:
            self._engine.submit(self._held)
            self._held = {}
        self.paused = False
        self._frozen = False

    def _run(self) -> None:
        try:
            while not self.failure:
                self._obey()
                is_shut_down = self._engine.is_shut_down()
                self._deliver(self._step() if self._can_step() else self._engine.take(self.inbox))
                if is_shut_down:
                    self.failure = self.failure or SHUT_DOWN
                while self._after_requests and not self._can_step():
                    self._execute(self._after_requests.pop(0))
                if self._when_drained and (not self.paused or self._frozen or not self.inbox.unfinished):
                    _settle(self._when_drained, None)
        except BaseException as error:
            logger.exception("The engine has died")
            self.failure = f"the engine has died ({type(error).__name__}); see the log"
        self._fail_everything()

    def _can_step(self) -> bool:
        return bool(self.inbox.unfinished) and not self._frozen and not self._engine.is_keeping_requests()

    def _obey(self) -> None:
        """Runs the commands that are queued. With nothing else to do, it waits for one."""
        commands = [self._commands.get() for _ in range(self._commands.qsize())]
        if not commands and not self._can_step():
            try:
                commands = [self._commands.get(timeout=_POLL if self._streams else None)]
            except queue.Empty:
                return
        for command in commands:
            if command.after_requests:
                self._after_requests.append(command)
            else:
                self._execute(command)

    def _execute(self, command: _Command) -> None:
        if self.failure:
            _settle([command.future], EngineDeadError(self.failure))
        elif command.future.set_running_or_notify_cancel():
            try:
                command.future.set_result(command.run())
            except Exception as error:
                command.future.set_exception(error)

    def _step(self) -> list[tuple[RequestState, RequestOutput | Exception]]:
        try:
            return list(self._engine.collect(self.inbox))
        except EngineNotReadyError as error:
            # Another caller has failed to change the weights. Later requests are served once that is put right.
            self._engine.abort(self.inbox.unfinished)
            return [(request, error) for request, _ in self._engine.take(self.inbox)]

    def _deliver(self, outputs: Iterable[tuple[RequestState, RequestOutput | Exception]]) -> None:
        """Wakes each event loop once."""
        by_loop = collections.defaultdict(list)
        for request, output in outputs:
            is_last = isinstance(output, Exception) or output.finished
            stream, place = self._streams.pop(request) if is_last else self._streams[request]
            by_loop[stream.loop].append((stream, place, output))
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_put_all, deliveries)
            except RuntimeError:  # The loop has been closed, so nobody listens.
                self.abort([stream.requests[place] for stream, place, _ in deliveries])

    def _stop(self) -> None:
        self.abort_ids(None)
        self.failure = "this AsyncLLM has been shut down"

    def _fail_everything(self) -> None:
        error = EngineDeadError(self.failure)
        self._deliver([(request, error) for request in self._streams])
        _settle(self._when_drained, error)
        _settle([command.future for command in self._after_requests], error)
        with self._sending:
            _settle([self._commands.get().future for _ in range(self._commands.qsize())], error)
        self._engine.abort(self.inbox.unfinished)


def _put_all(deliveries: list[tuple[OutputStream, int, RequestOutput | Exception]]) -> None:
    for stream, place, output in deliveries:
        stream.put(place, output)


def _settle(futures: list[concurrent.futures.Future[Any]], error: Exception | None) -> None:
    """Empties the list."""
    while futures:
        future = futures.pop()
        if not future.set_running_or_notify_cancel():
            continue
        if error:
            future.set_exception(error)
        else:
            future.set_result(None)
