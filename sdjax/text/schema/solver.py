"""Works out the shapes of the values that meet a formula.

It starts from all values, and each part of the formula keeps some of them or drops some. The shapes without a flaw
hold only valid values. With the flawed ones they hold all valid values, so no shapes at all is a proof that none is.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable

from sdjax.text.schema.deadline import TOO_COMPLEX, Deadline
from sdjax.text.schema.formulas import (
    ALWAYS,
    AllOf,
    AnyOf,
    Conditions,
    Evaluated,
    Formula,
    If,
    Is,
    Limit,
    Not,
    OneOf,
    Reference,
)
from sdjax.text.schema.scalars import may_have_texts
from sdjax.text.schema.shapes import KINDS, Array, Constants, Members, Object, Shape, String, difference, flawed, meet

_MAX_SHAPES = 2048
_MAX_PIECES = 32  # A shape is split into at most this many by what it has to differ from. The rest are given up.


class Solver:
    """Solves the formulas of one schema, and remembers the results."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._solved: dict[Conditions, list[Shape] | None] = {}  # None marks those that are being solved.
        self._may_have_texts = functools.cache(may_have_texts)

    def shapes(self, wanted: Conditions) -> list[Shape]:
        """Returns the shapes of the values that meet all the conditions."""
        if wanted not in self._solved:
            self._solved[wanted] = None
            self._solved[wanted] = self._keep_all(list(KINDS.values()), wanted)
        solved = self._solved[wanted]
        return [flawed(shape, "a value that holds itself") for shape in KINDS.values()] if solved is None else solved

    def key_shapes(self, shape: Object) -> list[String | Constants]:
        """Returns the shapes of an object's keys."""
        return [one for one in self.shapes(shape.names) if isinstance(one, String | Constants) and one.kind == "string"]

    def _keep(self, shapes: list[Shape], formula: Formula) -> list[Shape]:
        """Returns the shapes of those values that meet the formula."""
        if not shapes:
            return []
        self._deadline.check()
        match formula:
            case Is(allowed):
                return self._inhabited(meet(shape, other) for other in allowed for shape in shapes)
            case Limit(limit):
                return self._inhabited(meet(shape, limit) if shape.kind == limit.kind else shape for shape in shapes)
            case AllOf(parts):
                return self._keep_all(shapes, parts)
            case AnyOf(parts):
                return _union(self._keep(shapes, part) for part in parts)
            case OneOf(parts):
                return self._keep_one(shapes, parts)
            case Not(part):
                return [_as_derived(left, shape) for shape in shapes for left in self._drop_all([shape], [part])]
            case If():
                return _union(self._keep_if(shape, formula) for shape in shapes)
            case Evaluated(part, others):
                kept = self._keep_all(list(KINDS.values()), [part])
                closed = [piece for shape in kept for piece in _with_unevaluated(shape, others)]
                return self._inhabited(meet(shape, other) for shape in shapes for other in closed)
        assert isinstance(formula, Reference)
        return self._keep(shapes, formula.target)

    def _keep_all(self, shapes: list[Shape], formulas: Iterable[Formula]) -> list[Shape]:
        for formula in formulas:
            shapes = self._keep(shapes, formula)
        return shapes

    def _keep_one(self, shapes: list[Shape], parts: tuple[Formula, ...]) -> list[Shape]:
        """Returns the shapes of the values that meet just one of the formulas."""
        each = [self._keep(shapes, part) for part in parts]
        if _are_distinct_constants([shape for kept in each for shape in kept]):  # There may be thousands of those.
            return _union(each)
        met = [index for index, kept in enumerate(each) if kept]
        return _union(self._drop_all(each[index], [parts[other] for other in met if other != index]) for index in met)

    def _keep_if(self, shape: Shape, formula: If) -> list[Shape]:
        meeting = self._keep([shape], formula.condition)
        if not meeting:
            return self._keep([shape], formula.otherwise)
        if formula.otherwise is ALWAYS and not self._drop(meeting, formula.then):
            return [shape]
        failing = self._drop([shape], formula.condition)
        return _union([self._keep(failing, formula.otherwise), self._keep(meeting, formula.then)])

    def _drop_all(self, shapes: list[Shape], formulas: Iterable[Formula]) -> list[Shape]:
        """Returns the shapes of those values that meet none of the formulas. A shape is split only if it has to be."""
        pieces = [[shape] for shape in shapes]
        for formula in formulas:
            for index, shape in enumerate(shapes):
                left = _union(self._drop_from(piece, formula) for piece in pieces[index])
                if len(left) > _MAX_PIECES and isinstance(shape, Array | Object):
                    sound = [piece for piece in left if not piece.flaw]
                    left = [*sound[:_MAX_PIECES], flawed(shape, "a value that has to differ from so many others")]
                pieces[index] = left
        return _union(pieces)

    def _drop_from(self, shape: Shape, formula: Formula) -> list[Shape]:
        return self._drop([shape], formula) if not shape.flaw and self._keep([shape], formula) else [shape]

    def _drop(self, shapes: list[Shape], formula: Formula) -> list[Shape]:
        """Returns the shapes of those values that fail the formula."""
        if not shapes:
            return []
        self._deadline.check()
        match formula:
            case Is(allowed):
                kinds = {other.kind for other in allowed}
                of_other_kinds = [shape for shape in shapes if shape.kind not in kinds]
                return _union([of_other_kinds, *(self._outside(shapes, other) for other in allowed)])
            case Limit(limit):
                return self._outside(shapes, limit)
            case AllOf(parts):
                return _union(self._drop(shapes, part) for part in parts)
            case AnyOf(parts):
                return self._drop_all(shapes, parts)
            case OneOf(parts):
                met = [(kept, part) for part in parts if (kept := self._keep(shapes, part))]
                twice = (self._keep(kept, other) for (kept, _), (_, other) in itertools.combinations(met, 2))
                return _union([self._drop_all(shapes, parts), *twice])
            case Not(part):
                return self._keep(shapes, part)
            case If(condition, then, otherwise):
                meeting, failing = self._keep(shapes, condition), self._drop_all(shapes, [condition])
                return _union([self._drop(meeting, then), self._drop(failing, otherwise)])
            case Evaluated(part):
                objects = [shape for shape in shapes if isinstance(shape, Object)]
                unknown = [flawed(shape, "an object that has to fail unevaluatedProperties") for shape in objects]
                return _union([self._drop(shapes, part), unknown])
        assert isinstance(formula, Reference)
        return self._drop(shapes, formula.target)

    def _outside(self, shapes: list[Shape], other: Shape) -> list[Shape]:
        """Returns the shapes of those values that are of the other shape's kind, but do not have it."""
        return self._inhabited(
            piece for shape in shapes if shape.kind == other.kind for piece in difference(shape, other)
        )

    def _inhabited(self, shapes: Iterable[Shape | None]) -> list[Shape]:
        """Returns the shapes without those for which it can prove that they have no values."""
        return _union([[shape for shape in shapes if shape and self._may_have_values(shape)]])

    def _may_have_values(self, shape: Shape) -> bool:
        self._deadline.check()
        if isinstance(shape, String):
            return self._may_have_texts(shape)
        if isinstance(shape, Array):
            return all(self.shapes(shape.item(index)) for index in range(min(shape.least, len(shape.first) + 1)))
        if isinstance(shape, Object):
            keys = self.key_shapes(shape)
            return all(any(one.has(key) for one in keys) and self.shapes(shape.value(key)) for key in shape.required)
        return True


