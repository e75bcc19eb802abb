"""Reads users' prompt files: JSON Lines, JSON, a table in CSV or TSV, or plain text with a prompt on each line."""

import codecs
import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

MAX_LINE = 2**24  # characters

_MAX_HEADER = 2**14
_MAX_PREAMBLE = 256  # A header is looked for in this many lines.
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_PROMPT_COLUMNS = ("prompt", "text")
_NO_DELIMITER = "\x1f"  # A table of one column has none, so its commas are text whether they are quoted or not.
# An object with a key, or a list of objects or of quoted strings. A prompt such as "[INST] Hello" is neither.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\s*\[\s*"(?:[^"\\]|\\.)*+"\s*(,|\]\s*$)')
_EXCEL_HINT = re.compile(r"sep=.\s*$")
_CELL_BORDER = re.compile(r"[,;|](?! )|\t")  # In a sentence, a space follows a comma.
_SPACE = re.compile(r"\s*")
_UNDECODED = "\udcff"  # no decoder gives a lone surrogate
codecs.register_error("sdjax.mark", lambda error: (_UNDECODED, error.end))


class Record(NamedTuple):
    place: str  # the file and the line, for errors
    prompt: str | list[Any]  # a text, or the messages of a conversation
    fields: dict[str, Any]


class _Line(NamedTuple):
    place: str
    text: str


def read_records(path: str | os.PathLike[str]) -> Iterator[Record]:
    """The suffix tells the format. If it does not, as on a pipe, the first lines do."""
    path = Path(path)
    unread = itertools.dropwhile(lambda line: line.text.isspace(), _lines(path))
    first = _without_preamble(list(itertools.islice(unread, _MAX_PREAMBLE)), path.suffix.lower())
    lines = itertools.chain(first, unread)
    if not first:
        records: Iterator[Record] = iter(())
    elif path.suffix.lower() in _JSON_SUFFIXES or _starts_as_json("".join(line.text for line in first[:4])):
        records = _json_lines(lines) if _is_whole_object(first[0].text) else _json_document(lines, path)
    elif path.suffix.lower() in _TABLE_SUFFIXES and _is_sentence(first[0].text):
        records = (Record(place, cells[0].strip(), {}) for place, cells in _rows(lines, _NO_DELIMITER))
    elif path.suffix.lower() in _TABLE_SUFFIXES or _is_header(first[0].text):
        records = _table(lines)
    else:
        records = (Record(place, text.strip(), {}) for place, text in lines if text.strip())
    if (record := next(records, None)) is None:
        raise ValueError(f"{path} holds no prompts")
    yield record
    yield from records


def _without_preamble(lines: list[_Line], suffix: str) -> list[_Line]:
    """Drops the comments above a table or JSON. Other text above a header is refused."""

    def is_comment(line: _Line) -> bool:
        return line.text.isspace() or line.text.lstrip('" ').startswith("#")

    rest = list(itertools.dropwhile(is_comment, lines))
    if not rest:
        return lines
    first = rest[0].text
    if (
        suffix in _JSON_SUFFIXES
        or _is_header(first)
        or all(_is_whole_object(line.text) or line.text.isspace() for line in rest[:4])
    ):
        return rest
    if suffix not in _TABLE_SUFFIXES or (_is_plain_header(lines[0].text) and not _is_plain_header(first)):
        return lines  # A header may itself begin with #.
    if _is_plain_header(first):
        return rest
    for line in rest[1:]:
        if _is_plain_header(line.text) and len(_header(line.text)[0]) > 1:
            raise ValueError(
                f"{line.place}: this looks like a header, but text stands above it; begin those lines with #"
            )
    return lines if _is_sentence(first) else rest


def _is_plain_header(line: str) -> bool:
    """Whether it names the prompts' column, and is no sentence that has such a word between two commas."""
    names, _ = _header(line)
    return bool(names) and (bool(_CELL_BORDER.search(line[:_MAX_HEADER])) or not any(" " in name for name in names))


class JsonLine(NamedTuple):
    number: int
    value: Any = None
    problem: str | None = None  # This says why it has no value.


def read_json_lines(path: str | os.PathLike[str]) -> Iterator[JsonLine]:
    """Yields each line that is not blank. A bad one does not keep the others from being read."""
    for number, text, problem in _numbered_lines(Path(path)):
        if problem:
            yield JsonLine(number, problem=problem)
        elif text.strip():
            try:
                yield JsonLine(number, json.loads(text))
            except (ValueError, RecursionError) as error:
                yield JsonLine(number, problem=_why_not_json(error))


def _lines(path: Path) -> Iterator[_Line]:
    for number, text, problem in _numbered_lines(path):
        if problem:
            raise ValueError(f"{path}, line {number}: {problem}")
        yield _Line(f"{path}, line {number}", text)


