"""Writes a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never goes back. So of the literals that can come next, none may begin with another.
"""

import json
import re
from collections.abc import Hashable, Iterable

from sdjax.text.schema.deadline import Deadline

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'


class Rules:
    """A grammar that is being written."""

    def __init__(self) -> None:
        self.deadline = Deadline()
        self.known: dict[Hashable, str] = {}  # A writer keeps the names of its rules here, for later ones to share.
        self._lines: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def text(self, start: str) -> str:
        """Returns the whole grammar, with this expression as its start."""
        return "\n".join([f"start: {start}", *self._lines.values()])

    def rule(self, expression: str) -> str:
        """Returns the name of a rule for the expression. Equal expressions share one."""
        return self._named("rule_{}", expression)

    def terminal(self, expression: str) -> str:
        """Returns the name of a terminal for the expression. Equal expressions share one."""
        return self._named("TERMINAL_{}", expression)

    def reserve(self) -> str:
        """Returns the name of a rule that may refer to itself. `define` has to follow."""
        name = f"rule_{len(self._lines)}"
        self._lines[name] = ""
        return name

    def define(self, name: str, expression: str, has_parameter: bool = False) -> None:
        """Defines a reserved rule. A parameter is a number of 64 bits, on which its alternatives may depend."""
        self._lines[name] = f"{name}{'::_' if has_parameter else ''}: {expression}"

    def any_of(self, expressions: list[str]) -> str:
        """Returns the name of a rule that has these alternatives."""
        return self.rule(either(expressions))

    def _named(self, form: str, expression: str, options: str = "") -> str:
        key = form + options, expression
        if key not in self._names:
            name = self._names[key] = form.format(len(self._lines))
            self._lines[name] = f"{name}{options}: {expression}"
        return self._names[key]


def either(expressions: Iterable[str]) -> str:
    """Returns the expression that has these alternatives, each once."""
    return " | ".join(dict.fromkeys(expressions))


def literal(text: str) -> str:
    """Returns the expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """Returns the expression for a regular expression."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"
