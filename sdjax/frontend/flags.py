"""Dataclass fields, and the keywords of `LLM`, as command-line flags."""

import argparse
import dataclasses
import json
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Union, get_args, get_origin

from sdjax.compat import keywords as vllm
from sdjax.config import Options

_ENGINE = [field for field in dataclasses.fields(Options) if field.name != "model"]
_VLLM = (*vllm.SHORTHANDS, *vllm.NO_EFFECT, *vllm.OFF_IN_OPTIONS)
_SEVERAL_VALUES = {"lora_modules": "NAME=FOLDER", "api_key": "KEY"}


def add_engine_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """Adds a flag for each keyword of `LLM`, but for the fields that `without` names. The help hides vLLM's own."""
    add_group(parser, "engine (the keywords of LLM)", [field for field in _ENGINE if field.name not in without])
    parser.add_argument("-tp", dest="tensor_parallel_size", type=int, help=argparse.SUPPRESS)
    parser.add_argument("-dp", dest="data_parallel_size", type=int, help=argparse.SUPPRESS)
    for name in _VLLM:
        is_switch = vllm.NO_EFFECT.get(name) is bool or vllm.OFF_IN_OPTIONS.get(name) is False
        parsing: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if is_switch else {"type": _json_or_text}
        parser.add_argument(flag_of(name), help=argparse.SUPPRESS, **parsing)


def add_group(parser: argparse.ArgumentParser, title: str, fields: Iterable[dataclasses.Field[Any]]) -> None:
    """Adds a flag for each field, with the "help" of its metadata. A flag that is left out gives None."""
    group = parser.add_argument_group(title)
    for field in fields:
        meaning = field.metadata.get("help")
        if meaning and field.default is not None:
            meaning += f" (default: {field.default})"
        group.add_argument(flag_of(field.name), help=meaning, **_parsing(field))


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords of `LLM` that were given as flags."""
    return given(args, [*(field.name for field in _ENGINE), *_VLLM])


def given(args: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    """Returns the values of those of these flags that were given."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parsing(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Returns the keywords of `add_argument` that say how a field's flag is read."""
    kinds = _types_in(field.type)
    if field.name in _SEVERAL_VALUES:
        return {"nargs": "+", "action": "extend", "metavar": _SEVERAL_VALUES[field.name]}
    if field.name == "max_model_len":  # It may be "auto".
        return {"type": _json, "metavar": "INT"}
    if field.name == "speculative_config" or Mapping in kinds or list in kinds:
        return {"type": _json, "metavar": "JSON"}
    if bool in kinds and str not in kinds:
        return {"action": argparse.BooleanOptionalAction}
    kind = next((kind for kind in (int, float) if kind in kinds), str)
    return {"type": kind, "metavar": kind.__name__.upper()}


def _types_in(annotation: Any) -> list[Any]:
    """Returns the alternatives of an annotation, without their parameters and constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _types_in(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [kind for alternative in get_args(annotation) for kind in _types_in(alternative)]
    return [origin or annotation]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _json(text: str) -> Any:
    if text.isdecimal():  # JSON allows no leading zeros.
        return int(text)
    try:
        return text if text == "auto" else json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is neither auto nor JSON: {error}") from error
