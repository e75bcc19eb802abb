"""What has been done to the replicas since they were built, so that a new one can be brought to the same state."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from sdjax.core.messages import PARTS
from sdjax.replicas.worker import Files

Call = tuple[Any, ...]  # This is the name of a worker's method, and its arguments.


class _Update(NamedTuple):
    serial: int
    tensors: Mapping[str, bytes]  # They are pickled, so their owner cannot change them.
    draft: bool

    def calls(self) -> Iterator[Call]:
        yield from (("stage", name, tensor) for name, tensor in self.tensors.items())
        yield "check_staged", self.draft
        yield "update_from_staged", self.draft


class _Reload(NamedTuple):
    serial: int

    def calls(self) -> Iterator[Call]:
        yield ("reload_weights",)


class _Drop(NamedTuple):
    """A sleep at level 2."""

    serial: int
    was_updated: bool

    def calls(self) -> Iterator[Call]:
        yield "drop_weights", self.was_updated
        yield "wake_up", ["weights"]


class State(NamedTuple):
    serial: int = 0  # It grows with every change.
    weights: tuple[_Update | _Reload | _Drop, ...] = ()
    files: Files | None = None  # The replicas' weights came from these.
    asleep: frozenset[str] = frozenset()
    level: int = 1
    uses_drafter: bool = True
    is_warm: bool = False

    @property
    def serial_of_files(self) -> int:
        """A replica that is built now starts with the changes up to this one."""
        return next((change.serial for change in self.weights if isinstance(change, _Reload)), 0)

    def calls_after(self, serial: int) -> Iterator[Call]:
        """Yields what brings a replica here that has had the changes up to that one."""
        for change in self.weights:
            if change.serial > serial:
                yield "wake_up", ["weights"]
                yield from change.calls()
        if self.asleep:
            yield "sleep", self.level if "weights" in self.asleep else 1
        yield "wake_up", sorted(set(PARTS) - self.asleep)
        if not self.asleep:
            yield "use_drafter", self.uses_drafter


class History:
    """Only the router changes it. Any thread may read `state`, which is replaced whole."""

    def __init__(self) -> None:
        self.state = State()

    def change(self, **fields: Any) -> None:
        self.state = self.state._replace(serial=self.state.serial + 1, **fields)

    def update(self, tensors: Mapping[str, bytes], draft: bool) -> None:
        """It keeps only the latest values of each tensor."""
        kept = []
        for change in self.state.weights:
            if isinstance(change, _Update) and change.draft == draft:
                change = change._replace(
                    tensors={name: old for name, old in change.tensors.items() if name not in tensors}
                )
            if not isinstance(change, _Update) or change.tensors:
                kept.append(change)
        self.change(weights=(*kept, _Update(self.state.serial + 1, tensors, draft)))

    def reload(self) -> None:
        self.change(weights=(_Reload(self.state.serial + 1),), files=None)

    def sleep(self, level: int, was_updated: bool) -> None:
        weights = self.state.weights
        if level == 2:
            kept = [change for change in weights if not isinstance(change, _Drop)]
            weights = (*kept, _Drop(self.state.serial + 1, was_updated))
        is_dropped = level == 2 or (self.state.level == 2 and "weights" in self.state.asleep)
        self.change(weights=weights, asleep=frozenset(PARTS), level=2 if is_dropped else 1)

    def wake_up(self, parts: Collection[str]) -> None:
        self.change(asleep=self.state.asleep.difference(parts))
