"""Records the changes to the replicas since they were built, so that a new one can be brought to the same state."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from sdjax.core.messages import PARTS
from sdjax.replicas.worker import Files

Call = tuple[Any, ...]  # The name of a worker's method, and then its arguments.


class _WeightChange(NamedTuple):
    """An update, a reload, or a sleep at level 2."""

    serial: int
    call: Call
    tensors: Mapping[str, bytes] = {}  # An update stages these first. They are pickled, so no caller can change them.


class State(NamedTuple):
    """The state in which every replica should be. Each `after_` method returns the next, for `History.commit`."""

    serial: int = 0  # It grows by one with every change.
    weights: tuple[_WeightChange, ...] = ()  # Those that still matter, in order.
    reloaded_at: int = 0  # The serial of the last reload. A replica that is built now has the changes up to it.
    files: Files | None = None  # The files that the replicas' weights came from, if that is known.
    asleep: frozenset[str] = frozenset()
    level: int = 1
    uses_drafter: bool = True
    is_warm: bool = False

    def after_update(self, tensors: Mapping[str, bytes], draft: bool) -> "State":
        """Returns the state after `update_weights`. It keeps only the latest values of each tensor."""
        call = "update_from_staged", draft
        kept = []
        for change in self.weights:
            if change.call != call:
                kept.append(change)
            elif current := {name: old for name, old in change.tensors.items() if name not in tensors}:
                kept.append(change._replace(tensors=current))
        return self._replace(weights=(*kept, _WeightChange(self.serial + 1, call, tensors)))

    def after_reload(self) -> "State":
        """Returns the state after `reload_weights`, which undoes every earlier change of the weights."""
        reload = _WeightChange(self.serial + 1, ("reload_weights",))
        return self._replace(weights=(reload,), reloaded_at=reload.serial, files=None)

    def after_sleep(self, level: int, was_updated: bool) -> "State":
        """Returns the state after `sleep`. `was_updated` says whether the target's weights had been updated."""
        weights = self.weights
        if level == 2:
            kept = [change for change in weights if change.call[0] != "drop_weights"]
            weights = (*kept, _WeightChange(self.serial + 1, ("drop_weights", was_updated)))
        elif "weights" in self.asleep:  # A lighter sleep does not bring dropped weights back.
            level = self.level
        return self._replace(weights=weights, asleep=frozenset(PARTS), level=level)

    def after_wake_up(self, parts: Collection[str]) -> "State":
        return self._replace(asleep=self.asleep.difference(parts))

    def calls_after(self, serial: int) -> Iterator[Call]:
        """Yields the calls that bring a replica to this state, if it has had the changes up to that serial."""
        for change in self.weights:
            if change.serial > serial:
                yield "wake_up", ["weights"]
                if change.tensors:
                    yield from (("stage", name, tensor) for name, tensor in change.tensors.items())
                    yield "check_staged", *change.call[1:]
                yield change.call
        if self.asleep:
            yield "sleep", self.level if "weights" in self.asleep else 1
        yield "wake_up", sorted(set(PARTS) - self.asleep)
        if not self.asleep:
            yield "use_drafter", self.uses_drafter


class History:
    """Holds the present `State`. Only the router changes it. Any thread may read it, since it is replaced whole."""

    def __init__(self) -> None:
        self.state = State()

    def commit(self, state: State) -> None:
        """Makes this the present state, under the next serial."""
        self.state = state._replace(serial=self.state.serial + 1)
