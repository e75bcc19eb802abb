"""The folder that keeps compiled programs between processes. Its files have checksums, and it has a size limit."""

import contextlib
import functools
import hashlib
import logging
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from sdjax._utils.cache_dir import cache_dir

logger = logging.getLogger(__name__)

_DEFAULT_GB = 2.0
_CHECKSUM_BYTES = 32
_KEPT_SHARE = 0.9  # A full folder is cut to this share of its limit, so that the next files need no search for room.


class ProgramStore:
    """Maps keys to bytes. Processes may share it. With no folder, or one that fails, it keeps nothing."""

    def __init__(self, folder: Path | None, limit: int) -> None:
        self._path = folder  # JAX's cache reads this name.
        self._limit = limit
        self._room = 0  # It can take this many bytes before it looks at the folder's size again.
        self._has_warned = False

    def takes_files(self) -> bool:
        """Returns whether what is put now will be kept, by trying."""
        if self._path is None:
            return False
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._path, buffering=0) as file:
                return bool(file.write(b"0"))
        except OSError:
            return False

    def __contains__(self, key: str) -> bool:
        return self._path is not None and os.path.exists(self._path / key)

    def get(self, key: str) -> bytes | None:
        """Returns what was put under the key. A damaged file is removed, since loading it could do anything."""
        if self._path is None:
            return None
        file = self._path / key
        try:
            contents = file.read_bytes()
        except OSError:
            return None
        checksum, value = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
        is_whole = checksum == _checksum(key, value)
        with contextlib.suppress(OSError):  # The folder may be read-only.
            if is_whole:
                os.utime(file)
            else:
                logger.info("%s is damaged, so its program is compiled again", file)
                file.unlink()
        return value if is_whole else None

    def put(self, key: str, value: bytes) -> None:
        contents = _checksum(key, value) + value
        if self._path is None or len(contents) > self._limit:
            return
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It may have been deleted to free the disk.
            with tempfile.NamedTemporaryFile(dir=self._path, delete=False) as file:
                file.write(contents)
            os.replace(file.name, self._path / key)
            self._room -= len(contents)
            if self._room < 0:
                self._remove_least_recently_used()
        except OSError as error:
            if not self._has_warned:
                logger.warning("Compiled programs will not be kept between runs: %s", error)
            self._has_warned = True

    def _remove_least_recently_used(self) -> None:
        files = []
        for entry in os.scandir(self._path):
            with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
                if entry.is_file():
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = sum(size for _, size, _ in files)
        goal = self._limit if total <= self._limit else _KEPT_SHARE * self._limit
        for _, size, path in sorted(files):
            if total <= goal:
                break
            Path(path).unlink(missing_ok=True)
            total -= size
        # Other processes write too, so it looks again long before it has used the room itself.
        self._room = min(self._limit - total, self._limit // 100)


def open_store() -> ProgramStore:
    """Returns the user's store, which SDJAX_CACHE_DIR and SDJAX_CACHE_GB describe."""
    limit = _size_limit()
    config: Any = jax.config
    if not limit or not config.jax_enable_compilation_cache:
        return _store_at(None, 0)
    try:
        return _store_at(cache_dir("programs"), limit)
    except OSError as error:
        logger.warning("Compiled programs will not be kept between runs: %s", error)
        return _store_at(None, 0)


def keep_jitted_functions(store: ProgramStore) -> None:
    """Makes the store JAX's persistent cache, whose own files have no checksums.

    That serves the functions outside an engine's steps, such as rounding, kernel checks and training. The setting is
    the whole process's, so a folder that the user has chosen is left alone.
    """
    config: Any = jax.config
    cache: Any = compilation_cache
    if config.jax_compilation_cache_dir is not None or store._path is None:
        return
    config.update("jax_compilation_cache_dir", str(store._path))
    config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    cache.reset_cache()  # JAX decides once whether there is a cache, perhaps before now.
    cache._cache = store


_store_at = functools.cache(ProgramStore)


def _size_limit() -> int:
    stated = os.environ.get("SDJAX_CACHE_GB") or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(stated) < math.inf:
            return int(float(stated) * 1e9)
    raise ValueError(f"SDJAX_CACHE_GB must be a number that is 0 or more, not {stated!r}")


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()
