"""A `Core` that is several: it shares sequences out among the replicas, and tells them all the rest."""

import concurrent.futures
import logging
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from sdjax.core.device.weights import as_pairs
from sdjax.core.messages import CoreInfo, CoreLoad, LocalCore, MemoryUse, NewSequence, SequenceUpdate
from sdjax.errors import EngineDeadError
from sdjax.replicas.replica import Replica, prefix_keys
from sdjax.replicas.worker import Link, Reply

logger = logging.getLogger(__name__)

_TOKENS_PER_SEQUENCE = 64  # To share a replica with one more sequence is taken to cost as much as these prompt tokens.
_WAIT = 0.1  # A step gives the front end's other callers their turn after this many seconds with no news.


class Router:
    """`messages.py` says what its methods do.

    Replicas step at their own pace, and `step` returns what has come. Sampling depends only on the seed and the
    position, so a sequence can go on at another replica with the same text.
    """

    def __init__(self, links: list[Link], build: Callable[[], LocalCore], page_size: int) -> None:
        self._close = weakref.finalize(self, _close_all, links)
        self._replicas = [Replica(number, link) for number, link in enumerate(links)]
        self._page_size = page_size
        self._waiting: dict[int, NewSequence] = {}  # No replica has room for these yet.
        self._lost: dict[int, None] = {}
        self._suspects: set[int] = set()  # These were at the replica whose step failed last.
        try:
            infos = self._build(build)
        except BaseException:
            self._close()
            raise
        for replica, info in zip(self._replicas, infos, strict=True):
            replica.cache_pages = info.kv_cache_tokens // page_size
        self._rows = min(info.max_num_seqs for info in infos)
        self.info = infos[0]._replace(
            max_model_len=min(info.max_model_len for info in infos),
            max_num_seqs=self._rows * len(infos),
            kv_cache_tokens=sum(info.kv_cache_tokens for info in infos),
            longest_requests_at_once=sum(info.longest_requests_at_once for info in infos),
        )

    def add(self, sequence: NewSequence) -> None:
        self._waiting[sequence.id] = sequence

    def abort(self, ids: Collection[int]) -> None:
        for one in ids:
            self._waiting.pop(one, None)
            self._lost.pop(one, None)
        for replica in self._replicas:
            replica.abort(set(ids))

    def step(self, show_compiling: bool) -> list[SequenceUpdate]:
        self._feed()
        oldest = [replica.steps[0] for replica in self._replicas if replica.steps]
        concurrent.futures.wait(oldest, _WAIT, concurrent.futures.FIRST_COMPLETED)
        updates = [update for replica in self._live() for update in self._read_step(replica)]
        self._feed()
        return updates

    def take_lost(self) -> list[int]:
        lost, self._lost = list(self._lost), {}
        return lost

    def restart(self) -> None:
        for replica in self._replicas:
            replica.give_up()
            replica.forget_prefixes()
        self._waiting = {}
        self._lost = {}
        self._gather({one: one.link.call("restart") for one in self._replicas if one.is_alive})

    def load(self) -> CoreLoad:
        # Nothing else would tell that an idle one has died.
        self._gather({one: one.link.call("is_sleeping") for one in self._replicas if one.is_alive and not one.steps})
        loads = [replica.load() for replica in self._replicas]
        unplaced = len(self._waiting) + len(self._lost)
        loads[0] = loads[0]._replace(waiting=loads[0].waiting + unplaced)  # The metrics then add up.
        return CoreLoad(
            running=sum(load.running for load in loads),
            waiting=sum(load.waiting for load in loads),
            kv_cache_usage=max(load.kv_cache_usage for load in loads),
            preemptions=sum(load.preemptions for load in loads),
            programs=max(load.programs for load in loads),
            replicas=tuple(loads),
        )

    def warmup(self, use_tqdm: bool) -> None:
        self._gather({one: one.link.call("warmup", use_tqdm and not one.number) for one in self._live()})

    def finish_compiling(self) -> None:
        self._gather({one: one.link.call("finish_compiling") for one in self._live()})

    def reset_prefix_cache(self, recompute_running: bool) -> None:
        for replica in self._replicas:
            replica.forget_prefixes()
        self._tell_all("reset_prefix_cache", recompute_running)

    def reset_draft_history(self) -> None:
        self._tell_all("reset_draft_history")

    def sleep(self, level: int) -> None:
        self._recall_sequences()
        self._tell_all("sleep", level)

    def wake_up(self, parts: Collection[str]) -> None:
        self._tell_all("wake_up", parts)

    def is_sleeping(self) -> bool:
        return any(replica.is_sleeping() for replica in self._replicas if replica.is_alive)

    def check_ready(self) -> None:
        self._gather({replica: replica.awaited for replica in self._live() if replica.awaited})
        for replica in self._live():
            if error := replica.status.not_ready:
                raise error.with_traceback(None)

    def check_weights(self, weights: Any, draft: bool) -> Mapping[str, Any]:
        """The replicas get the tensors one at a time, and hold them until the update."""
        pairs = as_pairs(weights)
        self._tell_all("drop_staged")
        for name, tensor in pairs:
            self._tell_all("stage", name, np.asarray(tensor) if isinstance(tensor, jax.Array) else tensor)
        return dict.fromkeys(self._tell_all("check_staged", draft)[0])

    def update_weights(self, tensors: Mapping[str, Any], draft: bool) -> None:
        self._change_weights("update_from_staged", draft)

    def reload_weights(self) -> None:
        self._change_weights("reload_weights")

    def lend_models(self, borrower: Callable[..., Any]) -> Any:
        replica = self._live()[0]
        replica.forget_prefixes()
        results = self._gather({replica: replica.link.call("lend_models", borrower)})
        if not results:
            raise RuntimeError(f"replica {replica.number} has died in this call, perhaps for lack of memory")
        return results[0]

    def use_drafter(self, used: bool) -> None:
        self._recall_sequences()
        self._tell_all("use_drafter", used)

    def rehearse_largest_step(self) -> None:
        self._tell_all("rehearse_largest_step")

    def memory_use(self) -> MemoryUse:
        return MemoryUse(*map(max, zip(*self._tell_all("memory_use"), strict=True)))

    def shutdown(self) -> None:
        self._close()

    def _build(self, build: Callable[[], LocalCore]) -> list[CoreInfo]:
        level = logging.getLogger("sdjax").getEffectiveLevel()
        infos = self._gather({one: one.link.call("build", build, one.number, level) for one in self._replicas})
        if len(infos) < len(self._replicas):
            raise RuntimeError("a replica has died while it started, perhaps for lack of memory; see the log")
        return infos

    def _live(self) -> list[Replica]:
        live = [replica for replica in self._replicas if replica.is_alive]
        if not live:
            raise EngineDeadError("every replica has died; see the log")
        return live

    def _feed(self) -> None:
        """A replica holds at most twice what it can run, so that none is left with a long queue at the end."""
        live = self._live()
        placed = []
        for sequence in self._waiting.values():
            with_a_row = [replica for replica in live if len(replica.ids) < self._rows]
            candidates = with_a_row or [replica for replica in live if len(replica.ids) < 2 * self._rows]
            if not candidates:
                break
            self._place(sequence, candidates)
            placed.append(sequence.id)
        for one in placed:
            del self._waiting[one]
        for replica in live:
            replica.keep_busy()

    def _place(self, sequence: NewSequence, candidates: list[Replica]) -> None:
        keys = prefix_keys(sequence, self._page_size)

        def cost(replica: Replica) -> int:
            return _TOKENS_PER_SEQUENCE * len(replica.ids) - self._page_size * replica.cached_pages(keys)

        min(candidates, key=cost).add(sequence, keys)

    def _read_step(self, replica: Replica) -> list[SequenceUpdate]:
        """Returns the updates of its oldest step, if that has come."""
        if not replica.steps or not replica.steps[0].done():
            return []
        reply = self._read(replica, replica.steps.popleft())
        if reply and reply.error:
            # A failure that moves with its sequences would end every replica. It is raised, as one core's is.
            if not self._suspects.isdisjoint(replica.ids) or len(self._live()) == 1:
                raise reply.error
            self._suspects = set(replica.ids)
            self._bury(replica, reply.error)
        if not reply or reply.error:
            return []
        updates = [update for update in reply.value if update.id in replica.ids]
        for update in updates:
            if update.finish:
                del replica.ids[update.id]
        return updates

    def _change_weights(self, method: str, *arguments: Any) -> None:
        """An interrupt must not leave some replicas with the old weights. To be told twice does no harm."""
        try:
            self._recall_sequences()
            self._tell_all(method, *arguments)
        except KeyboardInterrupt:
            for replica in self._live():
                replica.awaited = replica.link.call(method, *arguments)
            raise

    def _recall_sequences(self) -> None:
        """Steps that have not been read are dropped, so no token of older weights arrives after a change."""
        for replica in self._live():
            replica.forget_prefixes()
            ids = replica.give_up()
            self._lose(ids)
            replica.link.call("abort", ids)

    def _lose(self, ids: Iterable[int]) -> None:
        """They come back with their output. Those that wait here come back too, so all keep their order."""
        self._lost = dict.fromkeys(sorted({*self._lost, *ids, *self._waiting}))
        self._waiting = {}

    def _tell_all(self, method: str, *arguments: Any) -> list[Any]:
        results = self._gather({replica: replica.link.call(method, *arguments) for replica in self._live()})
        self._live()
        return results

    def _gather(self, calls: Mapping[Replica, concurrent.futures.Future[Reply]]) -> list[Any]:
        """Returns the results of those that live to answer. An error is raised only when all have answered."""
        for replica, future in calls.items():
            replica.awaited = future
        replies = [reply for replica, future in calls.items() if (reply := self._read(replica, future))]
        for replica in calls:
            replica.awaited = None
        for reply in replies:
            if reply.error:
                raise reply.error
        return [reply.value for reply in replies]

    def _read(self, replica: Replica, future: concurrent.futures.Future[Reply]) -> Reply | None:
        if error := future.exception():
            self._bury(replica, error)
            return None
        reply = future.result()
        replica.status = reply.status
        return reply

    def _bury(self, replica: Replica, cause: BaseException) -> None:
        logger.error("Replica %d has died, and the others take its requests: %s", replica.number, cause)
        replica.is_alive = False
        self._lose(replica.give_up())
        replica.link.close()


def _close_all(links: list[Link]) -> None:
    for link in links:
        link.close()
