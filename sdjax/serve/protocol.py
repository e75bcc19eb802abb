"""The models that the APIs' JSON bodies have in common, and the wording of their errors.

A hint is ignored, and a field that would change the text is honoured, or refused by name. A field marked
`SkipValidation` is checked by the library, where `LLM`'s arguments are checked too. That looks at a list's length
before its items, so a huge list costs nothing to refuse.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import reprlib
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, SkipValidation

from sdjax.sampling_params import SamplingParams
from sdjax.serve.errors import Refusal
from sdjax.text.truncation import Side

logger = logging.getLogger(__name__)

_MAX_FIELDS = 256

# Each API has its own fields for the first two, and the others mean nothing over HTTP.
_NOT_SHARED = {"max_tokens", "logprobs", "detokenize", "trace", "output_kind"}
SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - _NOT_SHARED

# These label a request, or say how to schedule, cache or bill it. No chat template reads `verbosity`.
_HINTS = (
    *("user", "metadata", "safety_identifier", "request_id", "store", "service_tier", "priority", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "keep_alive"),
    "id_slot",
)
# Today's clients of OpenAI and vLLM send these defaults. On a route that lacks the field, they ask for nothing.
_WITHOUT_EFFECT: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none",),
    "function_call": ("none",),
    "parallel_tool_calls": (False, True),
    "include_reasoning": (False, True),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "length_penalty": (1,),
}
_JSON_TYPES = ("json_object", "json_schema")

TemplateVariables = Annotated[dict[Any, Any], Field(max_length=_MAX_FIELDS)]


class Object(pydantic.BaseModel, extra="forbid", strict=True):
    """A JSON object. A null counts as a missing field, and an unknown field is refused unless it has no effect."""

    HINTS: ClassVar[tuple[str, ...]] = ()  # These fields never change the text, so any value is ignored.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_has_no_effect(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError(f"it must be a JSON object, not {reprlib.repr(fields)}")
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"it has {len(fields)} fields; the limit is {_MAX_FIELDS}")
        return {name: value for name, value in fields.items() if value is not None and cls._has_effect(name, value)}

    @classmethod
    def _has_effect(cls, name: str, value: Any) -> bool:
        is_harmless = name in _HINTS or name in cls.HINTS or value in _WITHOUT_EFFECT.get(name, ())
        return not is_harmless or name in cls.model_fields


class Body(Object):
    """The whole body of a request."""

    model: str = ""

    @classmethod
    def read(cls, raw: bytes, served_names: Collection[str]) -> Self:
        """Parses and checks the JSON. If it names a model, that must be one of `served_names`."""
        try:
            body = cls.model_validate(json.loads(raw))
        except pydantic.ValidationError as error:
            raise _refusal(error) from None
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"the body is not valid JSON: {error}") from error
        if body.model and body.model not in served_names:
            served = ", ".join(map(repr, served_names))
            message = f"the model {reprlib.repr(body.model)} does not exist; this server has {served}"
            raise Refusal(404, message, "model")
        return body


class GenerationBody(Body, extra="allow"):
    """What all four APIs take. Its extra fields are `SAMPLING_FIELDS`, which `SamplingParams` declares and checks."""

    stream: bool = False
    cache_salt: str | None = None
    truncation_side: Side | None = None
    # Each API names the user in one of these. They are only hashed, so any JSON will do.
    user: object = None
    safety_identifier: object = None
    metadata: object = None

    @pydantic.model_validator(mode="after")
    def _refuse_other_fields(self) -> Self:
        for name in self.sampling:
            if name not in SAMPLING_FIELDS:
                raise _unsupported(name[:100])
        return self

    @property
    def sampling(self) -> dict[str, Any]:
        """The keywords of `SamplingParams` that the body gives."""
        return self.model_extra or {}

    @property
    def user_digest(self) -> str:
        """A digest of the user that the body names, which is the same whichever field names them."""
        in_metadata = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        stated = (self.user, self.safety_identifier, in_metadata)
        names = sorted({json.dumps(one) for one in stated if one is not None})
        return hashlib.sha256("\n".join(names).encode()).hexdigest()


class AgentBody(GenerationBody):
    """The body of a route whose clients add fields with every release. An unknown one is ignored, and logged once."""

    @classmethod
    def _has_effect(cls, name: str, value: Any) -> bool:
        if not super()._has_effect(name, value):
            return False
        is_known = name in cls.model_fields or name in SAMPLING_FIELDS or name in _WITHOUT_EFFECT
        if not is_known:
            _note_ignored(name[:100])
        return is_known


@functools.lru_cache(maxsize=_MAX_FIELDS)
def _note_ignored(name: str) -> None:
    logger.warning("The field %a is unknown, and is ignored", name)


class ResponseFormat(Object):
    """Whether the reply has to be JSON, in the form of OpenAI's chat."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[Any, Any] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _take_a_bare_schema(cls, fields: Any) -> Any:
        """Takes a `schema` that stands beside the type, as llama.cpp's clients send it."""
        if not isinstance(fields, dict) or fields.get("schema") is None or fields.get("type") not in _JSON_TYPES:
            return fields
        others = {name: value for name, value in fields.items() if name != "schema"}
        return others | {
            "type": "json_schema",
            "json_schema": fields.get("json_schema") or {"schema": fields["schema"]},
        }

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and "schema" not in self.json_schema:
            raise ValueError("the type json_schema needs a json_schema with a schema")
        return self


class Conversation(Object):
    """All that a chat template is given, in the form of OpenAI's chat. The other APIs are translated into it."""

    messages: SkipValidation[list[dict[str, Any]] | None] = None
    add_generation_prompt: bool | None = None  # By default there is one, unless the last message is continued.
    continue_final_message: bool = False
    chat_template_kwargs: TemplateVariables = {}
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    tool_choice: SkipValidation[str | dict[str, Any] | None] = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    mm_processor_kwargs: TemplateVariables = {}


def _refusal(error: pydantic.ValidationError) -> Refusal:
    """Words pydantic's errors as a 400 that names the first bad field and the cause."""
    errors = error.errors(include_url=False, include_input=False)
    of_first_field = [one for one in errors if one["loc"][:1] == errors[0]["loc"][:1]]
    # Each member of a union has an error. The deepest is about the member that the client meant.
    deepest = max(of_first_field, key=lambda one: len(one["loc"]))
    if deepest["type"] == "extra_forbidden":
        return _unsupported(".".join(map(str, deepest["loc"]))[:100])
    name = _field_name(deepest["loc"])
    alike = [one for one in of_first_field if _field_name(one["loc"]) == name]
    causes = [one.get("ctx", {}).get("error") or one["msg"] for one in alike]
    return Refusal(400, f"{name or 'the body'}: {', or '.join(map(str, causes))}", name or None)


def _field_name(location: tuple[int | str, ...]) -> str:
    """Returns the dotted path of a field, without the types by which pydantic names a union's members."""
    parts = [part for part in map(str, location) if part != "str" and not part.startswith("list[")]
    return ".".join(parts)[:100]


def _unsupported(name: str) -> Refusal:
    return Refusal(400, f"the field {name!r} is not supported; leave it out", name)
