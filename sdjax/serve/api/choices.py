"""What /v1/completions and /v1/chat/completions share: a reply that is a list of choices, with logprobs."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import pydantic

from sdjax import __version__
from sdjax.outputs import Logprob
from sdjax.serve.api.timings import Timings
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.events import Delta, Event, Failed, Finished, Logprobs
from sdjax.serve.generation import Generation
from sdjax.serve.protocol import GenerationBody, Object, ResponseFormat

_FINGERPRINT = f"sdjax-{__version__}"
_MINUS_INFINITY = -9999.0  # JSON has no infinity.
_BARE_CONSTRAINTS = {"grammar": "grammar", "json_schema": "json"}  # Each is this key of `structured_outputs`.


class _StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # Nothing is padded either way.


_ALL_USAGE = _StreamOptions(include_usage=True, continuous_usage_stats=True)


class ChoicesBody(GenerationBody):
    """The fields that both routes take."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: _StreamOptions = _StreamOptions()
    return_prompt_text: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # By default the server's option decides.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _take_bare_constraints(cls, fields: Any) -> Any:
        """Takes llama.cpp's fields `grammar` and `json_schema` as `structured_outputs`."""
        given = [name for name in _BARE_CONSTRAINTS if isinstance(fields, dict) and fields.get(name) is not None]
        if not given:
            return fields
        if len(given) > 1 or fields.get("structured_outputs") is not None:
            raise Refusal(400, "give only one of grammar, json_schema and structured_outputs", given[0])
        (name,) = given
        return fields | {name: None, "structured_outputs": {_BARE_CONSTRAINTS[name]: fields[name]}}

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _has_a_stream_for_its_options(cls, fields: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        body = validate(fields)
        if fields.get("stream_options") and not body.stream:  # Options that are null count too, as in vLLM.
            raise Refusal(400, "stream_options needs stream=true", "stream_options")
        return body


@dataclasses.dataclass
class ChoicesWriter:
    """Writes a chunk for each `Delta`, or one reply that has them all."""

    body: ChoicesBody
    generation: Generation
    object_name: str
    describe: Callable[[Delta], Json]  # It returns the fields of a choice that only this route has.
    has_one_prompt: bool  # If so, what is said of the prompt stands beside the choices, and not in each.
    END: bytes = b"data: [DONE]\n\n"
    _timings: Timings = dataclasses.field(default_factory=Timings, init=False)

    def chunks(self, event: Event) -> Iterator[Json]:
        options = _ALL_USAGE if self.generation.options.enable_force_include_usage else self.body.stream_options
        match event:
            case Delta() if options.include_usage:
                yield self._reply([event], usage=self._usage() if options.continuous_usage_stats else None)
            case Delta():
                yield self._reply([event])
            case Finished() if options.include_usage:
                yield self._reply([], usage=self._usage()) | self._metrics(leaves_out_unknown=True)
            case Failed(refusal):
                yield refusal.body()

    def whole(self, events: Iterable[Event]) -> Json:
        deltas = [event for event in events if isinstance(event, Delta)]
        deltas.sort(key=lambda delta: delta.choice)
        return self._reply(deltas, usage=self._usage()) | self._metrics(leaves_out_unknown=False)

    def _reply(self, deltas: list[Delta], **more: Any) -> Json:
        generation = self.generation
        if self.has_one_prompt and deltas:
            more |= self._prompt_fields(deltas[0])
        head = {"id": generation.id, "object": self.object_name, "created": generation.created}
        head |= {"model": generation.model_name, "system_fingerprint": _FINGERPRINT}
        return head | {"choices": list(map(self._choice, deltas)), **more}

    def _choice(self, delta: Delta) -> Json:
        self._timings.note(delta, self.body.stream)
        output = delta.output
        choice: Json = {"index": delta.choice, "finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        if self.body.return_token_ids or not self.body.stream:
            choice["token_ids"] = output.token_ids if self.body.return_token_ids else None
        if not self.has_one_prompt:
            choice |= self._prompt_fields(delta)
        return choice | self.describe(delta)

    def _prompt_fields(self, delta: Delta) -> Json:
        """Returns what the client has asked to know of the prompt, which comes with a choice's first delta."""
        fields: Json = {} if self.body.stream else {"prompt_logprobs": None, "prompt_token_ids": None}
        if delta.is_first and self.body.return_token_ids:
            fields["prompt_token_ids"] = delta.result.prompt_token_ids
        if delta.is_first and self.body.return_prompt_text:
            fields["prompt_text"] = delta.result.prompt
        if delta.is_first and delta.prompt_logprobs and "prompt_logprobs" in self.body.sampling:
            fields["prompt_logprobs"] = [_by_id(logprobs) if logprobs else None for logprobs in delta.prompt_logprobs]
        return fields

    def _metrics(self, leaves_out_unknown: bool) -> Json:
        """Returns the field with the request's times, if the server reports them. Several choices have none."""
        if not self.generation.options.enable_per_request_metrics or len(self.generation.choices) != 1:
            return {}
        times = self._timings.report().items()
        return {"metrics": {name: value for name, value in times if value is not None or not leaves_out_unknown}}

    def _usage(self) -> Json:
        generation = self.generation
        usage: Json = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.output_tokens,
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }
        if generation.resolved.turn or generation.params.prediction is not None:
            latest = [choice.latest for choice in generation.choices.values()]
            usage["completion_tokens_details"] = {
                "reasoning_tokens": generation.reasoning_tokens,
                "accepted_prediction_tokens": sum(output.accepted_prediction_tokens for output in latest),
                "rejected_prediction_tokens": sum(output.rejected_prediction_tokens for output in latest),
            }
        return usage


def speller(body: ChoicesBody, generation: Generation) -> Callable[[int], str]:
    """Returns the function that names a token in logprobs, by its text or by its id."""
    by_id = body.return_tokens_as_token_ids
    if generation.vocabulary and not (generation.options.return_tokens_as_token_ids if by_id is None else by_id):
        return generation.vocabulary.spell
    return "token_id:{}".format


def with_likeliest(generation: Generation, spell: Callable[[int], str], token: int, logprobs: Logprobs) -> Json:
    """Returns a token's logprob and those of the likeliest at its position, as chats and responses have them."""

    def described(one: int) -> Json:
        data = generation.vocabulary.bytes_of(one) if generation.vocabulary else spell(one).encode()
        return {"token": spell(one), "logprob": finite(logprobs[one]), "bytes": list(data)}

    params = generation.params
    likeliest = likeliest_first(logprobs)[: None if params.logprob_token_ids else params.logprobs]
    return described(token) | {"top_logprobs": list(map(described, likeliest))}


def likeliest_first(logprobs: Logprobs) -> list[int]:
    """Returns the tokens of one position, sorted by their logprobs."""
    return sorted(logprobs, key=lambda token: -finite(logprobs[token]))


def finite(value: Logprob) -> float:
    """Returns the logprob as a number that JSON can hold."""
    return value.logprob if math.isfinite(value.logprob) else _MINUS_INFINITY


def _by_id(logprobs: Logprobs) -> Json:
    return {
        str(token): {"logprob": finite(value), "rank": value.rank, "decoded_token": value.decoded_token}
        for token, value in logprobs.items()
    }
