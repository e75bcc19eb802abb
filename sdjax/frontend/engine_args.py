"""vLLM's holder for an engine's keywords."""

import argparse
import dataclasses
from typing import Any, Self

from sdjax.config import Name, Options
from sdjax.frontend import flags

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}


class EngineArgs:
    """Takes the keywords of `LLM`, which are then its attributes. They are checked when an engine is made."""

    def __init__(self, model: Name, **keywords: Any) -> None:
        self.model = model
        vars(self).update(keywords)

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFAULTS:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        return _DEFAULTS[name]

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser.add_argument("--model", help="a hub id or a folder")
        flags.add_engine_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(args.model, **flags.engine_options(args))


class AsyncEngineArgs(EngineArgs):
    """The same, under the name that vLLM has for `AsyncLLM`."""
