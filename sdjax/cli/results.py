"""A file of results in JSON Lines. Each is written whole as it comes, so that a killed run can go on.

The file belongs to one run. That holds a lock on it, and each result names the model and settings that made it.
"""

import contextlib
import enum
import fcntl
import functools
import io
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from sdjax._utils.files import replacing
from sdjax._utils.prompt_files import read_json_lines
from sdjax.cli.runs import Run, check_same_run

RESUME_HELP = "keep the results that the output file has, and run only the rest"


class Verdict(enum.Enum):
    """What a line of an earlier run is."""

    DONE = enum.auto()
    FAILED = enum.auto()  # It stays in the file, and binds no later run to its settings.
    ABORTED = enum.auto()  # It could be taken for a result, so it is removed.
    FOREIGN = enum.auto()


Write = Callable[[dict[str, Any]], None]


@contextlib.contextmanager
def opened(path: str | None, run: Callable[[], Run], judge: Callable[[Any], Verdict] | None = None) -> Iterator[Write]:
    """Yields the function that writes a result. To resume, give a `judge` for the lines that the file has.

    Otherwise only an empty file is taken over, so that a run which failed early can be repeated.
    """
    if path is None:
        yield lambda result: print(_line(result), end="", flush=True)
        return
    run = functools.cache(run)
    with contextlib.ExitStack() as files:
        try:
            file = files.enter_context(_locked(path))
            if os.path.isfile(path) and os.path.getsize(path):
                if judge is None:
                    raise ValueError(f"{path} is not empty; pass --resume, name another --output, or delete it")
                aborted, cut_bytes = _check_lines(path, run, judge)
                file.truncate(os.path.getsize(path) - cut_bytes)
                if aborted:
                    with replacing(Path(path)) as partial:
                        file = files.enter_context(_locked(partial))
                        _copy_without(path, aborted, file)
                _end_last_line(path, file)
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from error
        described = run()  # The model's files may change while it runs.
        yield lambda result: _append(path, file, _line(result | {"run": described}).encode())


@contextlib.contextmanager
def _locked(path: str | Path) -> Iterator[io.FileIO]:
    """Opens a file for appending, under a lock.

    The lock ends with the process, however that ends. Nothing is buffered, so closing cannot fail.
    """
    with io.FileIO(path, "a") as file:
        if os.path.isfile(path):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing {path}; wait for it, or name another --output") from None
            except OSError:  # Some clusters' file systems have no locks.
                pass
        yield file


def _line(result: Any) -> str:
    """Returns a result as one line of JSON."""
    line = json.dumps(result, ensure_ascii=False)
    # These would drive a terminal, end a line for some readers, or fail to encode.
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


def _append(path: str, file: io.FileIO, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}; --resume goes on from here") from error


def _check_lines(path: str, run: Callable[[], Run], judge: Callable[[Any], Verdict]) -> tuple[set[int], int]:
    """Raises unless each line of the file belongs to this run.

    Returns the numbers of the aborted results' lines, and the length of a last line that a kill has cut.
    """
    with open(path, "rb") as file:
        if json.detect_encoding(file.peek(4)[:4]) not in ("utf-8", "utf-8-sig"):
            raise ValueError(f"{path} is not in UTF-8, so results cannot be added to it")
        whole_lines, rest = 0, b""
        for raw in file:
            if raw.endswith(b"\n"):
                whole_lines += 1
            else:
                rest = raw
    aborted, cut_bytes = set(), 0
    for line in read_json_lines(path):
        place = f"{path}, line {line.number}"
        # A crash of the machine can leave zeros in place of the last bytes.
        if line.problem and line.number > whole_lines and rest.startswith((b"{", b"\0")):
            cut_bytes = len(rest)
            continue
        verdict = Verdict.FOREIGN if line.problem else judge(line.value)
        if verdict is Verdict.FOREIGN:
            raise ValueError(
                f"{place}: this is no result of the given input, or it stands twice; "
                "--resume needs the input that the file was written for"
            )
        if verdict is Verdict.ABORTED:
            aborted.add(line.number)
        elif verdict is Verdict.DONE and "run" in line.value:  # Version 0.1 wrote none.
            check_same_run(place, line.value["run"], run())
    return aborted, cut_bytes


def _copy_without(path: str, unwanted: Collection[int], copy: io.FileIO) -> None:
    """Copies the file's lines, but for those with the unwanted numbers."""
    with open(path, encoding="utf-8", errors="surrogateescape", newline="") as lines:
        for number, line in enumerate(lines, 1):
            if number not in unwanted:
                _append(path, copy, line.encode(errors="surrogateescape"))


def _end_last_line(path: str, file: io.FileIO) -> None:
    """Appends a line break, if the file's last line has none."""
    with open(path, "rb") as reader:
        reader.seek(max(0, os.path.getsize(path) - 1))
        if reader.read() not in (b"", b"\n"):
            _append(path, file, b"\n")


def shows_progress(path: str | None) -> bool:
    """Whether to show a progress bar. It would get between results that go to the same terminal."""
    return sys.stderr.isatty() and (path is not None or not sys.stdout.isatty())
