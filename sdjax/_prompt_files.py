"""Reads users' prompt files a line at a time: plain text with a prompt on each line, or JSON Lines."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

MAX_LINE = 2**24  # characters

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNDECODED = "\udcff"  # no decoder gives a lone surrogate
codecs.register_error("sdjax.mark", lambda error: (_UNDECODED, error.end))


class Record(NamedTuple):
    place: str  # the file and the line, for errors
    prompt: str | list[Any]  # a text, or the messages of a conversation
    fields: dict[str, Any]


def read_records(path: str | os.PathLike[str], as_json: bool | None = None) -> Iterator[Record]:
    """By default a file is JSON Lines if its suffix says so, or if its first line is a JSON object."""
    path, empty = Path(path), True
    if as_json is None and path.suffix.lower() in _JSON_SUFFIXES:
        as_json = True
    for place, line in _lines(path):
        as_json, empty = _is_object(line) if as_json is None else as_json, False
        yield _parse(line, place) if as_json else Record(place, line.strip(), {})
    if empty:
        raise ValueError(f"{path} holds no prompts")


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            file = io.TextIOWrapper(raw, encoding, "sdjax.mark")
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                place = f"{path}, line {number}"
                if len(line) > MAX_LINE:
                    raise ValueError(f"{place}: longer than {MAX_LINE} characters; write one prompt on each line")
                if _UNDECODED in line or "\0" in line:
                    raise ValueError(f"{place}: not valid {encoding} text; save the file as UTF-8")
                if (line := line.lstrip("\ufeff")).strip():
                    yield place, line
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error


def _is_object(line: str) -> bool:
    return re.match(r'\s*\{\s*"[^"]*"\s*:', line) is not None


def _parse(line: str, place: str) -> Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{place}: not JSON ({getattr(error, 'msg', error)}); write one object on each line"
        ) from error
    if isinstance(record, dict):
        turns, messages = record.get("turns"), record.get("messages")
        text = turns[0] if isinstance(turns, list) and turns else record.get("prompt", record.get("text"))
        if isinstance(text, str) and text.strip():
            return Record(place, text, record)
        if text is None and isinstance(messages, list) and messages:
            return Record(place, messages, record)
    raise ValueError(
        f"{place}: expected an object whose 'prompt' is text, whose 'turns' is a list of texts, "
        "or whose 'messages' is a conversation"
    )
