"""The thread that steps the engine, and the way between it and the event loop."""

import asyncio
import concurrent.futures
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from sdjax.core.scheduling.sequence import Request
from sdjax.frontend.outputs import Job
from sdjax.llm import LLM
from sdjax.outputs import RequestOutput
from sdjax.serve.errors import Refusal
from sdjax.serve.options import ServeOptions

logger = logging.getLogger(__name__)

News = list[tuple[int, RequestOutput]]  # each with its job's place in the ticket

_POLL = 0.5  # seconds, while idle


class Ticket:
    """The jobs of one HTTP request. Only the event loop calls its methods."""

    def __init__(self, jobs: list[Job], streams: bool) -> None:
        self.jobs, self.streams, self.unfinished = jobs, streams, len(jobs)
        self.requests = [request for job in jobs for request in job.requests]
        self._news: News = []
        self._failure: Refusal | None = None
        self._changed = asyncio.Event()

    async def news(self) -> News:
        """All that has come since the last call, once there is any."""
        if not self._failure:
            await self._changed.wait()
        if self._failure and not self._news:
            raise self._failure
        self._changed.clear()
        news, self._news = self._news, []
        self.unfinished -= sum(output.finished for _, output in news)
        return news

    def add(self, place: int, output: RequestOutput) -> None:
        self._news.append((place, output))
        self._changed.set()

    def fail(self, failure: Refusal) -> None:
        self._failure = failure
        self._changed.set()


