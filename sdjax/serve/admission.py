"""Whether the server takes a request now: its health, the room in its queue, and sleeping while idle."""

import asyncio
import logging
import threading
import time

from sdjax.async_llm import AsyncLLM
from sdjax.errors import EngineDeadError
from sdjax.frontend.engine_thread import OutputStream
from sdjax.serve.errors import REFUSED, Refusal
from sdjax.serve.options import ServeOptions

logger = logging.getLogger(__name__)

_POLL = 0.5  # An idle server looks this often whether it is time to sleep.


class AdmissionControl:
    """Hands requests to the engine while it is healthy and has room, and puts it to sleep while none come.

    Only the event loop changes it.
    """

    def __init__(self, llm: AsyncLLM, options: ServeOptions) -> None:
        self.ready = threading.Event()  # The warm-up has ended, well or not.
        self.draining = False
        self._llm = llm
        self._options = options
        self._own_failure: str | None = None  # The warm-up or a sleep has failed.
        self._capacity = llm.llm_engine.info.max_num_seqs + options.max_queued_requests
        self._choices: dict[OutputStream, int] = {}  # Each admitted stream has this many.
        self._load = 0  # This is the sum of those.
        self._idle_since = time.monotonic()
        self._slept_when_idle = False  # The next request wakes it.
        self._refuses_while_paused = False  # A pause in the mode "keep" queues new requests instead.
        self._sleep_lock = asyncio.Lock()  # It is held while the engine falls asleep or wakes.

    async def run(self) -> None:
        """Warms up, and then puts an idle engine to sleep until it is cancelled."""
        try:
            if self._options.warmup and not await self._llm.is_sleeping():
                await self._llm.warmup(use_tqdm=False)
            self._idle_since = time.monotonic()
            self.ready.set()
            while seconds := self._options.sleep_after_idle:
                await asyncio.sleep(min(_POLL, seconds))
                await self._sleep_if_idle_for(seconds)
        except Exception as error:
            self._die(error)
        finally:
            self.ready.set()

    @property
    def failure(self) -> str | None:
        """Why the engine is dead, or None if it lives."""
        return self._own_failure or self._llm.failure

    def check_health(self) -> None:
        """Raises if the engine is dead or warming up, or the server is shutting down."""
        if self.failure:
            raise EngineDeadError(self.failure)
        if self.draining:
            raise Refusal(503, "the server is shutting down")
        if not self.ready.is_set():
            raise Refusal(503, "the engine is warming up")

    def check_room(self, choices: int = 1) -> None:
        """Raises unless that many choices can be taken. Any thread may call it, before work is spent on a request."""
        self.check_health()
        if self._refuses_while_paused:
            raise Refusal(503, "generation is paused; POST /resume first")
        if choices > self._capacity:
            raise Refusal(400, f"prompts times n is {choices}, but this server takes at most {self._capacity}", "n")
        if self._load + choices > self._capacity:
            raise Refusal(429, f"the queue is full, with {self._load} requests; try again later")

    async def submit(self, stream: OutputStream) -> None:
        """Gives the stream's requests to the engine, waking it if need be. Whatever happens, `release` must follow."""
        choices = sum(len(request.choices) for request in stream.requests)
        self.check_room(choices)
        self._choices[stream] = choices
        self._load += choices
        if self._options.sleep_after_idle:  # Once the load counts this request, no such sleep can begin.
            async with self._sleep_lock:
                if self._slept_when_idle:
                    await self._wake(None)
        await self._llm.submit(stream)

    def release(self, stream: OutputStream) -> None:
        """Frees the stream's room, and aborts what is left of it. A second call does nothing."""
        if stream in self._choices:
            self._load -= self._choices.pop(stream)
            self._idle_since = time.monotonic()
            self._llm.release(stream)

    async def sleep(self, level: int, mode: str) -> None:
        """Puts the engine to sleep until `wake_up`. If that fails midway, the engine counts as dead."""
        async with self._sleep_lock:
            try:
                await self._llm.sleep(level, mode)
            except REFUSED:
                raise
            except Exception as error:
                self._die(error)
                raise EngineDeadError(self.failure) from error
            self._slept_when_idle = False

    async def wake_up(self, tags: list[str] | None) -> None:
        """Wakes the parts of the engine that `tags` names, or all of them."""
        async with self._sleep_lock:
            await self._wake(tags)

    async def pause(self, mode: str, clear_cache: bool) -> None:
        """Stops generation until `resume`. It returns once no request runs, which with the mode "wait" takes long."""
        self.check_health()
        self._refuses_while_paused = mode != "keep"
        await self._llm.pause_generation(mode=mode, clear_cache=clear_cache)

    async def resume(self) -> None:
        """Ends a pause."""
        self._refuses_while_paused = False
        await self._llm.resume_generation()

    def _die(self, error: Exception) -> None:
        logger.error("The engine has died", exc_info=error)
        self._own_failure = f"the engine has died ({type(error).__name__}); see the log"

    async def _wake(self, tags: list[str] | None) -> None:
        """Wakes the engine. A failure is no death: another program may hold the memory, and free it later."""
        try:
            await self._llm.wake_up(tags)
        except (RuntimeError, MemoryError, OSError) as error:
            raise Refusal(503, f"the engine cannot wake up: {error}") from error
        self._idle_since = time.monotonic()
        if not await self._llm.is_sleeping():
            self._slept_when_idle = False

    async def _sleep_if_idle_for(self, seconds: float) -> None:
        async with self._sleep_lock:
            is_due = not self._load and time.monotonic() - self._idle_since >= seconds
            if is_due and await self._llm.sleep_if_idle():
                self._slept_when_idle = True
