"""What a request's text has to look like."""

import dataclasses
import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from sdjax._utils.checks import check_bool, check_fields, taking_switched_off
from sdjax.compat.keywords import OFF_IN_STRUCTURED_OUTPUTS

_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_MAX_CHARACTERS = 2**20
_MAX_CHOICES = 2**18
_MAX_NESTING = 100


@taking_switched_off(lambda _: OFF_IN_STRUCTURED_OUTPUTS, "structured_outputs key")
@dataclasses.dataclass
class StructuredOutputsParams:
    """Give exactly one of the first five."""

    json: Any = None  # a JSON schema, as a dict or as text
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = False  # between the parts of JSON
    whitespace_pattern: str | None = None

    @classmethod
    def parse(cls, given: Any) -> "StructuredOutputsParams":
        """A checked copy of one, or of a dict of its fields."""
        given = vars(given) if isinstance(given, cls) else given
        if not isinstance(given, Mapping):
            raise ValueError(f"structured_outputs must be a StructuredOutputsParams, not {reprlib.repr(given)}")
        given = {name: value for name, value in given.items() if value is not None and value is not False}
        check_fields(given, cls, "structured_outputs key")
        return cls(**given)

    def __post_init__(self) -> None:
        check_bool("disable_any_whitespace", self.disable_any_whitespace)
        if self.json_object is not None:
            self.json_object = check_bool("json_object", self.json_object) or None
        if len(kinds := [kind for kind in _KINDS if getattr(self, kind) is not None]) != 1:
            raise ValueError(f"structured_outputs takes exactly one of {', '.join(_KINDS)}, but has {kinds or 'none'}")
        if self.choice is not None:
            if not isinstance(self.choice, list | tuple) or not self.choice:
                raise ValueError(f"choice must be a list of strings, not {reprlib.repr(self.choice)}")
            if len(self.choice) > _MAX_CHOICES:
                raise ValueError(f"choice has {len(self.choice)} strings; the limit is {_MAX_CHOICES}")
            for text in self.choice:
                _check_text("each choice", text)
            _check_text("choice", " ".join(self.choice))
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                _check_text(name, getattr(self, name))
        if self.json is not None:
            self.schema()

    def schema(self) -> str:
        """The JSON schema, as text."""
        return schema_text('{"type": "object"}' if self.json_object else self.json)


def schema_text(schema: Any) -> str:
    """Checks a JSON schema, which is a dict or text, against the limits."""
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


def _check_text(name: str, text: Any) -> None:
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{name} must be a valid string, not {reprlib.repr(text)}")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(text)} characters; the limit is {_MAX_CHARACTERS}")


def _check_nesting(text: str) -> None:
    depth = 0
    for found in re.finditer(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', text):
        depth += (found[0] in "[{") - (found[0] in "]}")
        if depth > _MAX_NESTING:
            raise RecursionError
