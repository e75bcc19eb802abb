"""What /v1/responses and /v1/messages have in common. Each is a chat whose one reply is a list of blocks."""

import abc
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from sdjax.chat.parser import Text
from sdjax.frontend.engine_thread import Placed
from sdjax.outputs import CompletionOutput, ToolCall
from sdjax.serve.chat import Chat
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Context
from sdjax.serve.protocol import ChatRequest

logger = logging.getLogger(__name__)

Event = dict[str, Any]


@dataclasses.dataclass
class Block:
    index: int
    kind: str  # It is "reasoning", "content" or "call".
    text: str = ""  # A call's is its arguments.
    call: ToolCall = dataclasses.field(default_factory=ToolCall)
    is_cut: bool = False


class BlockChat(Chat):
    """A subclass translates its request into a chat's, and says how its reply and each change to that are written."""

    END = b""

    def __init__(self, body: bytes, context: Context) -> None:
        super().__init__(body, context)
        self._blocks: list[Block] = []

    def whole(self, outputs: Placed) -> Event:
        for _ in self._changes(outputs):
            pass
        return self._finished()

    def chunks(self, outputs: Placed) -> Iterator[Event]:
        return self._changes(outputs)

    def event(self, chunk: Event, encoded: bytes) -> bytes:
        return b"event: %s\ndata: %s\n\n" % (chunk["type"].encode(), encoded)

    @property
    def _last(self) -> CompletionOutput:
        return self._latest[0]

    def _changes(self, outputs: Placed) -> Iterator[Event]:
        for result, output in [(found, one) for _, found in outputs for one in found.outputs]:
            if self._count(0, result, output):
                yield from self._began()
            for part in self._parts(0, result, output):
                kind, text = part if isinstance(part, Text) else ("call", part.function.arguments)
                if not self._blocks or kind == "call" or kind != self._blocks[-1].kind:
                    yield from self._close_last()
                    self._blocks.append(
                        Block(len(self._blocks), kind, call=ToolCall() if isinstance(part, Text) else part)
                    )
                    yield from self._opened(self._blocks[-1])
                self._blocks[-1].text += text
                yield self._grew(self._blocks[-1], text)
            if output.finish_reason in ("stop", "length") and self._blocks:
                self._blocks[-1].is_cut = output.finish_reason == "length" and self._blocks[-1].kind != "call"
                yield from self._close_last()

    def _close_last(self) -> Iterable[Event]:
        return self._closed(self._blocks[-1]) if self._blocks else ()

    @abc.abstractmethod
    def _began(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _opened(self, block: Block) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _grew(self, block: Block, text: str) -> Event: ...

    @abc.abstractmethod
    def _closed(self, block: Block) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _finished(self) -> Event:
        """Returns the whole reply."""


def chat_request(sampling: Any, messages: list[dict[str, Any]], **fields: Any) -> ChatRequest:
    """Stating `include_reasoning` has the reply split on every family."""
    if sampling.n not in (None, 1) or sampling.prompt_logprobs is not None:
        raise Refusal(400, "this route has one reply and no logprobs, so it takes neither n nor prompt_logprobs")
    stated = {name: value for name, value in fields.items() if value is not None} | {"model": sampling.model}
    common = sampling.sampling_values() | sampling.sender_values()
    return ChatRequest.of(common | stated | {"messages": _with_system_first(messages), "include_reasoning": True})


def _with_system_first(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Agents also send system messages in mid-conversation, which many templates refuse."""
    kept: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] not in ("system", "developer"):
            kept.append(message)
        elif message["content"]:
            kept.append(message | {"role": "user" if kept and kept[-1]["role"] != "system" else "system"})
    return kept


@functools.lru_cache(maxsize=64)
def left_out(kind: str) -> str:
    """Returns what stands for a tool's image or file. To refuse it would fail every later turn of the conversation."""
    logger.warning("Parts of the type %a in tools' results are left out; the model takes only text", kind[:80])
    return f"[{kind[:80]} left out]"


@functools.lru_cache(maxsize=64)
def note_skipped_tool(kind: str) -> None:
    logger.warning("Tools of the type %a are skipped; the model is shown only functions", kind[:80])
