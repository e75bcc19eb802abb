"""Sends requests to the core, and applies its updates to them."""

import contextlib
import itertools
import operator
import time
from collections.abc import Iterable, Iterator

from sdjax.core.messages import Core, SequenceUpdate
from sdjax.frontend.choice import Choice
from sdjax.frontend.outputs import RequestState
from sdjax.frontend.statistics import Statistics


class RequestTable:
    """The unfinished requests. Its caller holds the engine's lock.

    It has all that is needed to start the core again, so an interrupt (Ctrl-C) anywhere in a step loses nothing.
    """

    def __init__(self, core: Core, statistics: list[Statistics]) -> None:
        self.unfinished: dict[RequestState, None] = {}  # In order of arrival.
        # A core drops its step in flight when the weights change, so every update is of the present version.
        self.weight_version = 0
        self.core = core
        self._statistics = statistics  # Each replica has its own.
        self._choices: dict[int, Choice] = {}  # These two hold the unfinished sequences, by id.
        self._owners: dict[int, RequestState] = {}
        self._interrupted = False  # The core may be in any state.

    def add(self, request: RequestState) -> None:
        if not self.unfinished:
            for statistics in self._statistics:
                statistics.restart_log()
        with self.changing_core():
            self.unfinished[request] = request.inbox.unfinished[request] = None
            for choice in request.choices:
                self._owners[choice.sequence.id] = request
                self._choices[choice.sequence.id] = choice
                self.core.add(choice.sequence)

    def abort(self, requests: Iterable[RequestState]) -> None:
        """Ends the requests that have not finished, even one that was never added."""
        unfinished = [request for request in requests if not request.finished]
        if not unfinished:
            return
        with self.changing_core():
            now = time.time()
            ids = []
            for request in unfinished:
                for choice in request.choices:
                    if not choice.finished_time:
                        ids.append(choice.sequence.id)
                        self._retire(request, choice, now)
            self.core.abort(ids)

    def step(self, show_compiling: bool) -> None:
        """Sends the core the sequences that it has lost, runs one step, and applies the updates."""
        with self.changing_core():
            for lost in self.core.take_lost():
                self.core.add(self._choices[lost].resumed())
            updates = self.core.step(show_compiling)
            for replica, own in itertools.groupby(updates, operator.attrgetter("replica")):
                self._apply(list(own), self._statistics[replica])
        for statistics in self._statistics:
            statistics.log_if_due(self.core.load)

    def switch_to(self, core: Core) -> None:
        """Aborts the unfinished requests, and sends all later ones to this core."""
        self.abort(self.unfinished)
        with self.changing_core():
            self.core = core

    def _apply(self, updates: list[SequenceUpdate], statistics: Statistics) -> None:
        now = time.time()
        choices = [self._choices[update.id] for update in updates]
        statistics.stepped(choices, updates, now)
        for choice, update in zip(choices, updates, strict=True):
            request = self._owners[update.id]
            is_first = choice.start is None
            choice.apply(update, now, self.weight_version)
            request.inbox.output_tokens += len(update.tokens)
            if request.streams:
                request.note_progress()
            if is_first:
                request.inbox.prompt_tokens += len(choice.sequence.prompt)
                statistics.started(choice, request.arrival_time)
            if update.finish:
                self._retire(request, choice, now)

    @contextlib.contextmanager
    def changing_core(self) -> Iterator[None]:
        """Encloses every call that changes the core. If one does not return, the next starts the core again."""
        if self._interrupted:
            self._restart()
        self._interrupted = True
        yield
        self._interrupted = False

    def _restart(self) -> None:
        """Clears the core, and sends it each unfinished choice again with its tokens.

        Sampling depends only on the seed and the position, so tokens that were lost come out the same again.
        """
        self.core.restart()
        for choice in list(self._choices.values()):
            if choice.finish:
                self._retire(self._owners[choice.sequence.id], choice, time.time())
            else:
                self.core.add(choice.resumed())

    def _retire(self, request: RequestState, choice: Choice, now: float) -> None:
        choice.retire(now)
        request.note_finish(choice)
        if request.finished:
            self.unfinished.pop(request, None)
            self._statistics[choice.replica].all_finished(request.choices)
        self._choices.pop(choice.sequence.id, None)
        self._owners.pop(choice.sequence.id, None)
        self._statistics[choice.replica].finished(choice, request.arrival_time)
