"""The sets of values that a grammar can be written for. Each holds values of one kind.

A shape can be intersected with another (`meet`), and can list the shapes of its kind that it rules out (`outside`).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, ClassVar, Self

from sdjax.text.schema.formulas import ALWAYS, NEVER, Conditions, Formula, conditions
from sdjax.text.schema.patterns import Pattern

_SEARCHED_ITEMS = 4  # An item that an array has to contain stands among this many, after those of a tuple.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Shape:
    # With a flaw, only some of its values are valid, and the flaw says what tells them apart. No grammar is written
    # for such a shape. It only keeps the solver from concluding that there are none.
    flaw: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constants(_Shape):
    """Some listed values of a kind that is no container. Null and the booleans have no other shape."""

    kind: str
    values: tuple[Any, ...]

    @functools.cached_property
    def _members(self) -> frozenset[Any]:
        return frozenset(self.values)

    def has(self, value: Any) -> bool:
        return value in self._members

    def outside(self, _: Any) -> Iterator["Shape"]:
        if self.kind == "string":
            yield String(excluded=self.values)
            return
        edges = [-math.inf, *sorted(self.values), math.inf]
        for low, high in itertools.pairwise(edges):
            yield Number(low=(low, True), high=(high, False))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Number(_Shape):
    """A range of numbers. Each bound is a number, and whether it lies just above that number or just below."""

    kind: ClassVar[str] = "number"
    low: tuple[float, bool] = (-math.inf, True)
    high: tuple[float, bool] = (math.inf, False)
    step: Fraction | None = None  # They are its multiples, so 1 makes them integers.

    def has(self, value: float) -> bool:
        is_within = self.low <= (value, False) and (value, True) <= self.high
        return is_within and not (self.step and exact(value) % self.step)

    def multiples(self) -> range | None:
        """Returns by what the step is multiplied to get its values, or None if they are infinitely many."""
        if not self.step or self.low[0] == -math.inf or self.high[0] == math.inf:
            return None
        low, high = exact(self.low[0]) / self.step, exact(self.high[0]) / self.step
        first = math.floor(low) + 1 if self.low[1] else math.ceil(low)
        last = math.floor(high) if self.high[1] else math.ceil(high) - 1
        return range(first, last + 1)

    def meet(self, other: Self) -> "Number | None":
        step = self.step or other.step
        if self.step and other.step:
            step = self.step * (other.step / self.step).numerator  # This is their least common multiple.
        both = Number(low=max(self.low, other.low), high=min(self.high, other.high), step=step)
        return both if both.low < both.high and both.multiples() != range(0) else None

    def outside(self, within: Self) -> Iterator["Shape"]:
        yield Number(high=self.low)
        yield Number(low=self.high)
        if self.step and not (within.step and within.step % self.step == 0):
            yield Number(flaw=f"a number that is no multiple of {float(self.step):g}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Sized(_Shape):
    """A shape whose values have from `least` to `most` characters, items or properties."""

    least: int = 0
    most: int | None = None

    def _with_sizes(self, other: Self, **fields: Any) -> Self | None:
        """Returns a shape with these fields, and with the sizes that both allow."""
        least = max(self.least, other.least)
        most = min((one.most for one in (self, other) if one.most is not None), default=None)
        return type(self)(least=least, most=most, **fields) if most is None or least <= most else None

    def _other_sizes(self) -> Iterator[Self]:
        if self.least:
            yield type(self)(most=self.least - 1)
        if self.most is not None:
            yield type(self)(least=self.most + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class String(_Sized):
    kind: ClassVar[str] = "string"
    matched: tuple[Pattern, ...] = ()
    unmatched: tuple[Pattern, ...] = ()
    excluded: tuple[str, ...] = ()

    @functools.cached_property
    def _excluded(self) -> frozenset[str]:
        return frozenset(self.excluded)

    def has(self, value: str) -> bool:
        if len(value) < self.least or (self.most is not None and len(value) > self.most) or value in self._excluded:
            return False
        is_matched = all(pattern.matches(value) for pattern in self.matched)
        return is_matched and not any(pattern.matches(value) for pattern in self.unmatched)

    def meet(self, other: Self) -> "String | None":
        matched = _joined(self.matched, other.matched)
        unmatched = _joined(self.unmatched, other.unmatched)
        if not set(matched).isdisjoint(unmatched):
            return None
        excluded = _joined(self.excluded, other.excluded)
        both = self._with_sizes(other, matched=matched, unmatched=unmatched, excluded=excluded)
        return None if both and both.most == 0 and not both.has("") else both

    def outside(self, _: Any) -> Iterator["Shape"]:
        yield from self._other_sizes()
        for pattern in self.matched:
            yield String(unmatched=(pattern,))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Array(_Sized):
    kind: ClassVar[str] = "array"
    first: tuple[Conditions, ...] = ()  # These are for the first items, one each.
    rest: Conditions = ()
    is_unique: bool = False

    def item(self, index: int) -> Conditions:
        return self.first[index] if index < len(self.first) else self.rest

    def meet(self, other: Self) -> "Array | None":
        count = max(len(self.first), len(other.first))
        first = tuple(conditions(self.item(index) + other.item(index)) for index in range(count))
        rest = conditions(self.rest + other.rest)
        return self._with_sizes(other, first=first, rest=rest, is_unique=self.is_unique or other.is_unique)

    def outside(self, within: Self) -> Iterator["Shape"]:
        yield from self._other_sizes()
        searched = max(len(self.first), len(within.first)) + _SEARCHED_ITEMS
        for index in range(searched):
            for formula in self.item(index):
                yield Array(first=(*[()] * index, (formula.negation,)), least=index + 1)
        if self.rest and self.rest != within.rest:
            yield Array(least=searched + 1, flaw="an array that has to contain a certain item")
        if self.is_unique and not within.is_unique:
            yield Array(least=2, flaw="an array that has to repeat an item")


@dataclasses.dataclass(frozen=True, eq=False)
class Members:
    """What one schema says of an object's values, by their keys."""

    listed: Mapping[str, Formula]
    patterns: tuple[tuple[Pattern, Formula], ...] = ()
    others: Formula | None = None
    is_stated: bool = True  # Otherwise it comes from a negation or a constant, and does not introduce its keys.

    def of_key(self, key: str) -> list[Formula]:
        found = [formula for pattern, formula in self.patterns if pattern.matches(key)]
        if key in self.listed:
            return [self.listed[key], *found]
        return found or [self.others or ALWAYS]

    def of_unlisted(self, matched: tuple[Pattern, ...]) -> list[Formula]:
        """Returns the formulas for a key that it does not list, and in which just these patterns match."""
        return [formula for pattern, formula in self.patterns if pattern in matched] or [self.others or ALWAYS]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Object(_Sized):
    kind: ClassVar[str] = "object"
    members: tuple[Members, ...] = ()
    required: tuple[str, ...] = ()
    names: Conditions = ()  # Every key meets these.

    @functools.cached_property
    def keys(self) -> tuple[str, ...]:
        """The keys that it names, in the order of the schema."""
        stated = [key for one in self.members if one.is_stated for key in one.listed]
        derived = [key for one in self.members if not one.is_stated for key in one.listed]
        return tuple(dict.fromkeys([*stated, *self.required, *derived]))

    def value(self, key: str) -> Conditions:
        return conditions(formula for one in self.members for formula in one.of_key(key))

    def meet(self, other: Self) -> "Object | None":
        members = _joined(self.members, other.members)
        required = _joined(self.required, other.required)
        both = self._with_sizes(other, members=members, required=required, names=conditions(self.names + other.names))
        return None if both and both.most is not None and len(required) > both.most else both

    def outside(self, within: Self) -> Iterator["Shape"]:
        yield from self._other_sizes()
        for key in self.required:
            yield Object(members=(_derived(key, NEVER),))
        for key in _joined(within.keys, self.keys):
            for formula in self.value(key):
                yield Object(required=(key,), members=(_derived(key, formula.negation),))
        if self.names or any(one.patterns or one.others not in (None, ALWAYS) for one in self.members):
            yield Object(flaw="an object that has to have a property which is not listed")


