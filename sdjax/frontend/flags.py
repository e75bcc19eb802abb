"""Dataclass fields, and the keywords of `LLM`, as command-line flags."""

import argparse
import dataclasses
import json
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Union, get_args, get_origin

from sdjax.compat import keywords as vllm
from sdjax.compat.command_line import integer, json_or_text
from sdjax.config import Options

_ENGINE = [field for field in dataclasses.fields(Options) if field.name != "model"]
_VLLM = (*vllm.SHORTHANDS, *vllm.NO_EFFECT, *vllm.OFF_IN_OPTIONS)
_SEVERAL_VALUES = {
    "allowed_media_domains": "HOST",
    "api_key": "KEY",
    "lora_modules": "NAME=FOLDER",
    "served_model_name": "NAME",
}
_SHORT_FLAGS = {
    "compilation_config": ["-cc"],
    "data_parallel_size": ["-dp"],
    "pipeline_parallel_size": ["-pp"],
    "quantization": ["-q"],
    "speculative_config": ["-sc"],
    "tensor_parallel_size": ["-tp"],
}


def add_engine_flags(
    parser: argparse.ArgumentParser, without: Collection[str] = (), shown: Mapping[str, Any] = {}
) -> None:
    """Adds a flag for each keyword of `LLM`, but for the fields that `without` names. The help hides vLLM's own."""
    add_group(parser, "engine (the keywords of LLM)", [field for field in _ENGINE if field.name not in without], shown)
    for name in _VLLM:
        is_switch = vllm.NO_EFFECT.get(name) is bool or vllm.OFF_IN_OPTIONS.get(name) is False
        parsing: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if is_switch else {"type": json_or_text}
        parser.add_argument(flag_of(name), *_SHORT_FLAGS.get(name, ()), help=argparse.SUPPRESS, **parsing)


def add_group(
    parser: argparse.ArgumentParser, title: str, fields: Iterable[dataclasses.Field[Any]], shown: Mapping[str, Any] = {}
) -> None:
    """Adds a flag for each field, with the "help" of its metadata. A flag that is left out gives None.

    `shown` has the defaults that the help is to name, where a command's are not the fields' own.
    """
    group = parser.add_argument_group(title)
    for field in fields:
        meaning = field.metadata.get("help")
        default = shown.get(field.name, field.default)
        if meaning and default is not None:
            meaning += f" (default: {default})"
        group.add_argument(flag_of(field.name), *_SHORT_FLAGS.get(field.name, ()), help=meaning, **_parsing(field))


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords of `LLM` that were given as flags."""
    return given(args, [*(field.name for field in _ENGINE), *_VLLM])


def given(args: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    """Returns the values of those of these flags that were given."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def name_or_json(text: str) -> Any:
    """Reads a value of `--speculative-config`."""
    value = _json(text) if text == "null" or text.lstrip().startswith(("{", '"')) else text
    return "none" if value is None else value


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parsing(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Returns the keywords of `add_argument` that say how a field's flag is read."""
    kinds = _types_in(field.type)
    if field.name in _SEVERAL_VALUES:
        return {"nargs": "+", "action": "extend", "metavar": _SEVERAL_VALUES[field.name]}
    if field.name == "max_model_len":  # It may be "auto".
        return {"type": _length, "metavar": "INT"}
    if field.name == "speculative_config":
        return {"type": name_or_json, "metavar": "METHOD|DRAFTER|JSON"}
    if {Mapping, dict, list} & set(kinds):
        return {"type": _json, "metavar": "JSON"}
    if bool in kinds and str not in kinds:
        return {"action": argparse.BooleanOptionalAction}
    kind = next((kind for kind in (int, float) if kind in kinds), str)
    return {"type": integer if kind is int else kind, "metavar": kind.__name__.upper()}


def _types_in(annotation: Any) -> list[Any]:
    """Returns the alternatives of an annotation, without their parameters and constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _types_in(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [kind for alternative in get_args(annotation) for kind in _types_in(alternative)]
    return [origin or annotation]


def _length(text: str) -> int | str:
    try:
        return text if text == "auto" else integer(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is neither auto nor a number such as 4096 or 32k") from error


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
