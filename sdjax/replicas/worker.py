"""A replica's own side: a core, and the calls that it answers."""

import logging
import pickle
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from sdjax.core.compilation.compile_threads import SPARE, URGENT
from sdjax.core.messages import Adapter, CoreInfo, CoreLoad, LocalCore, NewSequence, SequenceUpdate
from sdjax.errors import EngineNotReadyError

logger = logging.getLogger(__name__)

_GRAMMAR_WAIT = 0.002  # With nothing to run until a grammar is compiled, a step takes this many seconds.
# These calls may take hours.
_OPEN_ENDED = ("build", "warmup", "finish_compiling", "reload_weights", "wake_up", "lend_models")


Files = tuple[str, ...]  # These are the fingerprints of the target's checkpoint, and of the drafter's if it has one.


class Recipe(NamedTuple):
    """How a replica is made. Both functions run in its process."""

    build: Callable[[], LocalCore]
    fingerprints: Callable[[], Files]
    log_level: int


class Status(NamedTuple):
    """Every reply has it, so the front end never has to ask."""

    load: CoreLoad = CoreLoad()
    not_ready: EngineNotReadyError | None = None
    target_is_updated: bool = False
    files: Files = ()  # Its weights came from these. The first is empty once every tensor of the target is updated.


class Reply(NamedTuple):
    value: Any
    error: Exception | None
    status: Status


class Link(Protocol):
    """The way to one `Worker`. It answers calls in order."""

    waits_for_a_machine: bool  # Its start may then take any time.

    def call(self, method: str, *arguments: Any) -> Future[Reply]:
        """It does not wait. The future fails only if the process has ended."""

    def pulse(self) -> Future[float]:
        """Asks for `busy_seconds`, which another thread of the process answers at once."""

    def close(self) -> None:
        """Ends the process. Several threads may call it, and more than once."""


class Worker:
    def __init__(self) -> None:
        self._built: LocalCore | None = None
        self._core: LocalCore | None = None  # It is the one that was built, or else that one's baseline.
        self._number = 0
        self._adapters: dict[bytes, Adapter] = {}
        self._compiling: dict[int, tuple[NewSequence, Future[Any]]] = {}  # These wait for their grammars.
        self._staged: dict[str, Any] = {}  # These are the weights of the next update.
        self._fingerprints: Callable[[], Files] = tuple
        self._files: Files = ()
        self._as_read: set[str] = set()  # These tensors of the target have not been updated.
        self._rereads_files = False  # It has dropped its weights, and waking reads the checkpoints.
        self._busy_since: float | None = None
        self._last_compiled = 0.0

    def busy_seconds(self) -> float:
        """Returns how long the present call has run since anything was compiling, if that call should be short."""
        if URGENT.is_busy or SPARE.is_busy:
            self._last_compiled = time.monotonic()
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - max(since, self._last_compiled)

    def answer(self, method: str, *arguments: Any) -> Reply:
        """The method is one of its own, or else the core's."""
        value = None
        failure: Exception | None = None
        self._busy_since = None if method in _OPEN_ENDED else time.monotonic()
        try:
            value = (getattr(self, method, None) or getattr(self._core, method))(*arguments)
        except (ValueError, EngineNotReadyError) as error:
            failure = error
        except Exception as error:  # JAX's own errors cannot be pickled.
            logger.exception("A call of %s has failed", method)
            failure = RuntimeError(f"replica {self._number} has failed with {type(error).__name__}: {error}")
        self._busy_since = None
        return Reply(value, failure, self._status())

    def build(self, recipe: Recipe, number: int) -> CoreInfo:
        logging.basicConfig(format=f"Replica {number}: %(message)s")
        logging.getLogger("sdjax").setLevel(recipe.log_level)
        self._number = number
        self._fingerprints = recipe.fingerprints
        self._core = self._built = recipe.build()
        self._note_reading()
        return self._core.info

    def advance(self, added: list[NewSequence], kept_adapters: Collection[bytes]) -> list[SequenceUpdate]:
        """Runs a step. An adapter comes whole once, and after that as its digest, for as long as it is kept."""
        assert self._core
        for sequence in added:
            if sequence.adapter:
                if sequence.adapter.factors:
                    self._adapters[sequence.adapter.digest] = sequence.adapter
                sequence = sequence._replace(adapter=self._adapters[sequence.adapter.digest])
            if sequence.grammar:
                self._compiling[sequence.id] = sequence, self._core.compile_grammar(sequence.grammar)
            else:
                self._core.add(sequence)
        self._adapters = {digest: self._adapters[digest] for digest in kept_adapters}
        for sequence, grammar in list(self._compiling.values()):
            if grammar.done():
                self._core.add(sequence)
                del self._compiling[sequence.id]
        if self._compiling and not self._core.load().running:
            time.sleep(_GRAMMAR_WAIT)
        updates = self._core.step(False)
        for update in updates:
            update.replica = self._number
        return updates

    def abort(self, ids: Collection[int]) -> None:
        assert self._core
        for one in ids:
            self._compiling.pop(one, None)
        self._core.abort(ids)

    def restart(self) -> None:
        assert self._core
        self._compiling = {}
        self._core.restart()

    def use_drafter(self, uses_drafter: bool) -> None:
        """Chooses the core that takes later calls: the one that was built, or its baseline."""
        assert self._built
        self._core = self._built
        if uses_drafter:
            self._built.leave_baseline()
        else:
            self._core = self._built.enter_baseline()

    def sleep(self, level: int) -> None:
        assert self._core
        self._rereads_files |= level == 2 and not self._core.target_is_updated
        self._core.sleep(level)

    def drop_weights(self, were_updated: bool) -> None:
        """Repeats a sleep at level 2 of the others'. After one, weights that had been updated are missing."""
        assert self._core
        self._core.target_is_updated |= were_updated
        self.sleep(2)

    def wake_up(self, parts: Collection[str]) -> None:
        assert self._core
        self._core.wake_up(parts)
        if self._rereads_files and "weights" in parts:
            self._note_reading()

    def reload_weights(self) -> None:
        assert self._core
        try:
            self._core.reload_weights()
        except (ValueError, OSError):  # Waking tries again.
            self._rereads_files = True
            raise
        self._note_reading()

    def stage(self, name: str, tensor: bytes) -> None:
        self._staged[name] = pickle.loads(tensor)

    def drop_staged(self) -> None:
        self._staged = {}

    def check_staged(self, draft: bool) -> list[str]:
        assert self._core
        staged, self._staged = self._staged, {}
        self._staged = dict(self._core.check_weights(staged, draft))
        return list(self._staged)

    def update_from_staged(self, draft: bool) -> None:
        assert self._core
        staged, self._staged = self._staged, {}
        self._core.update_weights(staged, draft)
        if not draft:
            self._as_read -= staged.keys()
            self._files = self._files if self._as_read else ("", *self._files[1:])

    def _note_reading(self) -> None:
        assert self._core
        self._files = self._fingerprints()
        self._as_read = set(self._core.info.tensors)
        self._rereads_files = False

    def _status(self) -> Status:
        if self._core is None:
            return Status()
        not_ready = None
        try:
            self._core.check_ready()
        except EngineNotReadyError as error:
            not_ready = error
        return Status(self._core.load(), not_ready, self._core.target_is_updated, self._files)
