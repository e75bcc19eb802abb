"""Parses a schema's regular expression into a tree, and writes that in a syntax that Rust and Python share."""

import dataclasses
import re
import reprlib
from collections.abc import Callable
from typing import NoReturn

_SHORTHANDS = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t-\r\p{Z}\ufeff"}  # These are JavaScript's, as in any schema.
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\z": "$", r"\Z": "$"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SURROGATES = range(0xD800, 0xE000)


@dataclasses.dataclass(frozen=True)
class Characters:
    """One character out of a set."""

    members: str  # It is a class in brackets.
    ignores_case: bool = False

    def regex(self, within: str = "") -> str:
        """Returns its regex. With a class as `within`, that matches only the members that are in both."""
        members = f"[{self.members}&&{within}]" if within else self.members
        return f"(?i:{members})" if self.ignores_case else members


@dataclasses.dataclass(frozen=True)
class Series:
    parts: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Choice:
    branches: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    part: "Node"
    least: int
    most: int | None


@dataclasses.dataclass(frozen=True)
class Assertion:
    """An anchor or a look-ahead. It matches no characters."""

    kind: str  # "^", "$", "=" or "!"
    body: "Node" = Series(())


Node = Characters | Series | Choice | Repeat | Assertion
ANY_CHARACTER = Characters(r"[\x00-\U0010ffff]")


def source(node: Node, spell: Callable[[Characters], str] = Characters.regex) -> str:
    """Returns a tree as a regex, in which `spell` writes each character. Only Python takes its assertions."""
    match node:
        case Characters():
            return spell(node)
        case Series(parts):
            return "".join(source(part, spell) for part in parts)
        case Choice(branches):
            return f"(?:{'|'.join(source(branch, spell) for branch in branches)})"
        case Repeat(part, least, most):
            return f"(?:{source(part, spell)}){{{least},{'' if most is None else most}}}"
        case Assertion(kind, body):
            return {"^": r"\A", "$": r"\Z"}.get(kind) or f"(?{kind}{source(body, spell)})"


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Series(nodes) | Choice(nodes):
            return nodes
        case Repeat(part=child) | Assertion(body=child):
            return (child,)
    return ()


def refuse(pattern: str, cause: str) -> NoReturn:
    raise ValueError(f"the pattern {reprlib.repr(pattern)} cannot be enforced: {cause}")


class Parser:
    """Reads one pattern from left to right."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._place = 0
        self._flags = ""

    def tree(self) -> Node:
        tree = self._choice()
        if self._place < len(self._pattern):
            refuse(self._pattern, "it closes a group that is not open")
        return tree

    def _take(self, expected: str) -> re.Match[str] | None:
        """Moves past what matches the regex here, if anything does."""
        found = re.compile(expected, re.DOTALL | re.ASCII).match(self._pattern, self._place)
        if found:
            self._place = found.end()
        return found

    def _choice(self) -> Node:
        branches = [self._series()]
        while self._take(r"\|"):
            branches.append(self._series())
        return Choice(tuple(branches)) if len(branches) > 1 else branches[0]

    def _series(self) -> Node:
        parts = []
        while not self._take(r"(?=[|)]|\Z)"):
            if flags := self._take(r"\(\?([isu]+)\)"):
                self._flags += flags[1]
            else:
                parts.append(self._repeated(self._atom()))
        return parts[0] if len(parts) == 1 else Series(tuple(parts))

    def _repeated(self, part: Node) -> Node:
        if sign := self._take(r"([*+?])\??"):
            return Repeat(part, *_COUNTS[sign[1]])
        if not (bounds := self._take(r"\{(\d+)(,?)(\d*)\}\??")):
            return part
        least = int(bounds[1])
        most = int(bounds[3]) if bounds[3] else None if bounds[2] else least
        if most is not None and most < least:
            refuse(self._pattern, f"{bounds[0]} is out of order")
        return Repeat(part, least, most)

    def _atom(self) -> Node:
        if anchor := self._take(r"[$^]|\\[AzZ]"):
            return Assertion(_ANCHORS[anchor[0]])
        if opening := self._take(r"\((?!\?)|\(\?P?<\w+>|\(\?(?P<flags>[isu]*):|\(\?(?P<look>[=!])"):
            return self._group(opening["flags"] or "", opening["look"])
        if other := self._take(r"\(\?.{0,2}|\\[bBk1-9]|[*+?]"):
            refuse(self._pattern, f"{other[0]} is not supported there")
        if self._take(r"\[\^\]"):
            return ANY_CHARACTER
        if self._take(r"\."):
            return ANY_CHARACTER if "s" in self._flags else Characters(r"[^\n]")
        if bracket := self._take(r"\[\^?"):
            members = bracket[0] + self._members() + "]"
        else:
            members = f"[{_written(self._member())}]"
        return Characters(members, "i" in self._flags)

    def _group(self, flags: str, look: str | None) -> Node:
        outer_flags = self._flags
        self._flags += flags
        body = self._choice()
        self._flags = outer_flags
        if not self._take(r"\)"):
            refuse(self._pattern, "a group is not closed")
        return Assertion(look, body) if look else body

    def _members(self) -> str:
        """Reads the rest of a class, and returns what stands between its brackets."""
        members: list[str] = []
        while not (members and self._take(r"\]")):
            if named := self._take(r"\[:[a-z]+:\]"):
                members.append(named[0])
                continue
            first = self._member()
            if not isinstance(first, int) or not self._take(r"-(?!\]|\\[dwspDWSP])"):
                members.append(_written(first))
                continue
            last = self._member()
            if not isinstance(last, int) or last < first:
                refuse(self._pattern, "a range is out of order")
            members.append(_range(first, last))
        return "".join(members)

    def _member(self) -> int | str:
        """Reads one character and returns its code, or reads a shorthand and returns its class."""
        if shorthand := self._take(r"\\([dwsDWS])"):
            return f"[{'^' if shorthand[1].isupper() else ''}{_SHORTHANDS[shorthand[1].lower()]}]"
        if category := self._take(r"\\[pP](?:\{[\w=]+\}|[A-Z])"):
            return category[0]
        if code := self._take(r"\\(?:[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4}))"):
            return int(code[1] or code[2] or code[3], 16)
        if escape := self._take(r"\\([nrtfv0b]|[^0-9A-Za-z])"):
            return ord(_CONTROLS.get(escape[1], escape[1]))
        if plain := self._take(r"[^\\]"):
            return ord(plain[0])
        rest = self._pattern[self._place : self._place + 2]
        refuse(self._pattern, f"{rest} is not supported" if rest else "a class is not closed")


def _written(member: int | str) -> str:
    return member if isinstance(member, str) else _range(member, member)


def _range(first: int, last: int) -> str:
    """Returns a range for a class. It leaves out surrogates, which no text in UTF-8 has."""
    first = _SURROGATES.stop if first in _SURROGATES else first
    last = _SURROGATES.start - 1 if last in _SURROGATES else last
    if first > last:
        return f"[^{ANY_CHARACTER.members}]"
    return _escaped(first) if first == last else f"{_escaped(first)}-{_escaped(last)}"


def _escaped(code: int) -> str:
    if code >= 128:
        return f"\\U{code:08x}"
    return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
