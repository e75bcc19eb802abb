"""The JSON of requests. Every field is honoured, or refused by name.

A field of the type `Any` is checked by the library, which looks at a list's length before its items.
"""

import hashlib
import json
import reprlib
from collections.abc import Collection
from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from sdjax.serve.errors import Refusal

MAX_TEXT = 2**20  # /tokenize and /detokenize take this many characters or tokens.
MAX_ITEMS = 2**16  # A list of messages or parts has at most this many.
_MAX_FIELDS = 256

_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "request_id")  # They only label a request.
# On a route that lacks the field, these values ask for nothing.
_WITHOUT_EFFECT: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none",),
    "function_call": ("none",),
    "parallel_tool_calls": (False, True),
    "include_reasoning": (False, True),
    "echo": (False,),
    "suffix": ("",),
    "store": (False, True),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "priority": (0,),
}


class Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_has_no_effect(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError(f"it must be a JSON object, not {reprlib.repr(fields)}")
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"it has {len(fields)} fields; the limit is {_MAX_FIELDS}")
        return {
            name: value
            for name, value in fields.items()
            if value is not None and (name in cls.model_fields or not _is_without_effect(name, value))
        }


class Item(Object):
    """A part of a conversation. Clients send these back with ids, states and cache hints, which mean nothing here."""

    model_config = pydantic.ConfigDict(extra="ignore")


class Body(Object):
    model: str = ""

    @classmethod
    def of(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            raise _refusal(error) from None

    @classmethod
    def parse(cls, body: bytes, served_names: Collection[str]) -> Self:
        try:
            parsed = cls.of(json.loads(body))
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"the body is not valid JSON: {error}") from error
        if parsed.model and parsed.model not in served_names:
            served = ", ".join(map(repr, served_names))
            message = f"the model {reprlib.repr(parsed.model)} does not exist; this server has {served}"
            raise Refusal(404, message, "model")
        return parsed


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # Nothing is padded either way.


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[Any, Any] = {}

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and "schema" not in self.json_schema:
            raise ValueError("the type json_schema needs a json_schema with a schema")
        return self


class Sampling(Object):
    """These go to `SamplingParams` as they are."""

    n: Any = None
    best_of: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    seed: Any = None
    min_tokens: Any = None
    stop: Any = None
    stop_token_ids: Any = None
    ignore_eos: Any = None
    include_stop_str_in_output: Any = None
    prompt_logprobs: Any = None
    skip_special_tokens: Any = None
    spaces_between_special_tokens: Any = None
    logit_bias: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    structured_outputs: Any = None
    speculate: Any = None
    truncate_prompt_tokens: Any = None
    thinking_token_budget: Any = None
    prediction: Any = None

    def sampling_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Sampling.model_fields if name in self.model_fields_set}


class Sender(Object):
    """Who a request is from, as far as it says. Each API has a field of its own for the user."""

    cache_salt: Any = None
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None

    def sender_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Sender.model_fields}

    @property
    def user_digest(self) -> str:
        in_metadata = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        stated = (self.user, self.safety_identifier, in_metadata)
        names = sorted({json.dumps(one) for one in stated if one is not None})
        return hashlib.sha256("\n".join(names).encode()).hexdigest()


class GenerationRequest(Body, Sampling, Sender):
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class Conversation(Object):
    messages: Any = None
    add_generation_prompt: bool | None = None  # By default there is one, unless the last message is continued.
    continue_final_message: bool = False
    chat_template_kwargs: dict[Any, Any] = Field({}, max_length=_MAX_FIELDS)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True


class CompletionRequest(GenerationRequest):
    prompt: Any = None
    max_tokens: int = Field(16, ge=0)  # With 0, the prompt is only scored.
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


class ChatRequest(GenerationRequest, Conversation):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_special_tokens: bool = False  # The template writes them.


class TokenizeRequest(Body, Conversation):
    prompt: Any = None
    add_special_tokens: bool | None = None  # By default a prompt gets them, and a conversation does not.
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: Any = None


def _is_without_effect(name: str, value: Any) -> bool:
    return name in _LABELS or value in _WITHOUT_EFFECT.get(name, ())


def _refusal(error: pydantic.ValidationError) -> Refusal:
    # Of a union's errors, the deepest is about the member that was meant.
    errors = error.errors(include_url=False, include_input=False)
    first = max((one for one in errors if one["loc"][:1] == errors[0]["loc"][:1]), key=lambda one: len(one["loc"]))
    # Within a union, the path also names the member's type.
    path = [str(part) for part in first["loc"]]
    name = ".".join(part for part in path if not part.startswith("list["))[:100]
    if first["type"] == "extra_forbidden":
        return Refusal(400, f"the field {name!r} is not supported; leave it out", name)
    cause = first.get("ctx", {}).get("error") or first["msg"]
    return Refusal(400, f"{name or 'the body'}: {cause}", name or None)
