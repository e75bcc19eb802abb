"""The keywords of `LLM` and `SamplingParams` as flags, and printing model text."""

import argparse
import dataclasses
import json
import re
import sys
import typing
from collections.abc import Iterable
from typing import Any

from sdjax.config import VLLM_KEYWORDS, Options
from sdjax.params import SamplingParams

_ENGINE = [field for field in dataclasses.fields(Options) if field.name != "model"]
_SAMPLING_NAMES = ("temperature", "top_p", "top_k", "max_tokens", "ignore_eos")
_SAMPLING = [field for field in dataclasses.fields(SamplingParams) if field.name in _SAMPLING_NAMES]


def add_flags(parser: argparse.ArgumentParser, sampling: bool = True) -> None:
    if sampling:
        add_group(parser, "sampling", _SAMPLING)
    add_group(parser, "engine (the keywords of LLM)", _ENGINE)
    parser.add_argument("-tp", dest="tensor_parallel_size", type=int, help=argparse.SUPPRESS)
    for name, is_switch in VLLM_KEYWORDS.items():
        kind: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if is_switch else {"type": _json_or_text}
        parser.add_argument(_flag(name), help=argparse.SUPPRESS, **kind)


def add_group(parser: argparse.ArgumentParser, title: str, fields: Iterable[dataclasses.Field[Any]]) -> None:
    """A flag for each field. One that is left out is None."""
    group = parser.add_argument_group(title)
    for field in fields:
        flag, kinds = _flag(field.name), typing.get_args(field.type) or (field.type,)
        meaning = field.metadata.get("help")
        if meaning and field.default is not None:
            meaning += f" (default: {field.default})"
        if field.name == "speculative_config":
            meaning = 'auto, or keys such as \'{"method": "ngram", "num_speculative_tokens": 4}\''
            group.add_argument(flag, type=_json, metavar="JSON", help=meaning)
        elif bool in kinds:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
        else:
            kind = next((kind for kind in (int, float) if kind in kinds), str)
            group.add_argument(flag, type=kind, metavar=kind.__name__.upper(), help=meaning)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, [*(field.name for field in _ENGINE), *VLLM_KEYWORDS])


def sampling_values(args: argparse.Namespace, **defaults: Any) -> dict[str, Any]:
    values = defaults | given(args, [*_SAMPLING_NAMES, "seed"])
    SamplingParams(**values)  # a bad value is refused before the model is loaded
    return values


def show(text: str) -> None:
    print(harmless(text), flush=True)


def harmless(text: str) -> str:
    """On a terminal, control characters are spelled out: a model's text must not drive it."""
    if not sys.stdout.isatty():
        return text
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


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
    try:
        return text if text == "auto" else json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is neither auto nor JSON: {error}") from error
