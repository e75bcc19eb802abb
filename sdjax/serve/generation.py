"""What the routes that generate have in common: checking a request, and numbering and counting its outputs."""

import abc
import dataclasses
import math
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sdjax.chat.turns import Chats
from sdjax.frontend.adapters import Lora
from sdjax.frontend.engine_thread import Placed
from sdjax.frontend.inputs import InputProcessor, ResolvedParams
from sdjax.frontend.llm_engine import LLMEngine
from sdjax.outputs import CompletionOutput, Logprob, RequestOutput
from sdjax.sampling_params import SamplingParams
from sdjax.serve.constraints import check_properties
from sdjax.serve.errors import Refusal
from sdjax.serve.options import ServeOptions
from sdjax.serve.protocol import GenerationRequest
from sdjax.serve.replies import Choice, CompletionTokensDetails, PromptLogprobs, PromptTokensDetails, Reply, Usage
from sdjax.text.conversations import read_template
from sdjax.text.prompts import Client, Prompt

_NEVER = -9999.0  # JSON has no infinity.
_MAX_LOGPROBS = 2**22  # One reply holds at most this many.
_MANY_ENTRIES = 2**12  # To format more tokens and logprobs than this takes long enough to delay other clients.

Entry = dict[int, Logprob]


class Context(NamedTuple):
    """What a route needs of the server."""

    inputs: InputProcessor
    model_name: str
    models: dict[str, Lora | None]  # These are the base and each adapter, by the name that clients use.
    chat_template: str | None
    check_room: Callable[[int], None]
    chats: Chats
    options: ServeOptions
    client: Client | None = None  # A batch file has none, since it is the owner's.

    @classmethod
    def of(cls, engine: LLMEngine, options: ServeOptions, check_room: Callable[[int], None]) -> "Context":
        name = options.served_model_name or engine.model_config.model
        chats = engine.inputs.chats.with_parsers(options.tool_call_parser, options.reasoning_parser)
        models: dict[str, Lora | None] = {name: None}
        for request in options.lora_requests():
            if request.lora_name in models:
                raise ValueError(f"lora_modules would give two models the name {request.lora_name!r}")
            models[request.lora_name] = engine.adapters.resolve(request)
        return cls(engine.inputs, name, models, read_template(options.chat_template), check_room, chats, options)


