"""jaxtyping's hook checks the source's shape annotations with this, whenever a test calls or traces a function."""

import functools
import operator
import types
import typing

import beartype
import jaxtyping

MODULES = ["sdjax.cache", "sdjax.models", "sdjax.sampling", "sdjax.spec"]
MODULES += [f"sdjax.ops.{name}" for name in ("attention", "control", "heads", "layout", "linear", "norm")]


def check(function):
    """Other annotations are left to mypy, so that a user's bad input still meets the product's own message."""
    if function.__name__ == "__init__":  # JAX also builds pytrees from slices, shardings and placeholders.
        return function
    hints = function.__annotations__
    function.__annotations__ = {name: _of_any_array(hint) for name, hint in hints.items() if _has_shape(hint)}
    return beartype.beartype(function)


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)


def _has_shape(hint):
    return _is_array(hint) or any(map(_has_shape, typing.get_args(hint)))


def _of_any_array(hint):
    """The same hint, but NumPy's arrays pass too, as they do in JAX's own functions."""
    if _is_array(hint):
        return hint.dtype[typing.Any, hint.dim_str]
    if not _has_shape(hint):
        return hint
    origin, parts = typing.get_origin(hint), tuple(map(_of_any_array, typing.get_args(hint)))
    return functools.reduce(operator.or_, parts) if origin in (types.UnionType, typing.Union) else origin[parts]
