"""Checks of users' values, with messages that name the option."""

import dataclasses
import difflib
import functools
import logging
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from sdjax.errors import PromptTooLongError

logger = logging.getLogger(__name__)

_Class = TypeVar("_Class", bound=type)
_FLOAT32_LIMIT: Any = 1e38  # Comparing with it converts nothing, so even a huge integer can be checked.
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


def option(default: Any, meaning: str, is_secret: bool = False) -> Any:
    """Returns a dataclass field that is also a flag, with `meaning` as its help."""
    return dataclasses.field(default=default, repr=not is_secret, metadata={"help": meaning})


def check_int(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """Returns the value as an int, or raises if it is no integer from `low` to `high`."""
    # Asking an abstract class is slow for a long list of ids, so a plain int is recognised first.
    is_integer = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not is_integer or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer{_bounds(low, high)}, not {reprlib.repr(value)}")
    return int(value)


def check_float(name: str, value: Any, low: float, high: float = math.inf, open_below: bool = False) -> float:
    """Returns the value as a float, or raises if it is out of bounds. `open_below` rules out `low` itself."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) < _FLOAT32_LIMIT
    if not is_number or not low <= value <= high or (open_below and value == low):
        raise ValueError(f"{name} must be a finite number{_bounds(low, high, open_below)}, not {reprlib.repr(value)}")
    return float(value)


def check_bool(name: str, value: Any) -> bool:
    """Returns the value as a bool, or raises if it is neither True nor False."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def check_switched_off(given: Mapping[str, Any], off: Mapping[str, Any], noun: str, known: Iterable[str] = ()) -> None:
    """Raises unless each keyword is a feature of vLLM's that sdjax lacks, and is switched off.

    `off` has the value that switches each off. None, [] and {} do so too. An error may suggest one of `known`.
    """
    for name, value in given.items():
        if value is None:
            continue
        if name not in off:
            raise ValueError(f"{noun} {_SHORT.repr(name)} is not supported{did_you_mean(name, known)}")
        if not (isinstance(value, list | dict) and not value) and np.any(value != off[name]):
            raise ValueError(f"{noun} {name}={reprlib.repr(value)} is not supported; leave it at {off[name]!r}")


def taking_switched_off(off: Mapping[str, Any], noun: str) -> Callable[[_Class], _Class]:
    """Returns a decorator that lets a dataclass also take the keywords of `off`, if they are switched off."""

    def decorate(cls: _Class) -> _Class:
        init, fields = vars(cls)["__init__"], vars(cls)["__dataclass_fields__"]

        @functools.wraps(init)
        def checking(self: Any, /, *args: Any, **values: Any) -> None:
            others = {name: values.pop(name) for name in list(values) if name not in fields}
            check_switched_off(others, off, noun, fields)
            init(self, *args, **values)

        cls.__init__ = checking  # type: ignore[misc]
        return cls

    return decorate


def note_no_effect(given: Mapping[str, Any], where: str) -> None:
    """Logs that these options have no effect, since none is dropped silently. Those that are None were not given."""
    if names := [name for name, value in given.items() if value is not None]:
        logger.warning("These options have no effect %s: %s", where, ", ".join(names))


def check_fields(names: Iterable[Any], kind: Any, noun: str) -> None:
    """Raises unless each name is a field of the dataclass."""
    known = [field.name for field in dataclasses.fields(kind)]
    for name in names:
        if name not in known:
            raise ValueError(f"{noun} {_SHORT.repr(name)} is not supported{did_you_mean(str(name), known)}")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns the end of an error message, which suggests a known name. It is empty if none is close."""
    return "".join(f"; did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1))


def check_prompt(tokens: Any, vocab_size: int, max_model_len: int) -> list[int]:
    """Returns a prompt's token ids as a checked list. JAX would clamp a bad id silently."""
    if isinstance(tokens, str | bytes | dict) or not hasattr(tokens, "__len__"):
        raise ValueError(f"prompt_token_ids must be a list of integers, not {type(tokens).__name__}")
    if not len(tokens):
        raise ValueError("the prompt is empty; give at least one token")
    if len(tokens) > max_model_len:
        message = f"the prompt has {len(tokens)} tokens, more than max_model_len={max_model_len}; shorten it"
        raise PromptTooLongError(message, len(tokens), max_model_len)
    ids = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < vocab_size:
            raise ValueError(
                f"token id {token!r} is outside the vocabulary; ids are integers from 0 to {vocab_size - 1}"
            )
    return [int(token) for token in ids]


def _bounds(low: float, high: float, open_below: bool = False) -> str:
    parts = [f"{'above' if open_below else 'at least'} {low}"] if low > -math.inf else []
    parts += [f"at most {high}"] if high < math.inf else []
    return f" ({' and '.join(parts)})" if parts else ""