class Generation(abc.ABC):
    """One request to such a route. Making it can be slow, and leaves only its grammar to be compiled."""

    ID_PREFIX: str
    WHOLE: str  # These two are the `object` of a whole reply, and of a chunk.
    CHUNK: str
    END = b"data: [DONE]\n\n"  # A stream ends with this.

    def __init__(self, request: GenerationRequest, context: Context, given: list[Any], own: dict[str, Any]) -> None:
        """`given` has an item for each prompt. `own` has the sampling values that the route reads in its own way."""
        self.id = f"{self.ID_PREFIX}-{secrets.token_hex(12)}"
        self.streams = request.stream
        self._common = request
        self._context = context
        self._model_name = request.model or context.model_name
        self._vocabulary = context.inputs.vocabulary

        values = context.inputs.sampling_defaults | request.sampling_values() | own | _constraint(request)
        params = SamplingParams(**values)
        context.check_room(params.n * len(given))
        client = context.client._replace(user=request.user_digest) if context.client else None
        prompts = (self._read(one, params.truncate_prompt_tokens).salted(request.cache_salt) for one in given)
        self.prompts = [dataclasses.replace(prompt, client=client) for prompt in prompts]
        self.resolved = self._resolve(params)._replace(lora=context.models[self._model_name], chats=context.chats)
        self._params = self.resolved.params
        self._prompt_tokens = sum(len(prompt.token_ids) for prompt in self.prompts)
        if self._most_logprobs() > _MAX_LOGPROBS:
            raise Refusal(400, f"the reply could hold more than {_MAX_LOGPROBS} logprobs; ask for less", "logprobs")

        self._created = int(time.time())
        self._scores: dict[int, list[Entry | None]] = {}  # These two are by prompt.
        self._cached: dict[int, int] = {}
        self._completion_tokens = 0
        self._latest: dict[int, CompletionOutput] = {}  # This is the last that was sent of each choice.

    def whole(self, outputs: Placed) -> Any:
        reply = self._reply(sorted(self._choices(outputs), key=lambda choice: choice.index))
        reply.usage = self._usage()
        return reply

    def chunks(self, outputs: Placed) -> Iterator[Any]:
        options = self._common.stream_options
        for choice in self._choices(outputs):
            chunk = self._reply([choice])
            if options.include_usage:
                chunk.usage = self._usage() if options.continuous_usage_stats else None
            yield chunk

    def last_chunks(self) -> list[Any]:
        return [self.whole([])] if self._common.stream_options.include_usage else []

    def failure_chunks(self, refusal: Refusal) -> list[Any]:
        return [refusal.body()]

    def event(self, chunk: Any, encoded: bytes) -> bytes:
        """Frames a chunk as a server-sent event."""
        return b"data: %s\n\n" % encoded

    def is_heavy(self, outputs: Placed) -> bool:
        """Whether formatting these outputs takes long."""
        entries = 0
        for place, result in outputs:
            for output in result.outputs:
                entries += 1 + len(output.token_ids) * (1 + (self._params.logprobs or 0))
                if self._index(place, output) not in self._latest and self._shows_prompt():
                    entries += len(result.prompt_token_ids) * (1 + (self._params.prompt_logprobs or 0))
        return entries > _MANY_ENTRIES

    @abc.abstractmethod
    def _read(self, given: Any, keep_last: int | None) -> Prompt: ...

    @abc.abstractmethod
    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool) -> Choice:
        """`is_first` says that nothing of this choice has been sent."""

    def _resolve(self, params: SamplingParams) -> ResolvedParams:
        resolved = self._context.inputs.resolve_without_compiling(params)
        if resolved.source and resolved.source.is_large and resolved.source.kind == "json":
            check_properties(resolved.source.text)
        return resolved

    def _reasoning_tokens(self) -> int | None:
        """Returns None if replies are not split."""
        return None

    def _shows_prompt(self) -> bool:
        return self._common.return_token_ids or self._params.prompt_logprobs is not None

    def _reply(self, choices: list[Choice]) -> Reply:
        kind = self.CHUNK if self.streams else self.WHOLE
        return Reply(id=self.id, object=kind, created=self._created, model=self._model_name, choices=choices)

    def _choices(self, outputs: Placed) -> Iterator[Choice]:
        for place, result in outputs:
            if result.prompt_logprobs:
                self._scores[place] = result.prompt_logprobs
            for output in result.outputs:
                index = self._index(place, output)
                is_first = self._count(place, result, output)
                choice = self._choice(index, result, output, is_first)
                choice.finish_reason = choice.finish_reason or output.finish_reason
                choice.stop_reason = output.stop_reason
                if self._common.return_token_ids:
                    choice.token_ids = output.token_ids
                if is_first and self._common.return_token_ids:
                    choice.prompt_token_ids = result.prompt_token_ids
                if is_first and place in self._scores and self._common.prompt_logprobs is not None:
                    choice.prompt_logprobs = _by_id(self._scores[place])
                yield choice

    def _count(self, place: int, result: RequestOutput, output: CompletionOutput) -> bool:
        """Adds the output to the usage. Returns whether it is its choice's first."""
        index = self._index(place, output)
        is_first = index not in self._latest
        self._latest[index] = output
        self._cached[place] = result.num_cached_tokens
        self._completion_tokens += len(output.token_ids)
        return is_first

    def _index(self, place: int, output: CompletionOutput) -> int:
        return place * self._params.n + output.index

    def _usage(self) -> Usage:
        usage = Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            total_tokens=self._prompt_tokens + self._completion_tokens,
            prompt_tokens_details=PromptTokensDetails(cached_tokens=sum(self._cached.values())),
        )
        reasoning_tokens = self._reasoning_tokens()
        if reasoning_tokens is not None or self._params.prediction is not None:
            usage.completion_tokens_details = CompletionTokensDetails(
                reasoning_tokens=reasoning_tokens or 0,
                accepted_prediction_tokens=sum(output.accepted_prediction_tokens for output in self._latest.values()),
                rejected_prediction_tokens=sum(output.rejected_prediction_tokens for output in self._latest.values()),
            )
        return usage

    def _spell(self, token: int) -> str:
        if self._vocabulary and not self._common.return_tokens_as_token_ids:
            return self._vocabulary.spell(token)
        return f"token_id:{token}"

    def _most_logprobs(self) -> int:
        params = self._params
        context = self._context.inputs.reader.max_model_len
        output_tokens = len(self.prompts) * min(params.max_tokens or context, context)
        sizes = (self._prompt_tokens, params.prompt_logprobs), (output_tokens, params.logprobs)
        return params.n * sum(tokens * (1 + top) for tokens, top in sizes if top is not None)


def check_not_aborted(outputs: Placed) -> None:
    """A text that was cut off is no result. Without an error of the engine's, sleep or a shutdown has ended it."""
    for _, result in outputs:
        for output in result.outputs:
            if output.finish_reason == "abort":
                cause = output.error or "the server has gone to sleep, or is shutting down"
                raise Refusal(500 if output.error else 503, f"the request was aborted: {cause}")


def likeliest_first(entry: Entry) -> list[int]:
    return sorted(entry, key=lambda token: -finite(entry[token]))


def finite(value: Logprob) -> float:
    return value.logprob if math.isfinite(value.logprob) else _NEVER


def _by_id(entries: list[Entry | None]) -> PromptLogprobs:
    def described(value: Logprob) -> dict[str, Any]:
        return {"logprob": finite(value), "rank": value.rank, "decoded_token": value.decoded_token}

    return [{str(token): described(value) for token, value in entry.items()} if entry else None for entry in entries]


def _constraint(request: GenerationRequest) -> dict[str, Any]:
    wanted = request.response_format
    if wanted.type == "text":
        return {}
    if request.structured_outputs is not None:
        raise Refusal(400, "give response_format or structured_outputs, not both", "response_format")
    if wanted.type == "json_object":
        return {"structured_outputs": {"json_object": True}}
    return {"structured_outputs": {"json": wanted.json_schema["schema"]}}
