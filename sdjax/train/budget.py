"""A run's clock: how much of its budget is spent, and what follows from that."""

import math
import time

from sdjax.train.checkpoint import Progress
from sdjax.train.options import TrainOptions

_WARMUP_SHARE = 0.02  # of the learning
_DECAY_SHARE = 0.7
_MAX_WRITING_SHARE = 0.3  # of the remaining time


class Budget:
    """Measures a run's progress against its steps and its minutes. A resumed run goes on from its earlier time."""

    def __init__(self, options: TrainOptions, progress: Progress, started: float) -> None:
        self._progress = progress
        self._origin = started - progress.seconds
        self._steps = math.inf if options.steps is None else options.steps
        self._seconds = math.inf if options.minutes is None else 60 * options.minutes

    def tick(self) -> float:
        """Brings the progress up to date, and returns its seconds."""
        self._progress.seconds = time.monotonic() - self._origin
        return self._progress.seconds

    @property
    def steps_left(self) -> float:
        return self._steps - self._progress.step

    def spent(self, since: float = 0.0) -> float:
        """Returns the share that is spent of the steps, or of the time after `since`, whichever is greater."""
        if self.steps_left <= 0 or self.tick() >= self._seconds:
            return 1.0
        return max(self._progress.step / self._steps, (self._progress.seconds - since) / (self._seconds - since))

    def writing_deadline(self, first: bool) -> float:
        """Returns the time, in the run's seconds, at which the target has to stop writing."""
        since = 0.0 if first else self.tick()
        return since + _MAX_WRITING_SHARE * (self._seconds - since)

    def rate(self) -> float:
        """Returns the share of the peak learning rate: it rises, holds, and falls to nothing at the budget's end."""
        spent = self.spent(self._progress.seconds_before_learning)
        return min(max(spent / _WARMUP_SHARE, (self._progress.step + 1) / 100), 1.0, (1 - spent) / _DECAY_SHARE)