def _union(groups: Iterable[list[Shape]]) -> list[Shape]:
    """Returns all the shapes, each once. Constants of one kind become one shape."""
    shapes: dict[Shape, None] = {}
    values: dict[tuple[str, str], dict[object, None]] = {}
    for shape in itertools.chain.from_iterable(groups):
        if isinstance(shape, Constants):
            values.setdefault((shape.kind, shape.flaw), {}).update(dict.fromkeys(shape.values))
        else:
            shapes[shape] = None
        if len(shapes) > _MAX_SHAPES:
            raise ValueError(f"{TOO_COMPLEX}: a value has more than {_MAX_SHAPES} alternatives")
    constants = [Constants(kind=kind, flaw=flaw, values=tuple(found)) for (kind, flaw), found in values.items()]
    return [*constants, *shapes]


def _are_distinct_constants(shapes: list[Shape]) -> bool:
    listing = [shape for shape in shapes if isinstance(shape, Constants)]
    values = [(shape.kind, value) for shape in listing for value in shape.values]
    return len(listing) == len(shapes) and len(set(values)) == len(values)


def _as_derived(shape: Shape, before: Shape) -> Shape:
    """Returns a shape in which what has been added since `before` introduces no keys, as it stood under a `not`."""
    if not isinstance(shape, Object) or not isinstance(before, Object):
        return shape
    added = shape.members[len(before.members) :]
    derived = (dataclasses.replace(one, is_stated=False) if one.is_stated else one for one in added)
    return dataclasses.replace(shape, members=(*before.members, *derived))


def _with_unevaluated(shape: Shape, others: Formula) -> list[Shape]:
    """Returns a shape in which the properties that it says nothing of meet `others`.

    A value may also meet another branch of a union, which lists more of its properties. That is the flaw.
    """
    if not isinstance(shape, Object):
        return [shape]
    stated = [one for one in shape.members if one.is_stated]
    if any(one.others for one in stated):
        return [shape]
    listed = {key: ALWAYS for one in stated for key in one.listed}
    patterns = tuple((pattern, ALWAYS) for one in stated for pattern, _ in one.patterns)
    closed = dataclasses.replace(shape, members=(*shape.members, Members(listed, patterns, others)))
    return [closed, flawed(shape, "an object that fits several branches under unevaluatedProperties")]
