"""Shares sequences out among the replicas, and collects their steps."""

import concurrent.futures
import logging
import time
import weakref
from collections.abc import Callable, Collection

from sdjax.core.messages import CoreInfo, CoreLoad, Finish, NewSequence, SequenceUpdate, Start
from sdjax.errors import EngineAsleepError, EngineNotReadyError
from sdjax.replicas.control import Control
from sdjax.replicas.group import WAIT, ReplicaGroup
from sdjax.replicas.replica import Replica, prefix_keys
from sdjax.replicas.suspects import Suspects

logger = logging.getLogger(__name__)

_TOKENS_PER_SEQUENCE = 64  # To share a replica with one more sequence is taken to cost as much as these prompt tokens.
_QUIET = 1.0  # A replica that has been silent for this many seconds gets new sequences only if all have.


class Router:
    """A `Core` in front of several. `core/messages.py` says what its methods do, and `rpc` takes the control calls.

    Replicas step at their own pace, and `step` returns what has come. Sampling depends only on the seed and the
    position, so a sequence can go on at another replica with the same text.
    """

    def __init__(self, group: ReplicaGroup, infos: list[CoreInfo], page_size: int, close: Callable[[], None]) -> None:
        self._close = weakref.finalize(self, close)
        self._group = group
        self._page_size = page_size
        self._waiting: dict[int, NewSequence] = {}  # No replica has room for these yet.
        self._rows = min(info.max_num_seqs for info in infos)
        self.rpc = Control(group).rpc
        self.info = infos[0]._replace(
            max_model_len=min(info.max_model_len for info in infos),
            max_num_seqs=self._rows * len(infos),
            kv_cache_tokens=sum(info.kv_cache_tokens for info in infos),
            longest_requests_at_once=sum(info.longest_requests_at_once for info in infos),
        )
        for replica in group.replicas:
            replica.keeper.keep(self.info)

    def add(self, sequence: NewSequence) -> None:
        self._waiting[sequence.id] = sequence

    def abort(self, ids: Collection[int]) -> None:
        for one in ids:
            self._waiting.pop(one, None)
            self._group.lost.discard(one)
            self._group.suspects.forget(one)
        for replica in self._group.replicas:
            replica.abort(ids)

    def step(self, show_compiling: bool) -> list[SequenceUpdate]:
        self._group.refresh()
        updates = self._abort_culprits()
        self._feed()
        oldest = [replica.steps[0] for replica in self._group.replicas if replica.steps]
        if oldest:  # After a while with no news, the front end's other callers get their turn.
            concurrent.futures.wait(oldest, WAIT, concurrent.futures.FIRST_COMPLETED)
        elif self._waiting:
            time.sleep(WAIT)
        updates += [update for replica in self._group.live() for update in self._read_step(replica)]
        self._feed()
        return updates

    def take_lost(self) -> list[int]:
        """Returns the lost sequences. Those that wait here go back with them, so that all keep their order."""
        if not self._group.lost:
            return []
        lost = sorted(self._group.lost.union(self._waiting))
        self._group.lost.clear()
        self._waiting = {}
        return lost

    def restart(self) -> None:
        for replica in self._group.replicas:
            replica.give_up()
            replica.forget_prefixes()
        self._waiting = {}
        self._group.lost.clear()
        self._group.suspects = Suspects()
        self._group.tell_all("restart")

    def load(self) -> CoreLoad:
        self._group.refresh()
        loads = [replica.load() for replica in self._group.replicas]
        unplaced = len(self._waiting) + len(self._group.lost)
        loads[0] = loads[0]._replace(waiting=loads[0].waiting + unplaced)  # The metrics then add up.
        return CoreLoad(
            running=sum(load.running for load in loads),
            waiting=sum(load.waiting for load in loads),
            kv_cache_usage=max(load.kv_cache_usage for load in loads),
            preemptions=sum(load.preemptions for load in loads),
            programs=max(load.programs for load in loads),
            replicas=tuple(loads),
        )

    def is_sleeping(self) -> bool:
        return bool(self._group.history.state.asleep)

    def check_ready(self) -> None:
        """Raises unless a step can run. While every replica is being started again, requests are taken, and wait."""
        self._group.refresh()
        self._group.check_not_given_up()
        self._group.gather({replica: replica.awaited for replica in self._group.live() if replica.awaited})
        if asleep := self._group.history.state.asleep:
            raise EngineAsleepError(tuple(sorted(asleep)))
        for replica in self._group.live():
            if error := replica.status.not_ready:
                raise error.with_traceback(None)

    def check_health(self) -> None:
        self._group.check_not_given_up()
        if not any(replica.responds for replica in self._group.replicas):
            raise EngineNotReadyError("no replica is up; they are being started again, and requests wait for them")

    def shutdown(self) -> None:
        self._close()

    def _feed(self) -> None:
        """Places waiting sequences, and sends the replicas their next steps.

        A replica holds at most twice what it can run, so that none is left with a long queue at the end.
        """
        ready = [replica for replica in self._group.live() if not replica.status.not_ready]
        takers = [replica for replica in ready if replica.link.silence < _QUIET] or ready
        placed = []
        for sequence in self._waiting.values():
            with_room = [replica for replica in takers if len(replica.ids) < 2 * self._rows]
            if not with_room or self._group.lost:  # Lost sequences came earlier, so they are placed first.
                break
            candidates = [one for one in with_room if self._group.suspects.may_run_beside(sequence.id, one.ids)]
            if candidates:
                with_free_row = [one for one in candidates if len(one.ids) < self._rows]
                self._place(sequence, with_free_row or candidates)
                placed.append(sequence.id)
        for one in placed:
            del self._waiting[one]
        for replica in ready:
            replica.keep_busy()

    def _place(self, sequence: NewSequence, candidates: list[Replica]) -> None:
        """Gives the sequence to the candidate where it costs least, by that one's load and cached prefix."""
        keys = prefix_keys(sequence, self._page_size)

        def cost(replica: Replica) -> int:
            return _TOKENS_PER_SEQUENCE * len(replica.ids) - self._page_size * replica.cached_pages(keys)

        replica = min(candidates, key=cost)
        if sequence.id in self._group.suspects:
            self._group.suspects.note_move(sequence.id, replica.link.call("abort", ()))
        replica.add(sequence, keys)

    def _abort_culprits(self) -> list[SequenceUpdate]:
        """Aborts the sequences that keep killing replicas, and returns their last updates.

        The deaths that they have caused no longer count against the replicas.
        """
        updates = []
        for one, killed, cause in self._group.suspects.culprits():
            self.abort([one])
            for number in killed:
                self._group.replicas[number].keeper.excused_deaths += 1
            error = f"{len(killed)} replicas have died while they ran it, the last since {cause}"
            logger.error("A request was aborted: %s", error)
            finish = Finish("abort", error=error)
            updates.append(SequenceUpdate(one, [], False, emitted=0, start=Start(time.time(), 0), finish=finish))
        return updates

    def _read_step(self, replica: Replica) -> list[SequenceUpdate]:
        """Returns the updates of a replica's oldest step, if that has come. A failed step ends the replica."""
        if not replica.steps or not replica.steps[0].done():
            return []
        reply = self._group.read(replica, replica.steps.popleft())
        if reply and reply.error:
            replica.link.end(str(reply.error))
            self._group.remove(replica)
        if not reply or reply.error:
            return []
        updates = [update for update in reply.value if update.id in replica.ids]
        for update in updates:
            self._group.suspects.note_tokens(update.id, len(update.tokens))
            if update.finish:
                self._group.suspects.forget(update.id)
                del replica.ids[update.id]
        return updates
