"""Files that are whole or absent, whenever the process is killed."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of this one."""
    path = path.resolve()
    # It has a folder to itself, since safetensors makes a temporary file of its own beside it.
    partial = path.with_name(f".{path.name}.partial") / path.name
    try:
        partial.parent.mkdir(exist_ok=True)
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode  # That other file is private, whatever the umask.
        yield partial
        partial.chmod(mode)
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        shutil.rmtree(partial.parent, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
