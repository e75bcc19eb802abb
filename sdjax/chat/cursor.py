"""Reads a text that is still being written. A step that needs more of it yields, and goes on when that has come."""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

# Decoded text never has a lone surrogate, so no model can write these two.
END = "\udfff"  # It follows a reply that has ended by itself.
BREAK = "\udffe"  # It stands within a marker that was spelled in ordinary tokens, so that no pattern matches that.

_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]


class MalformedError(ValueError):
    """The text is not what its format requires."""


def plain(text: str) -> str:
    """Returns the text as the model wrote it."""
    return text.replace(BREAK, "").replace(END, "")


def bounded(pattern: str) -> str:
    """Returns the pattern with a limit on white space. Each token of an endless run would have it read again."""
    return pattern.replace(r"\s*", r"\s{0,128}")


class Cursor:
    """A place in a growing text.

    A match counts as soon as it is whole. So a pattern whose end is optional, or repeats, has to look ahead at what
    stops it.
    """

    def __init__(self, text: str = "") -> None:
        self.text = text
        self.place = 0

    def peek(self, pattern: str) -> Step[regex.Match | None]:
        """Returns the pattern's match at this place, if it has one."""
        while (found := _compiled(pattern).match(self.text, self.place, partial=self._may_grow)) and found.partial:
            yield
        return found

    def take(self, pattern: str) -> Step[regex.Match | None]:
        """Returns the pattern's match at this place, if it has one, and moves past it."""
        if found := (yield from self.peek(pattern)):
            self.place = found.end()
        return found

    def expect(self, pattern: str) -> Step[regex.Match]:
        """Returns the pattern's match at this place, and moves past it. Raises if it has none."""
        if found := (yield from self.take(pattern)):
            return found
        raise MalformedError(f"expected {pattern}")

    def find(self, pattern: str, passed: Callable[[str], object] | None = None) -> Step[regex.Match]:
        """Returns the pattern's next match, or else that of `END`. `passed` gets the text before it, piece by piece."""
        start = self.place
        while True:
            found = _compiled(f"{pattern}|{END}").search(self.text, start, partial=self._may_grow)
            end = found.start() if found else len(self.text)
            if passed:
                passed(plain(self.text[start:end]))
            if found and not found.partial:
                return found
            start = end
            yield

    def through(self, pattern: str, passed: Callable[[str], object]) -> Step[regex.Match]:
        """Moves past what `find` finds, and returns that. Raises if the text ends first."""
        found = yield from self.find(pattern, passed)
        self.place = found.end()
        if found[0] == END:
            raise MalformedError(f"expected {pattern}")
        return found

    @property
    def _may_grow(self) -> bool:
        return not self.text.endswith(END)


@functools.lru_cache(maxsize=512)
def _compiled(pattern: str) -> regex.Pattern:
    return regex.compile(bounded(pattern), regex.DOTALL)
