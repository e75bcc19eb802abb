"""Writes the rules for the values that fit a schema."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sdjax.text.schema.entries import Entries, Entry, entries_rule, repeated
from sdjax.text.schema.formulas import Conditions, conditions
from sdjax.text.schema.notation import Json, Notation
from sdjax.text.schema.reader import Reader
from sdjax.text.schema.rules import Rules, either, literal
from sdjax.text.schema.scalars import may_have_texts, number_rule, spellings, text_of
from sdjax.text.schema.sets import choices
from sdjax.text.schema.shapes import Array, Constants, Number, Object, Shape, String, meet
from sdjax.text.schema.solver import Solver

_MAX_OVERLAPPING = 3  # Among more `patternProperties` than this, a key may match only one.

# It takes a key, or the shape of unlisted keys, and the conditions of the value. None means that no value fits.
MemberWriter = Callable[[str | String, Conditions], str | None]


def answer_grammar(schema: Any, whitespace: str | None) -> str:
    """Returns the grammar of the JSON texts that fit a schema. An object's properties keep the schema's order."""
    rules = Rules()
    with writing(schema, Json(rules, whitespace), rules, any_order=False) as writer:
        start = writer.any_of([writer.value(writer.root)])
    return rules.text(start)


@contextlib.contextmanager
def writing(schema: Any, notation: Notation, rules: Rules, any_order: bool) -> Iterator["Writer"]:
    """Yields a writer for a schema's values. The rules that it names are all defined when the block ends."""
    try:
        writer = Writer(schema, notation, rules, any_order)
        yield writer
        writer.finish()
    except RecursionError:
        raise ValueError("the schema nests too deep, or its references go round in a circle") from None
    except OverflowError:
        raise ValueError("a number in the schema is too large") from None