class Driver:
    """All that touches the engine runs on its thread, between steps. Public methods are the event loop's."""

    def __init__(self, llm: LLM, options: ServeOptions) -> None:
        self._llm, self._options = llm, options
        self.capacity = llm._engine.limits.rows + options.max_queued_requests
        self.ready = threading.Event()  # it has warmed up, or died
        self.failure: str | None = None
        self.draining = False
        self._tickets: set[Ticket] = set()  # the event loop's, as is the count of their choices
        self._load = 0
        self._commands: queue.SimpleQueue[tuple[Callable[[], Any] | None, Any]] = queue.SimpleQueue()
        self._owners: dict[Request, tuple[Ticket, int]] = {}  # of the requests in the engine
        self._dozing, self._busy_at = False, time.monotonic()  # it sleeps for want of work, and since when it has none
        self._thread = threading.Thread(target=self._run, name="sdjax-engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        self._commands.put((None, None))
        await asyncio.to_thread(self._thread.join)

    def check_health(self) -> None:
        if self.failure:
            raise Refusal(503, self.failure)
        if self.draining or not self.ready.is_set():
            raise Refusal(503, "the server is shutting down" if self.draining else "the engine is warming up")

    def check_room(self, choices: int = 1) -> None:
        self.check_health()
        if choices > self.capacity:
            raise Refusal(400, f"prompts times n is {choices}, but this server takes at most {self.capacity}", "n")
        if self._load + choices > self.capacity:
            raise Refusal(429, f"the queue is full, with {self._load} requests; try again later")

    async def submit(self, ticket: Ticket) -> None:
        """Whatever happens, `close` must follow."""
        self.check_room(len(ticket.requests))
        self._tickets.add(ticket)
        self._load += len(ticket.requests)
        await self.call(lambda: self._add(ticket))

    def close(self, ticket: Ticket) -> None:
        if ticket in self._tickets:
            self._tickets.remove(ticket)
            self._load -= len(ticket.requests)
            if ticket.unfinished:
                self._commands.put((lambda: self._abort(ticket.requests), concurrent.futures.Future()))

    async def call(self, function: Callable[[], Any]) -> Any:
        """A ValueError or a Refusal is the caller's. Any other exception ends the engine."""
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._commands.put((function, future))
        return await asyncio.wrap_future(future)

    async def sleep(self, level: int) -> None:
        def sleep() -> None:
            self._llm.sleep(level)
            self._dozing = False
            self._publish(list(self._owners))

        await self.call(sleep)

    async def wake_up(self, tags: list[str] | None) -> None:
        def wake_up() -> None:
            self._wake(tags)
            self._dozing, self._busy_at = self._dozing and self._llm.is_sleeping(), time.monotonic()

        await self.call(wake_up)

    async def abort_all(self) -> None:
        if not self.failure:
            await self.call(lambda: self._abort(list(self._owners)))

    def _run(self) -> None:
        try:
            if self._options.warmup and not self._llm.is_sleeping():
                self._llm.warmup(use_tqdm=False)
            self._busy_at = time.monotonic()
            self.ready.set()
            while self._obey():
                self._step() if self._owners else self._doze_if_due()
        except BaseException as error:
            logger.exception("The engine has died")
            self.failure = f"the engine has died ({type(error).__name__}); see the server's log"
            self.ready.set()
            self._loop.call_soon_threadsafe(self._fail_tickets)
            while (command := self._commands.get())[0]:
                if command[1].set_running_or_notify_cancel():
                    command[1].set_exception(Refusal(503, self.failure))

    def _obey(self) -> bool:
        """Runs the commands that wait. False once it is told to stop."""
        for _ in range(max(self._commands.qsize(), not self._owners)):
            try:
                function, future = self._commands.get(timeout=min(_POLL, self._options.sleep_after_idle or _POLL))
            except queue.Empty:
                break
            if function is None:
                self._abort(list(self._owners))
                return False
            if future.set_running_or_notify_cancel():
                try:
                    with self._llm._lock:
                        future.set_result(function())
                except (ValueError, Refusal) as error:
                    future.set_exception(error)
                except BaseException:
                    future.set_exception(Refusal(503, "the engine has died; see the server's log"))
                    raise
        return True

    def _wake(self, tags: list[str] | None) -> None:
        """Another program may hold the memory for now, and waking can be tried again."""
        try:
            self._llm.wake_up(tags)
        except (RuntimeError, MemoryError) as error:
            raise Refusal(503, f"the engine cannot wake up: {error}") from error

    def _add(self, ticket: Ticket) -> None:
        if self._dozing:
            self._wake(None)
            self._dozing = False
        if refusal := self._why_not_ready():
            raise refusal
        for place, job in enumerate(ticket.jobs):
            for request in job.requests:
                self._owners[request] = ticket, place
                self._llm._engine.add(request)

    def _why_not_ready(self) -> Refusal | None:
        engine = self._llm._engine
        try:
            engine.check_ready()
        except RuntimeError as error:
            return Refusal(503, str(error).replace("call wake_up()", "POST /wake_up"))
        return None

    def _abort(self, requests: list[Request]) -> None:
        self._llm._engine.abort(requests)
        self._publish(requests)

    def _step(self) -> None:
        with self._llm._lock:
            engine = self._llm._engine
            refusal = None if engine.is_idle else self._why_not_ready()
            advanced = [] if engine.is_idle or refusal else engine.step()
            # The process that owns the LLM may step it, update it or put it to sleep, too.
            self._publish([*advanced, *(request for request in self._owners if request.finished)])
            if refusal:
                self._give_up(refusal)

    def _give_up(self, refusal: Refusal) -> None:
        """The LLM's owner has failed to change its weights. Later requests are served once that has been put right."""
        self._llm._engine.abort(self._owners)
        for ticket in {ticket for ticket, _ in self._owners.values()}:
            self._loop.call_soon_threadsafe(ticket.fail, refusal)
        self._owners.clear()

    def _publish(self, requests: Iterable[Request]) -> None:
        changed = {}
        for request in requests:
            if owner := self._owners.pop(request, None) if request.finished else self._owners.get(request):
                changed[owner] = owner[0].jobs[owner[1]]
        due = ((ticket, place, job) for (ticket, place), job in changed.items() if ticket.streams or job.finished)
        if news := [(ticket, place, output) for ticket, place, job in due if (output := job.news())]:
            self._loop.call_soon_threadsafe(_deliver, news)
        self._busy_at = time.monotonic()

    def _doze_if_due(self) -> None:
        patience = self._options.sleep_after_idle
        if patience and time.monotonic() - self._busy_at >= patience:
            with self._llm._lock:
                if not self._llm.is_sleeping() and self._llm._engine.is_idle:
                    self._llm.sleep(level=1)
                    self._dozing = True

    def _fail_tickets(self) -> None:
        for ticket in self._tickets:
            ticket.fail(Refusal(503, self.failure or ""))


def _deliver(news: list[tuple[Ticket, int, RequestOutput]]) -> None:
    for ticket, place, output in news:
        ticket.add(place, output)
