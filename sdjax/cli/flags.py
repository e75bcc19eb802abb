"""The keywords of `LLM` and `SamplingParams` as flags, and printing model text."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Collection
from typing import Any, TextIO

from sdjax.compat.keywords import SHORTHANDS
from sdjax.frontend.flags import add_engine_flags, add_group, engine_options, given
from sdjax.sampling_params import SamplingParams

__all__ = [
    "MODELS_OWN",
    "add_flags",
    "add_group",
    "add_model",
    "engine_options",
    "given",
    "harmless",
    "sampling_values",
    "show",
    "speculating_options",
    "take_model",
]

_SAMPLING_NAMES = ("temperature", "top_p", "top_k", "max_tokens", "ignore_eos")
_SAMPLING = [field for field in dataclasses.fields(SamplingParams) if field.name in _SAMPLING_NAMES]
# The help of a command that takes these from the generation config says so.
MODELS_OWN: dict[str, Any] = dict.fromkeys(("temperature", "top_p", "top_k"), "the model's own")


def add_flags(
    parser: argparse.ArgumentParser, sampling: bool = True, without: Collection[str] = (), **shown: Any
) -> None:
    """Adds the engine's flags but for those in `without`, and with `sampling` the common ones of `SamplingParams`.

    `shown` has the command's own defaults, for the help.
    """
    if sampling:
        add_group(parser, "sampling", _SAMPLING, shown)
    add_engine_flags(parser, without, shown)


def add_model(parser: argparse.ArgumentParser, meaning: str) -> None:
    """Adds the model as an argument that may be left out, and as vLLM's `--model`."""
    parser.add_argument("model", nargs="?", help=meaning)
    parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)


def take_model(args: argparse.Namespace) -> str | None:
    """Returns the model that is named, if any. One that follows a flag with several values is taken from those."""
    if model := args.model or args.model_flag:
        return model
    lists = [getattr(args, name, None) or [] for name in ("served_model_name", "api_key")]
    longer = [values for values in lists if len(values) > 1]
    if len(longer) > 1:
        raise ValueError("name the model before the flags that take several values")
    return longer[0].pop() if longer else None


def speculating_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords of `LLM` that were given as flags, with "auto" if none of them is about speculation."""
    default = {} if given(args, list(SHORTHANDS)) else {"speculative_config": "auto"}
    return default | engine_options(args)


def sampling_values(args: argparse.Namespace, **defaults: Any) -> dict[str, Any]:
    """Returns the keywords of `SamplingParams` that the flags give, over the command's defaults."""
    values = defaults | given(args, [*_SAMPLING_NAMES, "seed"])
    SamplingParams(**values)  # a bad value is refused before the model is loaded
    return values


def show(text: str) -> None:
    """Prints text that a model may have written."""
    print(harmless(text), flush=True)


def harmless(text: str, stream: TextIO | None = None) -> str:
    """Returns the text with its control characters spelled out if it goes to a terminal, which it must not drive."""
    if not (stream or sys.stdout).isatty():
        return text
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
