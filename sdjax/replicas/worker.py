"""The side of a replica that runs in its own process: a core, and the calls that it answers."""

import logging
import pickle
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from sdjax.core.compilation.compile_threads import SPARE, URGENT
from sdjax.core.core import EngineCore
from sdjax.core.messages import Adapter, CoreInfo, CoreLoad, NewSequence, SequenceUpdate
from sdjax.errors import EngineNotReadyError

logger = logging.getLogger(__name__)

_GRAMMAR_WAIT = 0.002  # With nothing to run until a grammar is compiled, a step takes this many seconds.
# These calls may take hours.
_OPEN_ENDED = ("build", "warmup", "finish_compiling", "reload_weights", "wake_up", "lend_models")


Files = tuple[str, ...]  # The fingerprints of the target's checkpoint, and of the drafter's if it has one.


class Recipe(NamedTuple):
    """How a replica is made. Both functions run in its process."""

    build: Callable[[], Any]  # It returns an `EngineCore`.
    fingerprints: Callable[[], Files]
    log_level: int


class Status(NamedTuple):
    """A replica's state after a call. Every reply has it, so the front end never has to ask."""

    load: CoreLoad = CoreLoad()
    not_ready: EngineNotReadyError | None = None
    target_is_updated: bool = False
    files: Files = ()  # Where its weights came from. The first is empty once every tensor of the target is updated.


class Reply(NamedTuple):
    value: Any
    error: Exception | None
    status: Status


class Link(Protocol):
    """A connection to one `Worker`, which answers calls in order."""

    waits_for_a_machine: bool  # Its start may then take any time.

    def call(self, method: str, *arguments: Any) -> Future[Reply]:
        """Sends a call, and returns the future of its reply. That fails only if the process has ended."""

    def pulse(self) -> Future[float]:
        """Asks for `busy_seconds`, which another thread of the process answers at once."""

    def close(self) -> None:
        """Ends the process. Several threads may call it, and more than once."""


class Worker:
    """Serves one core. A call has a method here only if it needs more than the core's own."""

    _built: EngineCore  # `build` sets these two.
    _core: EngineCore  # The one that was built, or else that one's baseline.

    def __init__(self) -> None:
        self._recipe: Recipe | None = None  # It is set once the core has been built.
        self._number = 0
        self._adapters: dict[bytes, Adapter] = {}
        self._compiling: dict[int, tuple[NewSequence, Future[Any]]] = {}  # These wait for their grammars.
        self._staged: dict[str, Any] = {}  # The tensors of the next update.
        self._files: Files = ()
        self._as_read: set[str] = set()  # The target's tensors that have not been updated.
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
        """Runs its own method of this name, or else the core's. An error goes into the reply."""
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
        """Builds the core, and returns what that has settled on."""
        logging.basicConfig(format=f"Replica {number}: %(message)s")
        logging.getLogger("sdjax").setLevel(recipe.log_level)
        self._number = number
        self._core = self._built = recipe.build()
        self._recipe = recipe
        self._note_reading()
        return self._core.info

    def advance(self, added: list[NewSequence], kept_adapters: Collection[bytes]) -> list[SequenceUpdate]:
        """Adds the sequences and runs a step.

        An adapter comes whole once, and after that as its digest, for as long as it is among `kept_adapters`.
        """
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
        for one in ids:
            self._compiling.pop(one, None)
        self._core.abort(ids)

    def restart(self) -> None:
        self._compiling = {}
        self._core.restart()

    def use_drafter(self, uses_drafter: bool) -> None:
        """Chooses the core that takes later calls: the one that was built, or its baseline."""
        self._core = self._built
        if uses_drafter:
            self._built.leave_baseline()
        else:
            self._core = self._built.enter_baseline()

    def sleep(self, level: int) -> None:
        self._rereads_files |= level == 2 and not self._core.target_is_updated
        self._core.sleep(level)

    def drop_weights(self, were_updated: bool) -> None:
        """Repeats the other replicas' sleep at level 2, and wakes the weights. Updated ones are then missing."""
        self._core.target_is_updated |= were_updated
        self.sleep(2)
        self.wake_up(["weights"])

    def wake_up(self, parts: Collection[str]) -> None:
        self._core.wake_up(parts)
        if self._rereads_files and "weights" in parts:
            self._note_reading()

    def reload_weights(self) -> None:
        try:
            self._core.reload_weights()
        except (ValueError, OSError):  # Waking tries again.
            self._rereads_files = True
            raise
        self._note_reading()

    def stage(self, name: str, tensor: bytes) -> None:
        """Holds a pickled tensor for the next update."""
        self._staged[name] = pickle.loads(tensor)

    def drop_staged(self) -> None:
        self._staged = {}

    def check_staged(self, draft: bool) -> bool:
        """Checks the staged tensors, and drops them if one is refused. Returns whether any would be used."""
        staged, self._staged = self._staged, {}
        self._staged = dict(self._core.check_weights(staged, draft))
        return bool(self._staged)

    def update_from_staged(self, draft: bool) -> None:
        staged, self._staged = self._staged, {}
        self._core.update_weights(staged, draft)
        if not draft:
            self._as_read -= staged.keys()
            if not self._as_read:
                self._files = ("", *self._files[1:])

    def _note_reading(self) -> None:
        """Notes that the weights have just been read from the checkpoints."""
        assert self._recipe
        self._files = self._recipe.fingerprints()
        self._as_read = set(self._core.info.tensors)
        self._rereads_files = False

    def _status(self) -> Status:
        if self._recipe is None:
            return Status()
        not_ready = None
        try:
            self._core.check_ready()
        except EngineNotReadyError as error:
            not_ready = error
        return Status(self._core.load(), not_ready, self._core.target_is_updated, self._files)
