"""A schema as logic: tests of a value, joined by "all", "any", "one" and "not".

Formulas are compared by identity, so a recursive schema has only so many of them.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sdjax.text.schema.shapes import Shape


class Formula:
    """A condition that a value meets or does not."""

    @functools.cached_property
    def negation(self) -> "Formula":
        return self.part if isinstance(self, Not) else Not(self)


@dataclasses.dataclass(eq=False)
class Is(Formula):
    """The value has one of these shapes. No two of them are of the same kind."""

    shapes: tuple["Shape", ...]


@dataclasses.dataclass(eq=False)
class Limit(Formula):
    """If the value is of this shape's kind, it has the shape. Most keywords say this."""

    shape: "Shape"


@dataclasses.dataclass(eq=False)
class AllOf(Formula):
    parts: tuple[Formula, ...]


@dataclasses.dataclass(eq=False)
class AnyOf(Formula):
    parts: tuple[Formula, ...]


@dataclasses.dataclass(eq=False)
class OneOf(Formula):
    parts: tuple[Formula, ...]


@dataclasses.dataclass(eq=False)
class Not(Formula):
    part: Formula


@dataclasses.dataclass(eq=False)
class If(Formula):
    condition: Formula
    then: Formula
    otherwise: Formula


@dataclasses.dataclass(eq=False)
class Evaluated(Formula):
    """The value meets `part`, and the properties that this says nothing of meet `others`."""

    part: Formula
    others: Formula


@dataclasses.dataclass(eq=False)
class Reference(Formula):
    """Another schema. It is read only when it is needed, since it may hold this reference."""

    read: Callable[[], Formula]

    @functools.cached_property
    def target(self) -> Formula:
        return self.read()


ALWAYS = AllOf(())
NEVER = ALWAYS.negation

Conditions = tuple[Formula, ...]  # A value has to meet all of these.


def conditions(formulas: Iterable[Formula]) -> Conditions:
    """Returns the formulas without those that add nothing."""
    return tuple(formula for formula in dict.fromkeys(formulas) if formula is not ALWAYS)
