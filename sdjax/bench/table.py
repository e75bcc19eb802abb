"""Tables that read well in a terminal and paste into Markdown."""

from collections.abc import Sequence

from tabulate import tabulate


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table. Its cells stay as they are written, even if they look like numbers."""
    return tabulate(rows, header, "github", disable_numparse=True)
