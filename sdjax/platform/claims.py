"""The memory that a user's engines on this machine have been promised.

A pool on CPU takes memory only as it fills, so until then the system counts it as free. Each engine therefore leaves
a file with its pool's size, and holds a lock on it for as long as it lives. The next engine reads them all.
"""

import collections
import contextlib
import fcntl
import os
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import filelock
import psutil

_LONGEST_TURN = 60.0  # A process that takes more seconds than this has been stopped.
_SETTLING = 60.0  # For this many seconds after a claim, its pool may not even have been mapped.


class Claim:
    """A promise of so many bytes to this process. Make it within `taking_turns`.

    It ends with `release`, with its last reference, or with its process.
    """

    def __init__(self, size: int) -> None:
        descriptor, _ = tempfile.mkstemp(f".{os.getpid()}.{size}", "claim-", _folder())
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self.release = weakref.finalize(self, os.close, descriptor)


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """Holds the lock on all claims. Engines that start together would otherwise all count on the same memory."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(filelock.Timeout):
            stack.enter_context(filelock.FileLock(_folder() / "lock", timeout=_LONGEST_TURN))
        yield


def promised() -> dict[int, int]:
    """Returns, by process id, how much of its claims it may not have touched yet."""
    recent: collections.Counter[int] = collections.Counter()
    settled: collections.Counter[int] = collections.Counter()
    for file in _folder().glob("claim-*"):
        with contextlib.suppress(FileNotFoundError), file.open() as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                pid, size = map(int, file.name.split(".")[-2:])
                is_recent = time.time() - file.stat().st_mtime < _SETTLING
                (recent if is_recent else settled)[pid] += size
            else:
                file.unlink()
    return {pid: recent[pid] + min(settled[pid], _untouched(pid)) for pid in recent + settled}


def _untouched(pid: int) -> int:
    """Returns all that the process has mapped for writing, and that takes no memory yet."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:  # It runs in another container.
        return sys.maxsize
    return max(0, getattr(memory, "data", memory.vms) - memory.rss + getattr(memory, "shared", 0))


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"sdjax-pools-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder
