"""Times steps for the planner, without the time that the engine's caller spends between them."""

import time

_NEGLIGIBLE = 0.1  # The caller may take this share of a step's time unnoticed.
_PATIENCE = 8  # After this many steps that could not be timed, one runs alone.


class StepTimer:
    """Under async scheduling a step's time is that between two reads, and the caller's own work falls within it.

    That does no harm while the device is the slower of the two. A slow caller finds each step finished, and then
    nothing tells how long it took.
    """

    def __init__(self) -> None:
        self._began = self._left = self._away = 0.0
        self._programs = -1  # This many had been compiled when the step began.
        self._untimed = 0  # The caller has read this many steps in a row late.

    @property
    def wants_lone_step(self) -> bool:
        """Whether the next step should be launched and read in one call, so that the planner goes on learning."""
        return self._untimed >= _PATIENCE

    def enter(self, in_flight: bool, programs: int) -> None:
        """Notes that the caller asks for a step."""
        now = time.perf_counter()
        if in_flight:
            self._away += now - self._left
        else:
            self._untimed = 0
            self._start(now, programs)

    def leave(self) -> None:
        self._left = time.perf_counter()

    def discard(self) -> None:
        """Leaves the step in flight untimed."""
        self._programs = -1

    def read(self, waited: bool, programs: int) -> float | None:
        """Returns the time of the step that has been read, if it is known. `waited` says that it was still running."""
        now = time.perf_counter()
        seconds = now - self._began
        was_read_late = not waited and self._away > _NEGLIGIBLE * seconds
        # If the caller read the last step late, this one started before its timer. Discard it.
        known = not was_read_late and not self._untimed and programs == self._programs
        self._untimed = self._untimed + 1 if was_read_late else 0
        self._start(now, programs)
        return seconds if known else None

    def _start(self, now: float, programs: int) -> None:
        self._began = now
        self._away = 0.0
        self._programs = programs
