"""Reads prompt files: JSON Lines with `prompt` and `task`, or Spec-Bench's with `turns` and `category`."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from sdjax._checks import check_int


class BenchPrompt(NamedTuple):
    task: str
    text: str


def read_prompts(path: str | os.PathLike[str] | None = None, limit: int | None = None) -> list[BenchPrompt]:
    """The first `limit` prompts of the file, or of the six that ship with sdjax. Only first turns are used."""
    path = Path(__file__).with_name("prompts.jsonl") if path is None else Path(path)
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {line}: not valid {error.encoding}; save the file as UTF-8") from error
    lines = enumerate(re.split(r"\r\n?|\n", text), 1)  # not splitlines: JSON strings may hold U+2028 as it is
    prompts = [_parse(line.lstrip("\ufeff"), f"{path}, line {number}") for number, line in lines if line.strip()]
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts if limit is None else prompts[: check_int("limit", limit, 1)]


def _parse(line: str, place: str) -> BenchPrompt:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{place}: not JSON ({getattr(error, 'msg', error)}); write one object on each line"
        ) from error
    if isinstance(record, dict):
        turns = record.get("turns")
        text = turns[0] if isinstance(turns, list) and turns else record.get("prompt")
        if isinstance(text, str) and text.strip():
            return BenchPrompt(str(record.get("task") or record.get("category") or "other"), text)
    raise ValueError(f"{place}: expected an object whose 'prompt' is text, or whose 'turns' is a list of texts")