class Writer:
    """Writes the values of one schema in one notation. With `any_order`, an object's members may come in any."""

    def __init__(self, schema: Any, notation: Notation, rules: Rules, any_order: bool) -> None:
        self.root = conditions([Reader(schema, rules.deadline).read(schema)])
        self._notation = notation
        self._rules = rules
        self._any_order = any_order
        self._solver = Solver(rules.deadline)
        self._undefined: list[tuple[str, Conditions]] = []
        self._possible: dict[Conditions, bool] = {}
        self._open: set[Conditions] = set()  # It is asking whether these are possible.
        self._circles = 0  # It has met one of those again this many times.
        self._flaw = ""

    def any_of(self, expressions: Iterable[str | None]) -> str:
        """Returns the name of a rule for those of the expressions that could be written, or raises if none could."""
        return self._rules.rule(self._either(expressions))

    def shapes(self, wanted: Conditions) -> list[Shape]:
        """Returns the shapes that meet the conditions, and for which a value can be written."""
        return [shape for shape in self._solver.shapes(wanted) if self._can_write(shape)]

    def value(self, wanted: Conditions) -> str | None:
        """Returns the name of the rule for a value, or None if no value meets the conditions."""
        if not self._is_possible(wanted):
            return None
        key = self._notation, self._any_order, wanted
        if key not in self._rules.known:
            self._rules.known[key] = self._rules.reserve()
            self._undefined.append((self._rules.known[key], wanted))
        return self._rules.known[key]

    def finish(self) -> None:
        """Defines the rules that have been named. They wait until now, since a value may hold others like it."""
        for name, wanted in self._undefined:
            self._rules.define(name, self._either(map(self.shape, self.shapes(wanted))))

    def shape(self, shape: Shape) -> str | None:
        """Returns the expression for the values of a shape."""
        self._rules.deadline.check()
        match shape:
            case Object():
                return self.object(self.members(shape, self.member))
            case Array():
                return self._bracketed("[", self._items(shape), "]")
            case Number():
                return number_rule(shape, self._rules)
            case Constants(kind="null"):
                return either(map(literal, self._notation.nulls))
            case Constants(kind="boolean" | "number"):
                return self._rules.terminal(either(literal(text) for one in shape.values for text in spellings(one)))
        text = self._text(shape)
        return text and self._notation.string(text)

    def object(self, members: Entries | None) -> str | None:
        return self._bracketed("{", self._entries(members, self._any_order), "}")

    def member(self, key: str | String, wanted: Conditions) -> str | None:
        """Returns the expression for a key and its value. It is a `MemberWriter`."""
        if not (value := self.value(wanted)):
            return None
        if isinstance(key, str):
            return f"{self._notation.key(key)} {value}"
        text = self._text(key)
        return text and f"{self._notation.any_key(text)} {value}"

    def members(self, shape: Object, write: MemberWriter, has_unlisted: bool = True) -> Entries | None:
        """Returns an object's members, or None if those that it needs cannot be written."""
        names = [one for one in self._solver.key_shapes(shape) if not one.flaw]
        enumerated = [key for one in names if isinstance(one, Constants) for key in one.values]
        keys = tuple(dict.fromkeys([*shape.keys, *enumerated]))
        required = set(shape.required)
        listed = []
        for key in keys:
            self._rules.deadline.check()
            if any(one.has(key) for one in names) and (member := write(key, shape.value(key))):
                listed.append(Entry(member, key in required))
            elif key in required:
                return None
        others = []
        for unlisted, wanted in _unlisted(shape, keys) if has_unlisted else ():
            self._rules.deadline.check()
            named = [both for one in names if isinstance(both := meet(one, unlisted), String)]
            others += [write(one, wanted) for one in named if self._is_possible(wanted) and may_have_texts(one)]
        others_rule = self.any_of(others) if any(others) else None
        entries = Entries(listed, others_rule, shape.least, shape.most)
        return entries if entries.is_possible else None

    def _either(self, expressions: Iterable[str | None]) -> str:
        if possible := either(filter(None, expressions)):
            return possible
        raise ValueError(f"{self._flaw} cannot be enforced" if self._flaw else "no value fits the schema")

    def _text(self, shape: String | Constants) -> str | None:
        return text_of(shape, self._notation.spell, self._notation.spell_text, self._rules)

    def _bracketed(self, opening: str, inner: str | None, closing: str) -> str | None:
        return inner and f"{self._notation.mark(opening)} {inner} {self._notation.mark(closing)}"

    def _entries(self, entries: Entries | None, any_order: bool) -> str | None:
        return entries and entries_rule(entries, self._notation.mark(","), any_order, self._rules)

    def _items(self, shape: Array) -> str | None:
        """Returns the expression for what stands between an array's brackets."""
        most = self._most_items(shape)
        if shape.is_unique and most not in (0, 1):
            if shape.first:
                raise ValueError("uniqueItems cannot be enforced in a tuple, or beside contains")
            listed = [Entry(self.any_of([self.shape(one)])) for one in choices(self.shapes(shape.rest))]
            return self._entries(Entries(listed, None, shape.least, most), any_order=True)
        if not shape.first or most == 0:
            return self._entries(Entries([], self.value(shape.rest), shape.least, most), any_order=False)
        comma = self._notation.mark(",")
        count = len(shape.first) if most is None else min(most, len(shape.first))
        tail = ""
        if most != count:
            tail = repeated(f"({comma} {self.value(shape.rest)})", shape.least - count, most and most - count)
        for index in reversed(range(count)):
            rule = self._rules.rule(f"{comma if index else ''} {self.value(shape.first[index])} {tail}")
            tail = rule if index < shape.least else f"{rule}?"
        return tail

    def _most_items(self, shape: Array) -> int | None:
        """Returns how many items of an array can be written."""
        limits = [] if shape.most is None else [shape.most]
        items = enumerate([*shape.first, shape.rest])
        limits += itertools.islice((index for index, wanted in items if not self._is_possible(wanted)), 1)
        return min(limits, default=None)

    def _is_possible(self, wanted: Conditions) -> bool:
        """Returns whether a finite value that meets the conditions can be written."""
        if wanted in self._possible:
            return self._possible[wanted]
        if wanted in self._open:
            self._circles += 1
            return False
        circles = self._circles
        self._open.add(wanted)
        is_possible = any(map(self._can_write, self._solver.shapes(wanted)))
        self._open.remove(wanted)
        if is_possible or circles == self._circles or not self._open:  # Otherwise an open one may yet be possible.
            self._possible[wanted] = is_possible
        return is_possible

    def _can_write(self, shape: Shape) -> bool:
        self._rules.deadline.check()
        if shape.flaw:
            self._flaw = shape.flaw
            return False
        if isinstance(shape, Object) and shape.least > len(shape.required):
            return self.members(shape, lambda _, wanted: '""' if self._is_possible(wanted) else None) is not None
        if isinstance(shape, Object):
            names = [one for one in self._solver.key_shapes(shape) if not one.flaw]
            is_named = all(any(one.has(key) for one in names) for key in shape.required)
            return is_named and all(self._is_possible(shape.value(key)) for key in shape.required)
        if not isinstance(shape, Array):
            return True
        if shape.is_unique and shape.least > 1 and (shape.first or len(choices(self.shapes(shape.rest))) < shape.least):
            self._flaw = f"uniqueItems beside minItems={shape.least}"
            return False
        return all(self._is_possible(shape.item(index)) for index in range(min(shape.least, len(shape.first) + 1)))


def _unlisted(shape: Object, keys: tuple[str, ...]) -> Iterator[tuple[String, Conditions]]:
    """Yields the shapes of an object's other keys, by which patterns match in them, with their values' conditions."""
    patterns = tuple(dict.fromkeys(pattern for one in shape.members for pattern, _ in one.patterns))
    for count in range(len(patterns) + 1 if len(patterns) <= _MAX_OVERLAPPING else 2):
        for matched in itertools.combinations(patterns, count):
            unmatched = tuple(pattern for pattern in patterns if pattern not in matched)
            wanted = conditions(formula for one in shape.members for formula in one.of_unlisted(matched))
            yield String(matched=matched, unmatched=unmatched, excluded=keys), wanted
