"""Holds new sequences with images back until the towers are ready for them, while the other sequences go on."""

import concurrent.futures
import logging
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future

from sdjax.core.compilation.compile_threads import URGENT
from sdjax.core.messages import Finish, NewSequence, SequenceUpdate, Start
from sdjax.core.runner.image_encoder import ImageEncoder

logger = logging.getLogger(__name__)


class ImageArrivals:
    """Has the towers loaded and compiled on another thread."""

    def __init__(self, encoders: Sequence[ImageEncoder]) -> None:
        self._encoders = encoders
        self._tasks: dict[int, Future[None]] = {}

    @property
    def ids(self) -> Collection[int]:
        """The ids of the sequences that are held back."""
        return self._tasks.keys()

    def add(self, sequence: NewSequence) -> None:
        images = [placed.image for placed in sequence.images]

        def prepare() -> None:
            for encoder in self._encoders:
                encoder.prepare(images)

        if not all(encoder.is_prepared(images) for encoder in self._encoders):
            self._tasks[sequence.id] = URGENT.submit(prepare)

    def release(self) -> list[SequenceUpdate]:
        """Lets go of the sequences whose towers are ready. Returns the last update of each for which that failed."""
        failed = []
        for one in [one for one, task in self._tasks.items() if task.done()]:
            if error := self._tasks.pop(one).exception():
                finish = Finish("abort", error=f"the vision tower cannot be loaded: {error}")
                logger.error("A request was aborted: %s", finish.error)
                failed.append(
                    SequenceUpdate(one, [], decoded=False, emitted=0, start=Start(time.time(), 0), finish=finish)
                )
        return failed

    def wait(self) -> None:
        """Returns when no tower is being loaded or compiled."""
        concurrent.futures.wait(self._tasks.values())
