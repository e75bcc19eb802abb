"""A run's clock: how much of its budget is spent, and what follows from that."""

import math
import time

from sdjax.train.checkpoint import Progress
from sdjax.train.options import TrainOptions

_WARMUP = 0.02  # shares of the learning
_DECAY = 0.7
_WRITING = 0.3  # the most of the remaining time that the target writes for


class Budget:
    def __init__(self, options: TrainOptions, progress: Progress, started: float) -> None:
        self._progress, self._origin = progress, started - progress.seconds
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
        """The share of the steps, or of the time after `since`."""
        if self.steps_left <= 0 or self.tick() >= self._seconds:
            return 1.0
        return max(self._progress.step / self._steps, (self._progress.seconds - since) / (self._seconds - since))

    def writing_deadline(self, first: bool) -> float:
        since = 0.0 if first else self.tick()
        return since + _WRITING * (self._seconds - since)

    def rate(self) -> float:
        """The share of the peak learning rate: it rises, holds, and falls to nothing at the budget's end."""
        spent = self.spent(self._progress.seconds_before_learning)
        return min(max(spent / _WARMUP, (self._progress.step + 1) / 100), 1.0, (1 - spent) / _DECAY)
