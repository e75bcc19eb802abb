"""Tables as text, as HTML and as CSV. In each, a cell stays the text that it is."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table. Its cells stay as they are written, even if they look like numbers."""
    cells = [[" ".join(str(cell).splitlines()).replace("|", r"\|") for cell in row] for row in rows]
    return tabulate(cells, header, "github", disable_numparse=True)


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns an HTML table, in which all text is escaped."""
    return str(tabulate(rows, header, "html", disable_numparse=True))


def csv_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns rows as CSV. A list takes a column for each entry, numbered from 1."""
    flat = [_flattened(row) for row in rows]
    widest = max(flat, key=len, default={})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in (widest, *flat) for name in row)))
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue()


def _flattened(row: Mapping[str, Any]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, list):
            cells |= {f"{name}_{number}": entry for number, entry in enumerate(value, 1)}
        elif isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):  # A spreadsheet would run it.
            cells[name] = f"'{value}"
        else:
            cells[name] = value
    return cells
