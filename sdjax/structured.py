"""What a request's text has to look like."""

import dataclasses
import json
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from sdjax._utils.checks import taking_switched_off
from sdjax._utils.fields import items, validate
from sdjax.compat.keywords import OFF_IN_STRUCTURED_OUTPUTS

_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_MAX_CHARACTERS = 2**20
_MAX_NESTING = 100

_Text = Annotated[str, Field(max_length=_MAX_CHARACTERS)]


@taking_switched_off(OFF_IN_STRUCTURED_OUTPUTS, "structured_outputs key")
@dataclasses.dataclass
class StructuredOutputsParams:
    """A constraint that a request's text has to fit. Give exactly one of the first five arguments.

    Args:
        json: A JSON schema, as a dict or as text.
        regex: A pattern that the whole text matches, in the syntax of Rust's `regex` crate.
        choice: The text is one of these strings.
        grammar: A grammar in Lark or GBNF.
        json_object: True asks for any JSON object.
        disable_any_whitespace: Allows no whitespace between the parts of JSON.
        whitespace_pattern: A regex for the whitespace between the parts of JSON.

    Example:
        SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    """

    json: Any = None
    regex: _Text | None = None
    choice: Annotated[list[_Text], items(2**18, least=1)] | None = None
    grammar: _Text | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: _Text | None = None

    @classmethod
    def parse(cls, given: Any) -> "StructuredOutputsParams":
        """Returns a checked copy of an instance, or an instance made from a dict of its fields."""
        given = vars(given) if isinstance(given, cls) else given
        if not isinstance(given, Mapping):
            raise ValueError(f"structured_outputs must be a StructuredOutputsParams, not {reprlib.repr(given)}")
        return cls(**{str(name): value for name, value in given.items() if value is not False})

    def __post_init__(self) -> None:
        validate(self)
        self.json_object = self.json_object or None
        kinds = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"structured_outputs takes exactly one of {', '.join(_KINDS)}, but has {kinds or 'none'}")
        if self.choice is not None:
            _check_text("choice", " ".join(self.choice))
        if self.json is not None:
            self.schema()

    def schema(self) -> str:
        """Returns the JSON schema as text."""
        return schema_text('{"type": "object"}' if self.json_object else self.json)


def schema_text(schema: Any) -> str:
    """Returns a JSON schema, which is a dict or text, as text. Raises if it is invalid or beyond the limits."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        _check_text("the JSON schema", text)
        _check_nesting(text)
        if not isinstance(json.loads(text), dict | bool):
            raise TypeError("it is no object")
    except (TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"json must be a JSON schema, as a dict or as text: {error}") from error
    except RecursionError as error:
        raise ValueError(f"the JSON schema is nested more than {_MAX_NESTING} deep") from error
    return text


def _check_text(name: str, text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{name} must be a valid string, not {reprlib.repr(text)}")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(text)} characters; the limit is {_MAX_CHARACTERS}")


def _check_nesting(text: str) -> None:
    """Raises RecursionError if the brackets outside strings nest too deep."""
    depth = 0
    for found in re.finditer(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', text):
        depth += (found[0] in "[{") - (found[0] in "]}")
        if depth > _MAX_NESTING:
            raise RecursionError
