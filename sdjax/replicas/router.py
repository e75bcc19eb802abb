"""A `Core` that is several: it shares sequences out among the replicas, and tells them all the rest."""

import concurrent.futures
import functools
import logging
import pickle
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from sdjax.core.messages import CoreInfo, CoreLoad, Finish, MemoryUse, NewSequence, SequenceUpdate, Start
from sdjax.core.runner.weights import as_pairs
from sdjax.errors import EngineAsleepError, EngineDeadError, EngineNotReadyError
from sdjax.replicas.history import History
from sdjax.replicas.keeper import Keeper
from sdjax.replicas.replica import Replica, prefix_keys
from sdjax.replicas.suspects import Suspects
from sdjax.replicas.worker import Recipe, Reply

logger = logging.getLogger(__name__)

_TOKENS_PER_SEQUENCE = 64  # To share a replica with one more sequence is taken to cost as much as these prompt tokens.
_WAIT = 0.1  # A step gives the front end's other callers their turn after this many seconds with no news.
_QUIET = 1.0  # A replica that has been silent for this many seconds gets new sequences only if all have.


class Router:
    """`messages.py` says what its methods do.

    Replicas step at their own pace, and `step` returns what has come. Sampling depends only on the seed and the
    position, so a sequence can go on at another replica with the same text. Each replica's `Keeper` replaces it when
    it dies, and the new one joins between two calls.
    """

    def __init__(
        self, keepers: list[Keeper], recipe: Recipe, history: History, page_size: int, close: Callable[[], None]
    ) -> None:
        self._close = weakref.finalize(self, close)
        self._replicas = [Replica(number, keeper) for number, keeper in enumerate(keepers)]
        self._history = history
        self._page_size = page_size
        self._waiting: dict[int, NewSequence] = {}  # No replica has room for these yet.
        self._lost: dict[int, None] = {}
        self._suspects = Suspects()
        self._staged: dict[str, bytes] = {}
        try:
            infos = self._build(recipe)
        except BaseException:
            self._close()
            raise
        self._rows = min(info.max_num_seqs for info in infos)
        self.info = infos[0]._replace(
            max_model_len=min(info.max_model_len for info in infos),
            max_num_seqs=self._rows * len(infos),
            kv_cache_tokens=sum(info.kv_cache_tokens for info in infos),
            longest_requests_at_once=sum(info.longest_requests_at_once for info in infos),
        )
        self._note_files()
        for replica, info in zip(self._replicas, infos, strict=True):
            replica.forget_prefixes(info.kv_cache_tokens // page_size)
            replica.keeper.keep(self.info)

    def add(self, sequence: NewSequence) -> None:
        self._waiting[sequence.id] = sequence

    def abort(self, ids: Collection[int]) -> None:
        for one in ids:
            self._waiting.pop(one, None)
            self._lost.pop(one, None)
            self._suspects.forget(one)
        for replica in self._replicas:
            replica.abort(ids)

    def step(self, show_compiling: bool) -> list[SequenceUpdate]:
        self._muster()
        updates = self._end_killers()
        self._feed()
        if oldest := [replica.steps[0] for replica in self._replicas if replica.steps]:
            concurrent.futures.wait(oldest, _WAIT, concurrent.futures.FIRST_COMPLETED)
        elif self._waiting:
            time.sleep(_WAIT)
        updates += [update for replica in self._live() for update in self._read_step(replica)]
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
        self._suspects = Suspects()
        self._tell_all("restart")

    def load(self) -> CoreLoad:
        self._muster()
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
        self._history.change(is_warm=True)
        self._gather({one: one.link.call("warmup", use_tqdm and not one.number) for one in self._live()})

    def finish_compiling(self) -> None:
        self._tell_all("finish_compiling")

    def reset_prefix_cache(self, recompute_running: bool) -> None:
        """Calls are answered in order, so no caller has to wait for this, nor for a replica that hangs."""
        for replica in self._live():
            replica.forget_prefixes()
            replica.link.call("reset_prefix_cache", recompute_running)

    def reset_draft_history(self) -> None:
        for replica in self._live():
            replica.link.call("reset_draft_history")

    def sleep(self, level: int) -> None:
        self._muster()
        was_updated = any(replica.status.target_is_updated for replica in self._live() or self._replicas)
        self._change(functools.partial(self._history.sleep, level, was_updated), "sleep", level)
        while not all(replica.keeper.leaves_the_device_free for replica in self._replicas):
            time.sleep(_WAIT)

    def wake_up(self, parts: Collection[str]) -> None:
        self._muster()
        self._change(functools.partial(self._history.wake_up, parts), "wake_up", parts)

    def is_sleeping(self) -> bool:
        return bool(self._history.state.asleep)

    def check_ready(self) -> None:
        """While every replica is being started again, requests are taken, and wait."""
        self._muster()
        self._check_not_given_up()
        self._gather({replica: replica.awaited for replica in self._live() if replica.awaited})
        if asleep := self._history.state.asleep:
            raise EngineAsleepError(tuple(sorted(asleep)))
        for replica in self._live():
            if error := replica.status.not_ready:
                raise error.with_traceback(None)

    def check_health(self) -> None:
        self._check_not_given_up()
        if not any(replica.responds for replica in self._replicas):
            raise EngineNotReadyError("no replica is up; they are being started again, and requests wait for them")

    def check_weights(self, weights: Any, draft: bool) -> Mapping[str, Any]:
        """The replicas get the tensors one at a time, and hold them until the update."""
        pairs = as_pairs(weights)
        self._wait_for_one()
        self._staged = {}
        self._tell_all("drop_staged")
        staged = {}
        for name, tensor in pairs:
            staged[name] = pickle.dumps(np.asarray(tensor) if isinstance(tensor, jax.Array) else tensor)
            self._tell_all("stage", name, staged[name])
        names = self._ask_all("check_staged", draft)[0]
        self._staged = staged
        return dict.fromkeys(names)

    def update_weights(self, tensors: Mapping[str, Any], draft: bool) -> None:
        staged, self._staged = self._staged, {}
        self._change(functools.partial(self._history.update, staged, draft), "update_from_staged", draft)

    def reload_weights(self) -> None:
        self._wait_for_one()
        self._change(self._history.reload, "reload_weights")

    def lend_models(self, borrower: Callable[..., Any]) -> Any:
        self._wait_for_one()
        replica = self._live()[0]
        replica.forget_prefixes()
        results = self._gather({replica: replica.link.call("lend_models", borrower)})
        if not results:
            raise RuntimeError(f"replica {replica.number} has died in this call, perhaps for lack of memory")
        return results[0]

    def enter_baseline(self) -> "Router":
        """Has each replica turn to its own baseline core. The same router goes on in front of them."""
        self._choose_cores(uses_drafter=False)
        return self

    def leave_baseline(self) -> None:
        self._choose_cores(uses_drafter=True)

    def run_largest_dummy_step(self) -> None:
        self._wait_for_one()
        self._ask_all("run_largest_dummy_step")

    def memory_use(self) -> MemoryUse:
        self._wait_for_one()
        return MemoryUse(*map(max, zip(*self._ask_all("memory_use"), strict=True)))

    def shutdown(self) -> None:
        self._close()

    def _build(self, recipe: Recipe) -> list[CoreInfo]:
        infos = self._gather({one: one.link.call("build", recipe, one.number) for one in self._replicas})
        for replica in self._replicas:
            if not replica.is_alive:
                cause = replica.link.cause
                raise RuntimeError(
                    f"replica {replica.number} has died as it started, perhaps for lack of memory: {cause}"
                )
        return infos

    def _choose_cores(self, uses_drafter: bool) -> None:
        self._muster()
        self._change(functools.partial(self._history.change, uses_drafter=uses_drafter), "use_drafter", uses_drafter)

    def _live(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.is_alive]

    def _muster(self) -> None:
        """Takes leave of replicas that have ended, and takes in new ones that have caught up. It never waits."""
        for replica in self._replicas:
            if replica.is_alive and replica.link.cause:
                self._bury(replica)
            offer = replica.keeper.offer
            if not replica.is_alive and offer and not offer.link.cause and offer.serial == self._history.state.serial:
                replica.take(offer, self._page_size)

    def _wait_for_one(self) -> None:
        self._muster()
        while not self._live():
            self._check_not_given_up()
            if "weights" in self._history.state.asleep:
                raise EngineAsleepError(tuple(sorted(self._history.state.asleep)))
            time.sleep(_WAIT)
            self._muster()

    def _check_not_given_up(self) -> None:
        if all(replica.keeper.has_given_up for replica in self._replicas):
            raise EngineDeadError("every replica has died too often, and has been given up; see the log")

    def _feed(self) -> None:
        """A replica holds at most twice what it can run, so that none is left with a long queue at the end."""
        ready = [replica for replica in self._live() if not replica.status.not_ready]
        takers = [replica for replica in ready if replica.link.silence < _QUIET] or ready
        placed = []
        for sequence in self._waiting.values():
            with_room = [replica for replica in takers if len(replica.ids) < 2 * self._rows]
            if not with_room:
                break
            if candidates := [one for one in with_room if self._suspects.may_run_beside(sequence.id, one.ids)]:
                self._place(sequence, [one for one in candidates if len(one.ids) < self._rows] or candidates)
                placed.append(sequence.id)
        for one in placed:
            del self._waiting[one]
        for replica in ready:
            replica.keep_busy()

    def _place(self, sequence: NewSequence, candidates: list[Replica]) -> None:
        keys = prefix_keys(sequence, self._page_size)

        def cost(replica: Replica) -> int:
            return _TOKENS_PER_SEQUENCE * len(replica.ids) - self._page_size * replica.cached_pages(keys)

        replica = min(candidates, key=cost)
        if sequence.id in self._suspects:
            self._suspects.note_move(sequence.id, replica.link.call("abort", ()))
        replica.add(sequence, keys)

    def _end_killers(self) -> list[SequenceUpdate]:
        """The deaths that they have caused no longer count against the replicas."""
        updates = []
        for one, killed, cause in self._suspects.culprits():
            self.abort([one])
            for number in killed:
                self._replicas[number].keeper.excused_deaths += 1
            finish = Finish(
                "abort", error=f"{len(killed)} replicas have died while they ran it, the last since {cause}"
            )
            logger.error("A request was aborted: %s", finish.error)
            updates.append(SequenceUpdate(one, [], False, emitted=0, start=Start(time.time(), 0), finish=finish))
        return updates

    def _read_step(self, replica: Replica) -> list[SequenceUpdate]:
        """Returns the updates of its oldest step, if that has come."""
        if not replica.steps or not replica.steps[0].done():
            return []
        reply = self._read(replica, replica.steps.popleft())
        if reply and reply.error:
            replica.link.end(str(reply.error))
            self._bury(replica)
        if not reply or reply.error:
            return []
        updates = [update for update in reply.value if update.id in replica.ids]
        for update in updates:
            self._suspects.note_tokens(update.id, len(update.tokens))
            if update.finish:
                self._suspects.forget(update.id)
                del replica.ids[update.id]
        return updates

    def _change(self, note: Callable[[], None], method: str, *arguments: Any) -> None:
        """Tells the replicas that are up. `note` writes it into the history, from which the others get it.

        An interrupt must not leave some replicas as they were. To be told twice does no harm.
        """
        try:
            if method != "wake_up":
                self._recall_sequences()
            self._tell_all(method, *arguments)
        except KeyboardInterrupt:
            for replica in self._live():
                replica.awaited = replica.link.call(method, *arguments)
            note()
            raise
        except EngineNotReadyError:  # It was refused before it began.
            raise
        except Exception:
            note()
            errors = [replica.status.not_ready for replica in self._live()]
            parts = [part for error in errors if isinstance(error, EngineAsleepError) for part in error.parts]
            self._history.change(asleep=frozenset(parts))
            raise
        note()
        self._note_files()

    def _note_files(self) -> None:
        for replica in self._live()[:1]:
            self._history.change(files=replica.status.files)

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
        return self._gather({replica: replica.link.call(method, *arguments) for replica in self._live()})

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        if results := self._tell_all(method, *arguments):
            return results
        raise EngineNotReadyError("every replica has died in this call, which has changed nothing; call it again")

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
        if future.exception():
            self._bury(replica)
            return None
        reply = future.result()
        replica.status = reply.status
        return reply

    def _bury(self, replica: Replica) -> None:
        """The others take its sequences. Its keeper says so in the log, and starts it again."""
        replica.is_alive = False
        ids = replica.give_up()
        self._suspects.note_death(ids, replica.number, replica.link.cause or "")
        self._lose(ids)
