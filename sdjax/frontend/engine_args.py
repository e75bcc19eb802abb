"""The keywords of an engine: their types, how `help` comes to show them, and vLLM's holder for them."""

import argparse
import dataclasses
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, get_type_hints

from sdjax._utils.fields import described_fields
from sdjax.config import Name, Options, SpeculativeConfig
from sdjax.frontend import flags

if TYPE_CHECKING:
    from sdjax.frontend import keywords as hints

_Class = TypeVar("_Class", bound=type)

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}
# The type of each option as a keyword. `Options.parse` takes two of them in other forms than it stores.
OPTION_TYPES = get_type_hints(Options) | {
    "speculative_config": Mapping[str, Any] | str | None,
    "max_model_len": int | Literal["auto"] | None,
}


def showing_options(cls: _Class) -> _Class:
    """Spells out the `**keywords` of a class's constructor in its signature and docstring, for `help` and Jupyter."""
    init = vars(cls)["__init__"]
    init.__annotations__["keywords"] = Any  # vLLM's keywords remain. Their TypedDict exists only for static tools.
    *positional, keywords = inspect.signature(init).parameters.values()
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=OPTION_TYPES[name])
        for name, default in _DEFAULTS.items()
        if name not in init.__annotations__
    ]
    init.__signature__ = inspect.Signature([*positional, *options, keywords])
    sections = described_fields("Args", Options), described_fields("Keys of speculative_config", SpeculativeConfig)
    cls.__doc__ = "\n\n".join([inspect.getdoc(cls) or "", *sections])
    return cls


@showing_options
class EngineArgs:
    """Holds the keywords of `LLM` as its attributes. They are checked when an engine is made.

    Example:
        engine = LLMEngine.from_engine_args(EngineArgs("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=512))
    """

    def __init__(self, model: Name, tokenizer: Name | None = None, **keywords: "Unpack[hints.Keywords]") -> None:
        vars(self).update(model=model, tokenizer=tokenizer, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFAULTS:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        return _DEFAULTS[name]

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds `--model` and a flag for each option to the parser, and returns it."""
        parser.add_argument("--model", help="a hub id or a folder")
        flags.add_engine_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Returns the keywords that were given as flags to a parser of `add_cli_args`."""
        return cls(args.model, **flags.engine_options(args))


class AsyncEngineArgs(EngineArgs):
    """`EngineArgs`, under the name that vLLM has for those of `AsyncLLM`."""
