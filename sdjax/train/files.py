"""A training run's files. Each is whole or absent, whenever the process is killed."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from sdjax._utils.files import replacing

FORMAT = 1  # of checkpoints and of the target's outputs. docs/training.md describes it.


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it. The lock ends with the process, however that ends."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"another training run is using {folder}") from None
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    with _replacing(path) as partial:
        partial.write_text(json.dumps(fields, indent=2) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, Any], notes: Mapping[str, Any] | None = None) -> None:
    """Writes a safetensors file. With `notes` it is the trainer's own, and without them one that other engines read."""
    metadata = {"format": "pt"} if notes is None else {"sdjax": json.dumps({**notes, "format": FORMAT})}
    with _replacing(path) as partial:
        save_file({name: np.ascontiguousarray(value) for name, value in tensors.items()}, partial, metadata)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Opens a file of the trainer's own, and yields it with its notes."""
    try:
        with safe_open(path, "np") as file:
            notes = json.loads((file.metadata() or {})["sdjax"])
            if notes["format"] != FORMAT:
                raise ValueError(f"{path} has format {notes['format']!r}, from a later sdjax; this one reads {FORMAT}")
            yield file, notes
    except (SafetensorError, OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or was not written by sdjax train ({error!r}); move it away") from error


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    try:
        with replacing(path) as partial:
            yield partial
    except (SafetensorError, OSError) as error:
        raise ValueError(f"cannot write {path}: {error}; mend that, and run the same command to resume") from error
