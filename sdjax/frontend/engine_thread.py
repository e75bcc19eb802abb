"""The thread that steps an `AsyncLLM`'s engine, and the way from it to event loops."""

import asyncio
import collections
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from sdjax.core.messages import PARTS
from sdjax.errors import EngineAsleepError, EngineDeadError, EngineNotReadyError
from sdjax.frontend.llm_engine import SHUT_DOWN, LLMEngine
from sdjax.frontend.outputs import Inbox, RequestState
from sdjax.outputs import RequestOutput
from sdjax.sampling_params import RequestOutputKind

logger = logging.getLogger(__name__)

Placed = list[tuple[int, RequestOutput]]  # Each output, with its request's place in the stream.

_POLL = 0.05  # While requests cannot run, the thread looks this often whether another caller has changed that.


class OutputStream:
    """The outputs of some requests, for one consumer. Only its event loop calls its methods."""

    def __init__(self, requests: list[RequestState]) -> None:
        self.requests = requests
        self.unfinished = len(requests)  # The consumer has not had the last output of this many.
        self.loop = asyncio.get_running_loop()
        self._outputs: Placed = []
        self._cumulative: dict[int, int] = {}  # The index in `_outputs` of each cumulative request's unread output.
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    async def read(self) -> Placed:
        """Waits for an output, and returns all that have come since the last call."""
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
        """Adds the output of the request at this place, or the error that ends the stream."""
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
    future: Future[Any]
    after_requests: bool = False


class EngineThread:
    """Steps an engine, and delivers its outputs to streams.

    Other threads only `send` it commands, which run between steps, or `stop` it. Its other methods are such
    commands.
    """

    def __init__(self, engine: LLMEngine) -> None:
        self.inbox = Inbox()
        self.failure: str | None = None  # Why it has stopped serving.
        self.paused = False  # New requests are held back.
        self._engine = engine
        self._frozen = False  # No step runs.
        self._streams: dict[RequestState, tuple[OutputStream, int]] = {}  # The requests that have outputs to come.
        self._held: dict[RequestState, None] = {}  # The requests that came during a pause. The engine lacks them.
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._after_requests: list[_Command] = []  # These run once no request can step.
        self._after_pause: list[_Command] = []  # These run once a pause has taken effect, or has ended.
        self._sending = threading.Lock()  # No command is queued after the thread has failed the last.
        self._thread = threading.Thread(target=self._run, name="sdjax-engine", daemon=True)
        self._thread.start()

    def send(self, command: Callable[[], Any], after_requests: bool = False) -> Future[Any]:
        """Queues a command, and returns the future of its result or exception. Only a failed step ends the thread.

        With `after_requests`, as for a sleep, it runs when the requests have ended. New ones are refused meanwhile.
        """
        future: Future[Any] = Future()
        with self._sending:
            if self.failure:
                future.set_exception(EngineDeadError(self.failure))
            else:
                self._commands.put(_Command(command, future, after_requests))
        return future

    def stop(self, wait: bool) -> None:
        """Aborts the unfinished requests and ends the thread. Any thread may call it."""
        self._commands.put(_Command(self._stop, Future()))  # A finalizer must take no lock.
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def add(self, stream: OutputStream) -> None:
        """Submits a stream's requests to the engine, or during a pause holds them back."""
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
        """Aborts the requests with these ids, or with None all of them."""
        self.abort(request for request in self._streams if ids is None or request.request_id in ids)

    def pause(self, mode: str) -> Future[None]:
        """Holds new requests back. Returns a future that is done when no request runs any more."""
        self.paused = True
        self._frozen = mode == "keep"
        if mode == "abort":
            self._engine.abort(self.inbox.unfinished)
        self._after_pause.append(_Command(lambda: None, Future()))
        return self._after_pause[-1].future

    def resume(self) -> None:
        """Ends the pause, and submits the requests that it has held back."""
        if self._held:
            self._engine.submit(self._held)
            self._held = {}
        self.paused = False
        self._frozen = False

    def _run(self) -> None:
        try:
            while not self.failure:
                self._run_commands()
                is_shut_down = self._engine.is_shut_down()
                self._deliver(self._step() if self._can_step() else self._engine.take(self.inbox))
                if is_shut_down:
                    self.failure = self.failure or SHUT_DOWN
                while self._after_requests and not self._can_step():
                    self._execute(self._after_requests.pop(0))
                while self._after_pause and (not self.paused or self._frozen or not self.inbox.unfinished):
                    self._execute(self._after_pause.pop(0))
        except BaseException as error:
            logger.exception("The engine has died")
            self.failure = f"the engine has died ({type(error).__name__}); see the log"
        self._fail_everything()

    def _can_step(self) -> bool:
        return bool(self.inbox.unfinished) and not self._frozen and not self._engine.is_keeping_requests()

    def _run_commands(self) -> None:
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
        """Settles a command's future: by running it, or with an error if the thread has stopped serving."""
        if not command.future.set_running_or_notify_cancel():
            return
        try:
            if self.failure:
                raise EngineDeadError(self.failure)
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
        """Hands the outputs to their streams, waking each event loop once."""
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
        with self._sending:
            queued = [self._commands.get() for _ in range(self._commands.qsize())]
        for command in (*self._after_pause, *self._after_requests, *queued):
            self._execute(command)
        self._engine.abort(self.inbox.unfinished)


def _put_all(deliveries: list[tuple[OutputStream, int, RequestOutput | Exception]]) -> None:
    for stream, place, output in deliveries:
        stream.put(place, output)
