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

logger = logging.getLogger(__name__)

_Class = TypeVar("_Class", bound=type)
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


def option(default: Any, meaning: str, is_secret: bool = False) -> Any:
    """A dataclass field that is also a flag."""
    return dataclasses.field(default=default, repr=not is_secret, metadata={"help": meaning})


def check_int(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    # Asking an abstract class is slow for a long list of ids, so a plain int is recognised first.
    is_integer = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not is_integer or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer{_bounds(low, high)}, not {reprlib.repr(value)}")
    return int(value)


def check_float(name: str, value: Any, low: float, high: float = math.inf, open_below: bool = False) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and _is_finite(value)
    if not is_number or not low <= value <= high or (open_below and value == low):
        raise ValueError(f"{name} must be a finite number{_bounds(low, high, open_below)}, not {reprlib.repr(value)}")
    return float(value)


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def check_switched_off(given: Mapping[str, Any], off: Mapping[str, Any], noun: str) -> None:
    """For vLLM's keywords that sdjax lacks. `off` has the value that switches each off, beside None, [] and {}."""
    for name, value in given.items():
        if value is None:
            continue
        if name not in off:
            raise ValueError(f"{noun} {name!r} is not supported")
        if not (isinstance(value, list | dict) and not value) and np.any(value != off[name]):
            raise ValueError(f"{noun} {name}={reprlib.repr(value)} is not supported; leave it at {off[name]!r}")


def taking_switched_off(off: Callable[[Mapping[str, Any]], Mapping[str, Any]], noun: str) -> Callable[[_Class], _Class]:
    """Lets a dataclass take keywords that are switched off. `off` gives them, from the values of its own fields."""

    def decorate(cls: _Class) -> _Class:
        init, fields = vars(cls)["__init__"], vars(cls)["__dataclass_fields__"]

        @functools.wraps(init)
        def checking(self: Any, *args: Any, **values: Any) -> None:
            others = {name: values.pop(name) for name in list(values) if name not in fields}
            check_switched_off(others, off(values), noun)
            init(self, *args, **values)

        cls.__init__ = checking  # type: ignore[misc]
        return cls

    return decorate


def note_no_effect(given: Mapping[str, Any], where: str) -> None:
    """An option is never dropped silently. Those that are None were not given."""
    if names := [name for name, value in given.items() if value is not None]:
        logger.warning("These options have no effect %s: %s", where, ", ".join(names))


def check_fields(names: Iterable[Any], kind: Any, noun: str) -> None:
    """Each name must be a field of the dataclass."""
    known = [field.name for field in dataclasses.fields(kind)]
    for name in names:
        if name not in known:
            raise ValueError(f"{noun} {_SHORT.repr(name)} is not supported{did_you_mean(str(name), known)}")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of an error message; empty if no name is close."""
    return "".join(f"; did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1))


def _is_finite(value: Any) -> bool:
    """In float32. An integer may be too large to convert."""
    return abs(value) < 1e38


def check_prompt(tokens: Any, vocab_size: int, max_model_len: int) -> list[int]:
    """JAX would clamp a bad id silently."""
    if isinstance(tokens, str | bytes | dict) or not hasattr(tokens, "__len__"):
        raise ValueError(f"prompt_token_ids must be a list of integers, not {type(tokens).__name__}")
    if not len(tokens):
        raise ValueError("the prompt is empty; give at least one token")
    if len(tokens) > max_model_len:
        raise ValueError(f"the prompt has {len(tokens)} tokens, more than max_model_len={max_model_len}; shorten it")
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
