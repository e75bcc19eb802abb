"""All that a run needs to go on, in one file."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from sdjax.train.files import reading, write_tensors
from sdjax.train.students.base import Params

_GROUPS = ("params", "mu", "nu", "frozen")


@dataclasses.dataclass
class Progress:
    settings: dict[str, Any]  # those that a resumed run has to share
    step: int = 0
    seconds: float = 0.0  # of the whole run
    seconds_before_learning: float = 0.0


def save(path: Path, progress: Progress, groups: dict[str, Params]) -> None:
    """Writes the progress and each group's tensors into one file."""
    tensors = {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}
    write_tensors(path, tensors, dataclasses.asdict(progress))


def load(path: Path, settings: dict[str, Any]) -> tuple[Progress, dict[str, Params]]:
    """Reads what `save` wrote, or returns a fresh start. The groups are empty until learning has begun."""
    groups: dict[str, dict[str, np.ndarray]] = {group: {} for group in _GROUPS}
    if not path.exists():
        return Progress(settings), groups
    with reading(path) as (file, notes):
        for name, ours in settings.items():
            if notes["settings"][name] != ours:
                raise ValueError(
                    f"{path.parent} holds a run with {name}={notes['settings'][name]!r}, not {ours!r}; "
                    "resume it with the same options, or name another output folder"
                )
        for key in file.keys():  # noqa: SIM118 (not a dict)
            group, _, name = key.partition("/")
            groups[group][name] = file.get_tensor(key)
        return Progress(**{field.name: notes[field.name] for field in dataclasses.fields(Progress)}), groups
