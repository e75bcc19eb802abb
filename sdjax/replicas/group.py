"""Tracks which replicas are up, and calls them."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from sdjax.core.messages import CoreInfo
from sdjax.errors import EngineAsleepError, EngineDeadError, EngineNotReadyError
from sdjax.replicas.history import History
from sdjax.replicas.replica import Replica
from sdjax.replicas.suspects import Suspects
from sdjax.replicas.worker import Recipe, Reply

WAIT = 0.1  # The seconds for which a caller waits for news of the replicas before it looks again.


class ReplicaGroup:
    """An engine's replicas. A `Keeper` replaces each when it dies, and the new one joins between two calls."""

    def __init__(self, replicas: list[Replica], history: History) -> None:
        self.replicas = replicas
        self.history = history
        self.lost: set[int] = set()  # The sequences that replicas have dropped, and the front end has to add again.
        self.suspects = Suspects()

    def build(self, recipe: Recipe) -> list[CoreInfo]:
        """Builds every replica's core, and returns what each has settled on."""
        infos = self.gather({one: one.link.call("build", recipe, one.number) for one in self.replicas})
        for replica in self.replicas:
            if not replica.is_alive:
                raise RuntimeError(
                    f"replica {replica.number} has died as it started, perhaps for lack of memory: {replica.link.cause}"
                )
        for replica, info in zip(self.replicas, infos, strict=True):
            replica.begin(info)
        self.history.commit(self.history.state._replace(files=self.replicas[0].status.files))
        return infos

    def live(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_alive]

    def refresh(self) -> None:
        """Removes the replicas that have ended, and takes in new ones that have caught up. It never waits."""
        for replica in self.replicas:
            if replica.is_alive and replica.link.cause:
                self.remove(replica)
            offer = replica.keeper.offer
            if not replica.is_alive and offer and not offer.link.cause and offer.serial == self.history.state.serial:
                replica.take(offer)

    def remove(self, replica: Replica) -> None:
        """Marks a replica as dead, and its sequences as lost. Its keeper logs that, and starts it again."""
        replica.is_alive = False
        ids = replica.give_up()
        self.suspects.note_death(ids, replica.number, replica.link.cause or "")
        self.lost.update(ids)

    def wait_for_one(self) -> None:
        """Waits until a replica is up. It raises if none will be, or if none is while the weights are asleep."""
        self.refresh()
        while not self.live():
            self.check_not_given_up()
            if "weights" in self.history.state.asleep:
                raise EngineAsleepError(tuple(sorted(self.history.state.asleep)))
            time.sleep(WAIT)
            self.refresh()

    def check_not_given_up(self) -> None:
        if all(replica.keeper.has_given_up for replica in self.replicas):
            raise EngineDeadError("every replica has died too often, and has been given up; see the log")

    def tell_all(self, method: str, *arguments: Any) -> list[Any]:
        """Calls every replica that is up, and returns the results of those that live to answer."""
        return self.gather({replica: replica.link.call(method, *arguments) for replica in self.live()})

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """Does as `tell_all`, but raises if there is no result."""
        if results := self.tell_all(method, *arguments):
            return results
        raise EngineNotReadyError("every replica has died in this call, which has changed nothing; call it again")

    def gather(self, calls: Mapping[Replica, Future[Reply]]) -> list[Any]:
        """Returns the results of the replicas that live to answer. An error is raised only when all have answered."""
        for replica, future in calls.items():
            replica.awaited = future
        replies = [reply for replica, future in calls.items() if (reply := self.read(replica, future))]
        for replica in calls:
            replica.awaited = None
        for reply in replies:
            if reply.error:
                raise reply.error
        return [reply.value for reply in replies]

    def read(self, replica: Replica, future: Future[Reply]) -> Reply | None:
        """Waits for a reply and notes its status. Returns None if the replica has died."""
        if future.exception():
            self.remove(replica)
            return None
        reply = future.result()
        replica.status = reply.status
        return reply
