"""Owns an engine's executables, gets each on first use, and shows progress while a caller waits for them."""

import collections
import concurrent.futures
import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

import jax
from jax.sharding import Sharding
from jax.stages import Compiled
from tqdm.auto import tqdm

from sdjax.core.compilation import executables, program_keys
from sdjax.core.compilation.compile_threads import SPARE, URGENT, check_not_exiting
from sdjax.core.compilation.executables import Program, abstractify
from sdjax.core.compilation.program_store import ProgramStore

logger = logging.getLogger(__name__)

Name = tuple[Any, ...]  # A program's name is its function's, and then the values of its static arguments.

_PATIENCE = 5.0  # After this many seconds of compiling in silence, a log line says so.
_POLL = 0.1  # A caller that waits looks this often at how far compiling has come.


def name_of(function: Callable[..., Any], static: dict[str, Any]) -> Name:
    return (function.__name__, *static.values())


class Compiler:
    """Compiles ahead of time, so an argument whose shape or type changed is an error and never a silent recompile.

    `description` holds all that the engine's functions depend on, beside their static arguments.
    """

    def __init__(self, description: Any, placement: Sharding, mimics_gpu: bool, store: ProgramStore) -> None:
        self.show_progress = False
        self.placement = placement
        self._mimics_gpu = mimics_gpu
        self._store = store
        self._key = program_keys.engine_key((description, mimics_gpu), placement)
        self._executables: dict[Name, Compiled] = {}
        self._locks: dict[Name, threading.Lock] = collections.defaultdict(threading.Lock)
        self._building: set[Name] = set()
        self._silent_seconds = 0.0  # Callers have waited this long for compiling, with no progress line.

    def __len__(self) -> int:
        return len(self._executables)

    def for_other(self, description: Any) -> "Compiler":
        """Returns a compiler for another engine on the same devices."""
        return Compiler(description, self.placement, self._mimics_gpu, self._store)

    def is_ready(self, name: Name) -> bool:
        """Returns whether the program can run without being traced."""
        if name in self._executables:
            return True
        key = self._key_of(name)
        return key is not None and executables.exists(key, self._store)

    def call(self, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **static: Any) -> Any:
        """Launches the function's executable, which is prepared on first use."""
        return self.prepare(function, *args, donate=donate, **static)(*args)

    def prepare(
        self, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **static: Any
    ) -> Compiled:
        """Returns the function's executable for these static arguments, loading or compiling it if need be."""
        name = name_of(function, static)
        if name in self._executables:
            return self._executables[name]
        program = Program(function, abstractify(args, self.placement), donate, static, self.placement, self._mimics_gpu)
        key = self._key_of(name)
        if key and (found := executables.find(key, program, self._store)):
            self._executables.setdefault(name, found)
        elif URGENT.is_current or SPARE.is_current:
            self._build(name, program)
        else:
            self.wait([URGENT.submit(lambda: self._build(name, program))], [name])
        return self._executables[name]

    def wait(self, tasks: Collection[Future[Any]], names: Collection[Name]) -> None:
        """Waits for the tasks that make these programs, and raises their errors. Only compiling is shown."""
        missing = [name for name in set(names) if not self.is_ready(name)]
        line = None
        with contextlib.ExitStack() as stack:
            for task in tasks:
                stack.callback(task.cancel)
            for task in tasks:
                while not task.done():
                    started = time.perf_counter()
                    concurrent.futures.wait([task], _POLL)
                    if self._building and not self.show_progress:
                        self._warn_once_if_slow(time.perf_counter() - started)
                    elif self._building and missing and line is None:
                        line = stack.enter_context(_progress_line(len(missing)))
                    if line is not None:
                        line.update(sum(map(self.is_ready, missing)) - line.n)
                task.result()

    def _build(self, name: Name, program: Program) -> None:
        """Traces and compiles a program, on a compile thread."""
        with self._locks[name]:
            if name in self._executables:
                return
            check_not_exiting()
            key = self._key_of(name)
            self._building.add(name)
            try:
                with jax.default_device(program.devices[0]):
                    executable, code_key = executables.build(program, self._store)
            finally:
                self._building.discard(name)
            # The caller goes on meanwhile, and may have changed a setting or reloaded a module.
            if key and key == self._key_of(name) and not program_keys.sources_have_changed():
                executables.keep(key, executable, code_key, self._store)
            self._executables[name] = executable

    def _key_of(self, name: Name) -> str | None:
        """Returns the key under which the program is kept, or None if this engine's programs have none."""
        if self._key is None:
            return None
        parts = self._key, program_keys.jax_settings(), name
        return f"{name[0]}-{hashlib.sha256(repr(parts).encode()).hexdigest()}"

    def _warn_once_if_slow(self, seconds: float) -> None:
        before = self._silent_seconds
        self._silent_seconds += seconds
        if before <= _PATIENCE < self._silent_seconds:
            logger.warning("Compiling programs for this model, which can take minutes. Later runs reuse them.")


def _progress_line(programs: int) -> tqdm:
    """Returns a line that counts programs. They differ too much in size for an estimate of the time that is left."""
    text = "Compiling: {n} of {total} programs, {elapsed}"
    return tqdm(total=programs, bar_format=text, leave=False, miniters=0, mininterval=1)