def _numbered_lines(path: Path) -> Iterator[tuple[int, str, str | None]]:
    """Each comes with what is wrong with it, if anything is."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            file = io.TextIOWrapper(raw, encoding, "sdjax.mark")
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    yield number, "", f"longer than {MAX_LINE} characters; write one prompt on each line"
                    while line and not line.endswith("\n"):
                        line = file.readline(MAX_LINE)
                elif _UNDECODED in line or "\0" in line:
                    yield number, "", f"not valid {encoding} text; save the file as UTF-8"
                else:
                    yield number, line.lstrip("\ufeff") or "\n", None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error


def _starts_as_json(text: str) -> bool:
    """A prompt may begin with a list and go on, as in '["b", "a"] sorted is'."""
    if not _JSON_START.match(text):
        return False
    line = text.partition("\n")[0].strip()
    try:
        value, end = json.JSONDecoder().raw_decode(line)
    except (ValueError, RecursionError):
        return True
    return isinstance(value, dict) or end == len(line)


def _is_whole_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _json_lines(lines: Iterable[_Line]) -> Iterator[Record]:
    for place, text in lines:
        if text.isspace():
            continue
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise _not_json(place, error) from error
        yield _record(value, place)


def _json_document(lines: Iterable[_Line], path: Path) -> Iterator[Record]:
    """A list of objects or strings, or indented objects one after another."""
    held, size = [], 0
    for line in lines:
        held.append(line)
        size += len(line.text)
        if size > MAX_LINE:
            raise ValueError(f"{path}: JSON of more than {MAX_LINE} characters; write one object on each line")
    text = "".join(line.text for line in held).strip()
    position, row = 0, 0
    while position < len(text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _not_json(held[getattr(error, "lineno", row + 1) - 1].place, error) from error
        if isinstance(value, list):
            if position or end < len(text):
                raise ValueError(f"{held[row].place}: a list must be the whole file; write one object on each line")
            for number, item in enumerate(value, 1):
                yield _record({"prompt": item} if isinstance(item, str) else item, f"{path}, item {number}")
        else:
            yield _record(value, held[row].place)
        end = _SPACE.match(text, end).end()  # type: ignore[union-attr]
        row += text.count("\n", position, end)
        position = end


def _not_json(place: str, error: Exception) -> ValueError:
    return ValueError(f"{place}: {_why_not_json(error)}")


def _why_not_json(error: Exception) -> str:
    return f"not JSON ({getattr(error, 'msg', error)}); write one object on each line"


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


def _header(line: str) -> tuple[list[str], str]:
    """The names of the columns and the delimiter, or no names if none of them is that of the prompts."""
    for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
        cells = next(csv.reader([line[:_MAX_HEADER]], delimiter=delimiter, skipinitialspace=True))
        names = [cell.strip().lower() for cell in cells]
        if any(name in _PROMPT_COLUMNS for name in names):
            return names, delimiter
    return [], ""


def _is_header(line: str) -> bool:
    """Without a suffix to go by, a sentence such as "Prompt, then answer" must stay a prompt."""
    names, _ = _header(line)
    return bool(_EXCEL_HINT.match(line)) or ("prompt" in names and not any(" " in name for name in names))


def _is_sentence(line: str) -> bool:
    """Whether a table's first row is one prompt, and so neither a header nor several cells."""
    line = line[:_MAX_HEADER].strip()
    if _header(line)[0] or _CELL_BORDER.search(line):
        return False
    return any(len(part.split()) > 2 for part in re.split("[,;|]", line))


def _table(lines: Iterator[_Line]) -> Iterator[Record]:
    place, line = next(lines)
    if _EXCEL_HINT.match(line):
        place, line = next(lines, (place, ""))
    names, delimiter = _header(line)
    column = next((name for name in _PROMPT_COLUMNS if name in names), None)
    if column is None:
        raise ValueError(
            f"{place}: a table's first row must name a column 'prompt' or 'text'; "
            "a file with only a prompt on each line needs the suffix .txt"
        )
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{place}: two columns are named {repeated[0]!r}; rename one")
    for place, cells in _rows(lines, delimiter):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"{place}: more cells than columns; put quotes around a prompt that has {delimiter!r}")
        fields = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
        if not fields.get(column):
            raise ValueError(f"{place}: the column {column!r} is empty; fill it in, or delete the row")
        yield Record(place, fields[column], fields)


def _rows(lines: Iterator[_Line], delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Those that are not blank, each with the place where it starts. A quoted cell may span lines."""
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    for place, text in lines:
        following = itertools.chain([text], (line.text for line in lines))
        try:
            cells = next(csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise ValueError(f"{place}: a quoted cell does not end properly; double each quote inside it") from error
        if any(cell.strip() for cell in cells):
            yield place, cells
