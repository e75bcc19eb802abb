"""Checks a dataclass's fields against their annotations, and makes their docstrings available at run time."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
import reprlib
import sys
import textwrap
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
from pydantic_core import PydanticKnownError

_Class = TypeVar("_Class", bound=type)

_CONFIG = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
# The wording of pydantic's types of error. For any other, its "Input should ..." becomes "must ...".
_WORDING = {
    "bool_type": "must be True or False, not {value}",
    "int_type": "must be an integer, not {value}",
    "list_type": "must be a list, not {value}",
    "greater_than_equal": "must be at least {ge}, not {value}",
    "less_than_equal": "must be at most {le}, not {value}",
    "too_short": "must not be empty",
    "too_long": "has {actual_length} items; the limit is {max_length}",
    "string_too_long": "has too many characters; the limit is {max_length}",
    "string_unicode": "must be a valid string, with no lone surrogate, not {value}",
    "value_error": "must be {error}, not {value}",
}


def validate(instance: Any) -> None:
    """Checks and normalises the fields of a dataclass, which calls this in its `__post_init__`.

    A field that does not take None gets its default in place of it. A NumPy scalar becomes Python's, and nothing else
    is converted, so neither "16" nor True is an integer.

    Raises:
        ValueError: It names the first bad field and its value.
    """
    for field in instance.__dataclass_fields__.values():
        value = getattr(instance, field.name)
        if value is field.default:
            continue
        try:
            value = _validator(field)(from_numpy(value))
        except pydantic.ValidationError as error:
            if value is not None or field.default is dataclasses.MISSING:
                raise ValueError(_worded(field, error)) from None
            value = field.default
        object.__setattr__(instance, field.name, value)


def from_numpy(value: Any) -> Any:
    """Returns a NumPy scalar as Python's, and anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value


def must_be(expected: str, accepts: Callable[[Any], Any]) -> pydantic.PlainValidator:
    """Returns metadata for `Annotated` that checks with `accepts` in place of the type. Errors quote `expected`."""

    def check(value: Any) -> Any:
        if not accepts(value):
            raise ValueError(expected)
        return value

    return pydantic.PlainValidator(check)


def items(most: int, least: int = 0) -> Any:
    """Returns metadata for an `Annotated` list of so many items. A tuple or a set will do, and the list is a copy."""

    def check_length(value: Any) -> Any:
        """Refuses a long list before any item is looked at."""
        if isinstance(value, list | tuple | set) and len(value) > most:
            raise PydanticKnownError("too_long", {"field_type": "", "max_length": most, "actual_length": len(value)})
        return value

    field = pydantic.Field(min_length=least, max_length=most, strict=False, fail_fast=True)
    field.metadata.append(pydantic.BeforeValidator(check_length))
    return field


Dictionary = Annotated[Mapping[str, Any], must_be("a dict", lambda value: isinstance(value, Mapping))]


@functools.cache
def _validator(field: dataclasses.Field[Any]) -> Callable[[Any], Any]:
    annotation: Any = field.type
    return pydantic.TypeAdapter(annotation, config=_CONFIG).validator.validate_python


def _worded(field: dataclasses.Field[Any], error: pydantic.ValidationError) -> str:
    """Returns the message for a bad value. Of a field that `repr` hides, such as a token, it gives only the type."""
    problem = error.errors()[-1]  # A union has one for each of its types, and the most general stands last.
    value = reprlib.repr(problem["input"]) if field.repr else f"a {type(problem['input']).__name__}"
    is_item = any(isinstance(place, int) for place in problem["loc"])
    subject = f"each item of {field.name}" if is_item else field.name
    if wording := _WORDING.get(problem["type"]):
        return f"{subject} {wording.format(value=value, **problem.get('ctx', {}))}"
    return f"{subject} must {problem['msg'].partition(' should ')[2]}, not {value}"


def documented(cls: _Class) -> _Class:
    """Gives each field of a dataclass the docstring that follows it as its metadata, and lists all in `cls.__doc__`.

    The metadata's "markdown" is the text as it is written, for the manual, and its "help" is that without links.
    """
    with contextlib.suppress(OSError):  # A frozen application has no source.
        module = ast.parse(inspect.getsource(sys.modules[cls.__module__]))
        (body,) = (node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == cls.__name__)
        for pair in itertools.pairwise(body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                    markdown = " ".join(docstring.split())
                    metadata = {"markdown": markdown, "help": re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", markdown)}
                    vars(cls)["__dataclass_fields__"][name].metadata = types.MappingProxyType(metadata)
    cls.__doc__ = f"{inspect.getdoc(cls)}\n\n{described_fields('Args', cls)}"
    return cls


def described_fields(title: str, cls: Any) -> str:
    """Returns a section for a docstring, with the description of each field of a `documented` dataclass."""
    entries = [f"{field.name}: {field.metadata.get('help')}" for field in dataclasses.fields(cls)]
    paragraphs = [textwrap.fill(entry, 112, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries]
    return "\n".join([f"{title}:", *paragraphs])
