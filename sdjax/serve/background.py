"""Runs responses that no client waits for. Their clients read them from the store."""

import asyncio
import dataclasses

from sdjax.serve.api.responses.stored import StoredResponses
from sdjax.serve.api.responses.writer import ResponsesWriter
from sdjax.serve.encoding import Json
from sdjax.serve.errors import REFUSED, Refusal
from sdjax.serve.http import Answer


@dataclasses.dataclass
class _Job:
    answer: Answer
    writer: ResponsesWriter
    is_cancelled: bool = False

    async def run(self) -> None:
        """Waits for the response, which its writer stores however it ends."""
        try:
            await self.answer.whole_reply()
        except REFUSED as error:
            if self.is_cancelled:
                self.writer.keep_unfinished("cancelled")
            else:
                self.writer.keep_unfinished("failed", Refusal.of(error))
        finally:
            self.answer.release()


class BackgroundResponses:
    """The responses that run in the background, by API key and id. Only the event loop calls its methods."""

    def __init__(self) -> None:
        self._running: dict[tuple[str, str], tuple[_Job, asyncio.Task[None]]] = {}

    async def start(self, stored: StoredResponses, answer: Answer, writer: ResponsesWriter) -> Json:
        """Hands the request to the engine, and returns its response as it is stored meanwhile."""
        name = stored.key, answer.generation.id
        try:
            await answer.admission.submit(answer.stream)
            queued = writer.keep_unfinished("queued")
            if not stored.has(answer.generation.id):
                raise Refusal(413, "the request is too long to be stored, so it cannot run in the background")
        except BaseException:
            answer.release()
            raise
        job = _Job(answer, writer)
        task = asyncio.create_task(job.run())
        self._running[name] = job, task
        task.add_done_callback(lambda _: self._running.pop(name))
        return queued

    async def cancel(self, stored: StoredResponses, response_id: str) -> None:
        """Aborts the response if it still runs, and returns when its end has been stored."""
        if running := self._running.get((stored.key, response_id)):
            job, task = running
            job.is_cancelled = True
            job.answer.release()
            await asyncio.wait([task])
