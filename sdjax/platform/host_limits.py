"""How much memory and how many cores this process may really use: the machine's, its control groups' and Slurm's."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")
_MEBIBYTE = 2**20


def cores() -> int:
    """Returns the number of physical cores, as far as the affinity and every quota allow."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _groups("self", "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and all(map(str.isdecimal, quota)):  # No limit is written as "max", or as -1.
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    if granted := _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE"):
        limits.append(granted)
    return max(1, min(limits))


def free_bytes(promised: Mapping[int, int] = {}) -> int:
    """Returns the least memory that any limit leaves.

    `promised` has, by process id, memory that is still going to be touched.
    """
    left = [psutil.virtual_memory().available - sum(promised.values())]
    for group in _groups("self", "memory"):
        limits = [_number(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        if stated := [limit for limit in limits if limit is not None]:
            inside = sum(size for pid, size in promised.items() if group in _groups(str(pid), "memory"))
            left.append(min(stated) - _bytes_in_use(group) - inside)
    # Without its cgroup plugin, Slurm polls a job's memory, and kills it when that is too much.
    if granted := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"):
        own = psutil.Process()
        left.append(granted * _MEBIBYTE - own.memory_info().rss - promised.get(own.pid, 0))
    return max(0, min(left))


def _bytes_in_use(group: Path) -> int:
    """Returns a group's memory less its cached files, such as a checkpoint just read, which give way when needed."""
    used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes")
    if used is None:
        return psutil.Process().memory_info().rss
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    cached = (counts.get(f"total_{name}", counts.get(name, 0)) for name in ("active_file", "inactive_file"))
    return max(0, used - sum(map(int, cached)))


def _groups(pid: str, controller: str) -> Iterator[Path]:
    """Yields the folders of a process's group and of all that it lies in, under version 1 and version 2."""
    for line in _lines(_ROOT / f"proc/{pid}/cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for top, mount in _mounts(controller if controllers else None):
            path = PurePosixPath(group)
            # A container sees only its own part of the tree, though this file may give the host's whole path.
            inner = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
            yield from (mount / part for part in (inner, *inner.parents) if ".." not in part.parts)


def _mounts(controller: str | None) -> Iterator[tuple[str, Path]]:
    """Yields the group at each mount's top, and its folder. With no controller, they are those of version 2."""
    for line in _lines(_ROOT / "proc/self/mountinfo"):
        mount, _, system = (part.split() for part in line.partition(" - "))
        kind, options = system[0], system[-1].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            top, folder = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path) for path in mount[3:5])
            yield top, _ROOT / folder.lstrip("/")


def _slurm(name: str) -> int:
    """Returns the number in one of Slurm's variables, or 0 if it is not set."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _number(path: Path) -> int | None:
    return next((int(word) for word in _words(path) if word.isdecimal()), None)


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []
