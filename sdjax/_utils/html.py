"""Text as HTML for a notebook. Styles are inline and colours translucent, so that they suit a light or a dark theme."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# The target's own tokens are warm and underlined, and drafted ones cool, so hue is not the only sign.
ORIGINS = {
    "draft": "background-color: rgba(0, 110, 130, 0.35)",  # A grammar or a prediction drafted it.
    "correction": "background-color: rgba(213, 94, 0, 0.35); text-decoration: underline",
    "bonus": "background-color: rgba(240, 210, 50, 0.45); text-decoration: underline dotted",
    "plain": "background-color: rgba(128, 128, 128, 0.1)",
}
_PROPOSERS = ("0, 158, 115", "40, 140, 230", "170, 100, 210", "0, 200, 220", "130, 190, 40", "230, 110, 170")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Piece(NamedTuple):
    """Some text, with the source that gives it its colour."""

    text: str
    source: str
    tooltip: str


def coloured(pieces: Sequence[Piece], proposers: Sequence[str], counts: Mapping[str, int], summary: str) -> str:
    """Returns the pieces in their sources' colours, under a legend of the counts and the summary."""
    colours = zip(proposers, _PROPOSERS, strict=False)
    styles = {name: f"background-color: rgba({colour}, 0.35)" for name, colour in colours} | ORIGINS
    keys = [_span(f" {source}: {count} ", styles[source]) for source, count in counts.items()]
    text = "".join(_span(piece.text, styles[piece.source], piece.tooltip) for piece in pieces if piece.text)
    return _paragraph(" ".join([*keys, _escape(summary)]), "font-size: 85%") + _paragraph(text)


def muted(text: str) -> str:
    """Returns the text as a grey paragraph."""
    return _paragraph(_span(text, "color: gray"))


def _paragraph(content: str, style: str = "line-height: 1.6") -> str:
    """Wraps the content in a `pre`, where a notebook does not typeset what stands between dollar signs as maths."""
    return f'<pre style="white-space: pre-wrap; word-break: normal; margin: 6px 0; {style}">{content}</pre>'


def _span(text: str, style: str, tooltip: str = "") -> str:
    title = f' title="{_escape(tooltip)}"' if tooltip else ""
    return f'<span style="{style}"{title}>{_escape(text)}</span>'


def _escape(text: str) -> str:
    """Escapes text, and spells out the characters that would vanish or reorder their neighbours."""
    return html.escape(_CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text))
