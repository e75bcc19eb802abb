"""jaxtyping's hook checks the source's shape annotations with this, whenever a test calls or traces a function."""

import functools
import operator
import types
import typing

import beartype
import jaxtyping

MODULES = ["sdjax.cache", "sdjax.models", "sdjax.sampling", "sdjax.spec"]
MODULES += [f"sdjax.ops.{name}" for name in ("attention", "heads", "layout", "linear", "norm", "tokenwise")]


def install():
    """The hook would wrap every function and class, which slows the host's side of each step."""
    jaxtyped = jaxtyping.jaxtyped

    def only_with_shapes(typechecker):
        return lambda target: jaxtyped(target, typechecker=typechecker) if _is_checked(target) else target

    jaxtyping.jaxtyped = only_with_shapes
    jaxtyping.install_import_hook(MODULES, "tests.support.shapes.check")


def _is_checked(target):
    """Constructors are not, since JAX also builds pytrees from slices, shardings and placeholders."""
    if isinstance(target, type) or target.__name__ == "__init__":
        return False
    return any(map(_has_shape, target.__annotations__.values()))


def check(function):
    """Other annotations are left to mypy, so that a user's bad input still meets the product's own message."""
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