Shape = Constants | Number | String | Array | Object

KINDS: dict[str, Shape] = {
    "null": Constants(kind="null", values=(None,)),
    "boolean": Constants(kind="boolean", values=(True, False)),
    "number": Number(),
    "string": String(),
    "array": Array(),
    "object": Object(),
}
INTEGER = Number(step=Fraction(1))


def meet(one: Any, other: Any) -> Shape | None:
    """Returns the shape of the values that two shapes share, or None if it is plain that they share none."""
    if one.kind != other.kind:
        return None
    flaw = one.flaw or other.flaw
    listing = [shape for shape in (one, other) if isinstance(shape, Constants)]
    if not listing:
        both = one.meet(other)
        return flawed(both, flaw) if both and flaw else both
    fewest = min(listing, key=lambda shape: len(shape.values))
    values = tuple(filter((other if fewest is one else one).has, fewest.values))
    return Constants(kind=one.kind, values=values, flaw=flaw) if values else None


def difference(one: Any, other: Any) -> Iterator[Shape]:
    """Yields shapes for the values of one shape that another of its kind lacks. They may overlap."""
    if not isinstance(one, Constants):
        yield from filter(None, (meet(one, piece) for piece in other.outside(one)))
    elif values := tuple(value for value in one.values if not other.has(value)):
        yield dataclasses.replace(one, values=values)


def flawed(shape: Shape, flaw: str) -> Shape:
    return dataclasses.replace(shape, flaw=flaw)


def exact(number: float) -> Fraction:
    """Returns a number as it is written, so that 0.1 is a tenth."""
    return Fraction(str(number))


def _joined(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


def _derived(key: str, formula: Formula) -> Members:
    return Members({key: formula}, is_stated=False)
