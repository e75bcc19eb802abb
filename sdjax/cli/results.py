"""A file of results in JSON Lines. Each is written whole as it comes, so that a killed run can go on."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from sdjax._prompt_files import read_json_lines

RESUME_HELP = "keep the results that the output file has, and run only the rest"


@contextlib.contextmanager
def opened(path: str | None, take_result: Callable[[Any], bool] | None = None) -> Iterator[TextIO]:
    """To resume, give `take_result`. It gets each result that the file has, and says whether that is this job's.

    Otherwise only an empty file is taken over, so that a run which failed early can be repeated.
    """
    if path is None:
        yield sys.stdout
        return
    try:
        if take_result and os.path.isfile(path):
            _resume(path, take_result)
        file = open(path, "a", encoding="utf-8", newline="\n")  # noqa: SIM115 (only opening is reported this way)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error
    with file:
        if not take_result and file.seekable() and file.tell():
            raise ValueError(f"{path} is not empty; pass --resume, name another --output, or delete it")
        yield file


def write(file: TextIO, result: Any) -> None:
    line = json.dumps(result, ensure_ascii=False)
    # These would drive a terminal, end a line for some readers, or fail to encode.
    line = re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line)
    try:
        print(line, file=file, flush=True)
    except OSError as error:
        raise ValueError(f"cannot write {file.name}: {error.strerror}; --resume goes on from here") from error


def _resume(path: str, take_result: Callable[[Any], bool]) -> None:
    """A kill can leave the last line cut. That is dropped, but only once the rest has proved to be this job's."""
    with open(path, "rb+") as file:
        if json.detect_encoding(file.peek(4)[:4]) not in ("utf-8", "utf-8-sig"):
            raise ValueError(f"{path} is not in UTF-8, so results cannot be added to it")
        count, whole_bytes, rest = 0, 0, b""
        for raw in file:
            if raw.endswith(b"\n"):
                count += 1
                whole_bytes += len(raw)
            else:
                rest = raw
        is_cut = False
        for line in read_json_lines(path):
            # A crash of the machine can leave zeros in place of the last bytes.
            if line.problem and line.number > count and rest.startswith((b"{", b"\0")):
                is_cut = True
            elif line.problem or not take_result(line.value):
                raise ValueError(
                    f"{path}, line {line.number}: this is no result of the given input, or it stands twice; "
                    "--resume needs the input that the file was written for"
                )
        if is_cut:
            file.truncate(whole_bytes)
        elif rest:
            file.write(b"\n")
