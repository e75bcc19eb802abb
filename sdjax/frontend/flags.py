"""Dataclass fields, and the keywords of `LLM`, as command-line flags."""

import argparse
import dataclasses
import json
import typing
from collections.abc import Collection, Iterable
from typing import Any

from sdjax.compat.keywords import VLLM_KEYWORDS
from sdjax.config import Options

_ENGINE = [field for field in dataclasses.fields(Options) if field.name != "model"]
_JSON_FIELDS = {
    "speculative_config": 'auto, or keys such as \'{"method": "ngram", "num_speculative_tokens": 4}\'',
    "hf_overrides": "fields that replace those of config.json",
    "override_generation_config": "fields that replace those of the generation config",
}


def add_engine_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    add_group(parser, "engine (the keywords of LLM)", [field for field in _ENGINE if field.name not in without])
    parser.add_argument("-tp", dest="tensor_parallel_size", type=int, help=argparse.SUPPRESS)
    parser.add_argument("-dp", dest="data_parallel_size", type=int, help=argparse.SUPPRESS)
    for name, is_switch in VLLM_KEYWORDS.items():
        kind: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if is_switch else {"type": _json_or_text}
        parser.add_argument(_flag(name), help=argparse.SUPPRESS, **kind)


def add_group(parser: argparse.ArgumentParser, title: str, fields: Iterable[dataclasses.Field[Any]]) -> None:
    """Adds a flag for each field. One that is left out is None."""
    group = parser.add_argument_group(title)
    for field in fields:
        flag = _flag(field.name)
        kinds = typing.get_args(field.type) or (field.type,)
        meaning = field.metadata.get("help")
        if meaning and field.default is not None:
            meaning += f" (default: {field.default})"
        if field.name in _JSON_FIELDS or list[str] in kinds:
            group.add_argument(flag, type=_json, metavar="JSON", help=_JSON_FIELDS.get(field.name, meaning))
        elif field.name == "lora_modules":
            group.add_argument(flag, nargs="+", action="extend", metavar="NAME=FOLDER", help=meaning)
        elif field.name == "api_key":
            group.add_argument(flag, nargs="+", action="extend", metavar="KEY", help=meaning)
        elif field.name == "max_model_len":
            group.add_argument(flag, type=_json, metavar="INT", help=meaning)
        elif bool in kinds and str not in kinds:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
        else:
            kind = next((kind for kind in (int, float) if kind in kinds), str)
            group.add_argument(flag, type=kind, metavar=kind.__name__.upper(), help=meaning)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, [*(field.name for field in _ENGINE), *VLLM_KEYWORDS])


def given(args: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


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
