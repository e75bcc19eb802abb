"""Reads users' prompt files: JSON Lines, JSON, a table in CSV or TSV, or plain text with a prompt on each line."""

import collections
import csv
import io
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

MAX_LINE = 2**24  # characters

_PROMPT_COLUMNS = ("prompt", "text")
# A table of one column has no delimiter, so its commas are text whether they are quoted or not. It gets the first.
_DELIMITERS = "\x1f,;\t|"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # Bytes that cannot be decoded become these surrogates.
_SUFFIXES = "the suffix gives the format: .jsonl has an object on each line, .json one list, .csv a table and .txt text"

_Lines = Iterator[tuple[str, str]]  # Each has its place, and its text with the line break.


class Record(NamedTuple):
    """One prompt of a file."""

    place: str  # The file and the line, for errors.
    prompt: str | list[Any]  # A text, or the messages of a conversation.
    fields: dict[str, Any]  # The whole object or row. A line of text has none.


class JsonLine(NamedTuple):
    """One line of a file in JSON Lines."""

    number: int
    value: Any = None
    problem: str | None = None  # This says why it has no value.


def read_records(path: str | os.PathLike[str]) -> Iterator[Record]:
    """Yields a file's prompts. Its suffix gives the format, and any unknown one, as a pipe has, means JSON Lines."""
    path = Path(path)
    match path.suffix.lower():
        case ".txt":
            records: Iterator[Record] = (
                Record(place, text.strip(), {}) for place, text in _lines(path) if text.strip()
            )
        case ".csv" | ".tsv":
            records = _table(path)
        case ".json":
            records = _json_list(path)
        case _:
            records = _json_objects(path)
    if (first := next(records, None)) is None:
        raise ValueError(f"{path} holds no prompts")
    yield first
    yield from records


def read_json_lines(path: str | os.PathLike[str]) -> Iterator[JsonLine]:
    """Yields each line that is not blank. A bad one does not keep the others from being read."""
    for number, text, problem in _numbered_lines(Path(path)):
        if problem:
            yield JsonLine(number, problem=problem)
        elif text.strip():
            try:
                yield JsonLine(number, json.loads(text))
            except (ValueError, RecursionError) as error:
                yield JsonLine(number, problem=f"{_not_json(error)}; write one object on each line")


def _numbered_lines(path: Path) -> Iterator[tuple[int, str, str | None]]:
    """Yields each line's number and text, and what is wrong with it, if anything is."""
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek()), "surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    yield number, "", f"longer than {MAX_LINE} characters; write one prompt on each line"
                    while line and not line.endswith("\n"):
                        line = file.readline(MAX_LINE)
                elif _NOT_TEXT.search(line):
                    yield number, "", f"not valid {file.encoding} text; save the file as UTF-8"
                else:
                    yield number, line.lstrip("\ufeff"), None  # Files that were concatenated each bring a BOM.
    except UnicodeError as error:
        raise ValueError(f"{path} is not valid text; save the file as UTF-8: {error}") from error
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error


def _lines(path: Path) -> _Lines:
    for number, text, problem in _numbered_lines(path):
        if problem:
            raise ValueError(f"{path}, line {number}: {problem}")
        yield f"{path}, line {number}", text


def _json_objects(path: Path) -> Iterator[Record]:
    """Yields the records of JSON Lines. Comments above the first are skipped."""
    lines = ((place, text) for place, text in _lines(path) if text.strip())
    for place, text in itertools.dropwhile(lambda line: line[1].startswith("#"), lines):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {_not_json(error)}; {_SUFFIXES}") from error
        yield _record(value, place)


def _json_list(path: Path) -> Iterator[Record]:
    """Yields the records of a JSON file, which holds a list of objects or strings, or a single one."""
    document = io.StringIO()
    for _, text in _lines(path):
        document.write(text)
        if document.tell() > MAX_LINE:
            raise ValueError(f"{path}: JSON of more than {MAX_LINE} characters; use JSON Lines (.jsonl)")
    try:
        value = json.loads(document.getvalue())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {getattr(error, 'lineno', 1)}: {_not_json(error)}; {_SUFFIXES}") from error
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield _record({"prompt": item} if isinstance(item, str) else item, f"{path}, item {number}")


def _not_json(error: Exception) -> str:
    return f"not JSON ({getattr(error, 'msg', error)})"


def _record(value: Any, place: str) -> Record:
    if isinstance(value, dict):
        turns, messages = value.get("turns"), value.get("messages")
        text = turns[0] if isinstance(turns, list) and turns else value.get("prompt", value.get("text"))
        if isinstance(text, str) and text.strip():
            return Record(place, text, value)
        if text is None and isinstance(messages, list) and messages:
            return Record(place, messages, value)
    raise ValueError(
        f"{place}: expected an object whose 'prompt' is text, whose 'turns' is a list of texts, "
        "or whose 'messages' is a conversation"
    )


def _table(path: Path) -> Iterator[Record]:
    """Yields a table's rows that are not blank, each placed at the line where it starts."""
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    lines = _lines(path)
    names, delimiter = _read_header(path, lines)
    column = next(name for name in _PROMPT_COLUMNS if name in names)
    for place, text in lines:
        if not text.strip():
            continue
        row_lines = itertools.chain([text], (more for _, more in lines))  # A quoted cell may span lines.
        try:
            row = next(csv.DictReader(row_lines, names, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise ValueError(f"{place}: a quoted cell does not end properly; double each quote inside it") from error
        if any(cell.strip() for cell in row.pop(None, ())):
            raise ValueError(f"{place}: more cells than columns; put quotes around a prompt that has {delimiter!r}")
        fields = {name: cell.strip() for name, cell in row.items() if name and cell is not None}
        if fields.get(column):
            yield Record(place, fields[column], fields)
        elif any(fields.values()):
            raise ValueError(f"{place}: the column {column!r} is empty; fill it in, or delete the row")


def _read_header(path: Path, lines: _Lines) -> tuple[list[str], str]:
    """Reads up to the first row that names the prompts' column. Returns its names, and the delimiter between them."""
    for skipped, (place, text) in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if not any(name in _PROMPT_COLUMNS for name in names):
                continue
            if repeated := [name for name, count in collections.Counter(names).items() if name and count > 1]:
                raise ValueError(f"{place}: two columns are named {repeated[0]!r}; rename one")
            if skipped:  # They may be prompts, above one that looks like a header.
                logger.warning("%s is the table's header, so the lines above it are skipped", place)
            return names, delimiter
    raise ValueError(
        f"{path}: no row names a column 'prompt' or 'text'; for only a prompt on each line, use the suffix .txt"
    )
