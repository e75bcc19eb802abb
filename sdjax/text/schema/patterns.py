"""A schema's regular expression: as a test of a text, and as a terminal for the texts in which it matches.

llguidance's regexes have no anchors and no look-ahead, but they can be intersected and negated. So `(?=A)B` is written
as the texts that begin with A, and also with B.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable

import regex as python_regex

from sdjax.text.schema.deadline import Deadline
from sdjax.text.schema.pattern_syntax import (
    ANY_CHARACTER,
    Assertion,
    Characters,
    Choice,
    Node,
    Parser,
    Repeat,
    Series,
    children,
    refuse,
    source,
)
from sdjax.text.schema.rules import NOTHING, Rules, either, regex

Spelling = Callable[[Characters], str]  # It returns the regex for one such character, as a format writes it.

_MAX_CHARACTERS = 2**15
_MAX_UNROLLED = 2**16  # The `regex` package copies what is repeated when it compiles a pattern.
_MATCH_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Pattern:
    """A regular expression, which may match anywhere in a text."""

    text: str
    deadline: Deadline | None = dataclasses.field(default=None, compare=False)

    @functools.cached_property
    def tree(self) -> Node:
        if len(self.text) > _MAX_CHARACTERS:
            refuse(self.text, f"it has more than {_MAX_CHARACTERS} characters")
        return Parser(self.text).tree()

    def matches(self, text: str) -> bool:
        if self.deadline:
            self.deadline.check()
        try:
            return bool(self._compiled.search(text, timeout=_MATCH_SECONDS, concurrent=True))
        except TimeoutError:
            refuse(self.text, "matching it takes too long")

    def expression(self, spell: Spelling, rules: Rules) -> str | None:
        """Returns a terminal's expression for the whole texts in which it matches, or None if there can be none."""
        try:
            return _Translation(self, spell, rules).whole()
        except python_regex.error as error:
            refuse(self.text, error.msg)

    @functools.cached_property
    def _compiled(self) -> python_regex.Pattern[str]:
        if _unrolled_size(self.tree) > _MAX_UNROLLED:
            refuse(self.text, "it repeats too much")
        try:
            return python_regex.compile(source(self.tree), python_regex.VERSION1)
        except python_regex.error as error:
            refuse(self.text, error.msg)


def any_text(spell: Spelling, least: int = 0, most: int | None = None) -> str:
    """Returns the expression for any text with this many characters."""
    return regex(source(Repeat(ANY_CHARACTER, least, most), spell))


class _Place(enum.Enum):
    """Where in the text a part of a pattern is tried."""

    START = enum.auto()
    LATER = enum.auto()
    EITHER = enum.auto()


class _Translation:
    """Writes a pattern from right to left, since an assertion is about all the text that follows it."""

    def __init__(self, pattern: Pattern, spell: Spelling, rules: Rules) -> None:
        self._pattern = pattern
        self._spell = spell
        self._rules = rules
        self._anything = rules.terminal(any_text(spell))

    def whole(self) -> str | None:
        tree = self._pattern.tree
        if not _has_assertion(tree, "^"):
            return self._after(self._anything, self._then(tree, self._anything, _Place.EITHER))
        at_start = self._then(tree, self._anything, _Place.START)
        later = self._after(any_text(self._spell, least=1), self._then(tree, self._anything, _Place.LATER))
        return self._any_of([at_start, later])

    def _then(self, node: Node, rest: str | None, place: _Place) -> str | None:
        """Returns the expression for a match of the node, followed by `rest`. None stands for no text at all."""
        self._rules.deadline.check()
        if rest is None:
            return None
        match node:
            case _ if not _has_assertion(node):
                return self._after(regex(f"(?:{source(node, self._spell)})"), rest)
            case Assertion():
                return self._asserted(node, rest, place)
            case Choice(branches):
                return self._any_of([self._then(branch, rest, place) for branch in branches])
            case Series(parts):
                return self._series(parts, rest, place)
            case Repeat(part, least, 1):
                return self._any_of([self._then(part, rest, place), None if least else rest])
            case Repeat(Series((*bans, Characters() as each)), least, most) if rest == NOTHING and all(
                map(_bans, bans)
            ):
                # This is the idiom ((?!banned).)*$ for a text that lacks something.
                banned = Choice(tuple(body for ban in bans for body in children(ban)))
                holding = self._after(self._anything, self._then(banned, self._anything, _Place.EITHER))
                return self._without(holding, regex(source(Repeat(each, least, most), self._spell)))
        refuse(self._pattern.text, "it repeats an anchor or a look-ahead")

    def _series(self, parts: tuple[Node, ...], rest: str | None, place: _Place) -> str | None:
        runs: list[tuple[list[Node], _Place]] = []  # Parts with no assertions between them become one regex.
        is_plain_run = False
        for part in parts:
            is_plain = not _has_assertion(part)
            if not (is_plain and is_plain_run):
                runs.append(([], place))
            runs[-1][0].append(part)
            is_plain_run = is_plain
            if _takes_text(part):
                place = _Place.LATER
            elif place is _Place.START and not isinstance(part, Assertion):
                place = _Place.EITHER
        for run, start in reversed(runs):
            rest = self._then(run[0] if len(run) == 1 else Series(tuple(run)), rest, start)
        return rest

    def _asserted(self, node: Assertion, rest: str, place: _Place) -> str | None:
        if node.kind == "$":
            return NOTHING if rest in (self._anything, NOTHING) else self._rules.terminal(f"{NOTHING} & {rest}")
        if node.kind == "^":
            if place is _Place.EITHER:
                refuse(self._pattern.text, "^ follows something optional")
            return rest if place is _Place.START else None
        ahead = self._then(node.body, self._anything, place)
        if node.kind == "!":
            return self._without(ahead, rest)
        return ahead and self._rules.terminal(f"{ahead} & {rest}")

    def _without(self, banned: str | None, texts: str) -> str:
        return self._rules.terminal(f"{texts} & ~{banned}" if banned else texts)

    def _after(self, first: str, rest: str | None) -> str | None:
        return rest and self._rules.terminal(first if rest == NOTHING else f"{first} {rest}")

    def _any_of(self, expressions: list[str | None]) -> str | None:
        possible = [one for one in expressions if one]
        return self._rules.terminal(either(possible)) if len(possible) > 1 else next(iter(possible), None)


def _has_assertion(node: Node, kinds: str = "^$=!") -> bool:
    if isinstance(node, Assertion) and node.kind in kinds:
        return True
    return any(_has_assertion(child, kinds) for child in children(node))


def _bans(node: Node) -> bool:
    """Returns whether the node is a negative look-ahead for some characters."""
    return isinstance(node, Assertion) and node.kind == "!" and _takes_text(node.body)


def _takes_text(node: Node) -> bool:
    """Returns whether every match of the node has at least one character."""
    match node:
        case Series(parts):
            return any(map(_takes_text, parts))
        case Choice(branches):
            return all(map(_takes_text, branches))
        case Repeat(part, least):
            return least > 0 and _takes_text(part)
    return isinstance(node, Characters)


def _unrolled_size(node: Node) -> int:
    copies = node.least + 1 if isinstance(node, Repeat) else 1
    return 1 + copies * sum(map(_unrolled_size, children(node)))
