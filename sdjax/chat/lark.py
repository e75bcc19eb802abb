"""Writes the grammar of a chat's reply, whose markers may be tokens of their own."""

import re
from collections.abc import Collection, Mapping

from sdjax.text.schema.rules import ANY_TEXT, NOTHING, Rules, literal


class Lark(Rules):
    """A grammar that is being written.

    `markers` are the tokenizer's added tokens. A format that has one of them means the token, not its spelling.
    """

    def __init__(self, markers: Mapping[str, int], eos_ids: Collection[int]) -> None:
        super().__init__()
        self._markers = markers
        self._eos_ids = eos_ids

    def markup(self, text: str) -> str:
        """Returns the expression for a piece of a format."""
        pieces = self._pieces(text)
        return (
            " ".join(f"<[{self._markers[one]}]>" if one in self._markers else literal(one) for one in pieces) or NOTHING
        )

    def tokens_in(self, text: str) -> list[int]:
        """Returns the ids of the markers in a piece of a format."""
        return [self._markers[piece] for piece in self._pieces(text) if piece in self._markers]

    def is_token(self, text: str) -> bool:
        return text in self._markers

    def any_token_but(self, tokens: Collection[int]) -> str:
        """Returns the expression for one token that is neither among these nor an EOS."""
        excluded = ",".join(map(str, sorted({*tokens, *self._eos_ids})))
        return f"<[^{excluded}]>"

    def through(self, marker: str) -> str:
        """Returns the expression for anything at all, up to and with the first marker."""
        if self.is_token(marker):
            return f"{self.any_token_but(self.tokens_in(marker))}* {self.markup(marker)}"
        return self._named("rule_{}", f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def _pieces(self, text: str) -> list[str]:
        """Splits a text into its markers and what stands between them."""
        found = sorted((marker for marker in self._markers if marker in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        return [piece for piece in pieces if piece]


def without(text: str) -> str:
    """Returns the expression of a terminal for any text that lacks this one, whose first character must not recur.

    A complement would be shorter. But beside a bound on the length, the lexer would give up on proving it empty.
    """
    first, *rest = (f"\\x{{{ord(character):x}}}" for character in text)
    assert first not in rest
    astray = ""  # This may follow the first character: text that ends, or turns away, before it has spelled the rest.
    for character in reversed(rest):
        astray = f"(?:[^{first}{character}][^{first}]*{f'|{character}{astray}' if astray else ''})?"
    return f"/[^{first}]*(?:{first}{astray})*/"
