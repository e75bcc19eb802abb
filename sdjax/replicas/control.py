"""Takes control calls, such as sleep and new weights, to the replicas."""

import pickle
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from sdjax.core.messages import MemoryUse
from sdjax.core.runner.weights import as_pairs
from sdjax.errors import EngineAsleepError, EngineNotReadyError
from sdjax.replicas.group import WAIT, ReplicaGroup
from sdjax.replicas.history import State


class Control:
    """Broadcasts the control calls of `core/messages.py`. A call has a method here only if it needs more than that."""

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = group
        self._history = group.history

    def rpc(self, method: str, *arguments: Any) -> Any:
        """Runs the method of this name, or else makes the call at every replica and returns the first one's result."""
        if own := getattr(self, method, None):
            return own(*arguments)
        self._group.wait_for_one()
        return self._group.ask_all(method, *arguments)[0]

    def warmup(self, use_tqdm: bool) -> None:
        """Warms up every replica, and those that start later. Only the first shows a progress bar."""
        self._history.commit(self._history.state._replace(is_warm=True))
        self._group.gather({one: one.link.call("warmup", use_tqdm and not one.number) for one in self._group.live()})

    def reset_prefix_cache(self, recompute_running: bool) -> None:
        """Sends the reset without waiting, so a replica that hangs delays nobody. Later calls run after it."""
        for replica in self._group.live():
            replica.forget_prefixes()
            replica.link.call("reset_prefix_cache", recompute_running)

    def reset_draft_history(self) -> None:
        """Sends the reset without waiting."""
        for replica in self._group.live():
            replica.link.call("reset_draft_history")

    def sleep(self, level: int) -> None:
        """Puts the replicas to sleep, and waits until those that are starting have left their GPUs too."""
        group = self._group
        group.refresh()
        was_updated = any(replica.status.target_is_updated for replica in group.live() or group.replicas)
        self._recall_sequences()
        self._change(self._history.state.after_sleep(level, was_updated), "sleep", level)
        while not all(replica.keeper.leaves_the_device_free for replica in group.replicas):
            time.sleep(WAIT)

    def wake_up(self, parts: Collection[str]) -> None:
        self._group.refresh()
        self._change(self._history.state.after_wake_up(parts), "wake_up", parts)

    def check_weights(self, weights: Any, draft: bool) -> Mapping[str, bytes]:
        """Sends the replicas the tensors, one at a time, to check and to hold. Returns them pickled."""
        pairs = as_pairs(weights)
        self._group.wait_for_one()
        self._group.tell_all("drop_staged")
        staged = {}
        for name, tensor in pairs:
            staged[name] = pickle.dumps(np.asarray(tensor) if isinstance(tensor, jax.Array) else tensor)
            self._group.tell_all("stage", name, staged[name])
        changes_any = self._group.ask_all("check_staged", draft)[0]
        return staged if changes_any else {}

    def update_weights(self, staged: Mapping[str, bytes], draft: bool) -> None:
        """Has the replicas take the tensors that they hold. No new replica may join first, since it lacks those."""
        self._recall_sequences()
        self._change(self._history.state.after_update(staged, draft), "update_from_staged", draft)

    def reload_weights(self) -> None:
        self._group.wait_for_one()
        self._recall_sequences()
        self._change(self._history.state.after_reload(), "reload_weights")

    def lend_models(self, borrower: Callable[..., Any]) -> Any:
        """Runs the borrower at one replica only."""
        self._group.wait_for_one()
        replica = self._group.live()[0]
        replica.forget_prefixes()
        results = self._group.gather({replica: replica.link.call("lend_models", borrower)})
        if not results:
            raise RuntimeError(f"replica {replica.number} has died in this call, perhaps for lack of memory")
        return results[0]

    def enter_baseline(self) -> None:
        """Has each replica turn to its own baseline core. The same router goes on in front of them."""
        self._use_drafter(False)

    def leave_baseline(self) -> None:
        self._use_drafter(True)

    def memory_use(self) -> MemoryUse:
        """Returns the largest of each figure over the replicas."""
        self._group.wait_for_one()
        return MemoryUse(*map(max, zip(*self._group.ask_all("memory_use"), strict=True)))

    def _use_drafter(self, uses_drafter: bool) -> None:
        self._group.refresh()
        self._recall_sequences()
        self._change(self._history.state._replace(uses_drafter=uses_drafter), "use_drafter", uses_drafter)

    def _recall_sequences(self) -> None:
        """Takes all sequences back and drops the steps in flight, so that no token of older weights arrives later."""
        for replica in self._group.live():
            replica.forget_prefixes()
            ids = replica.give_up()
            self._group.lost.update(ids)
            replica.link.call("abort", ids)

    def _change(self, state: State, method: str, *arguments: Any) -> None:
        """Makes a call at the replicas that are up, and commits the state to which it leads, for the others."""
        try:
            self._group.tell_all(method, *arguments)
        except KeyboardInterrupt:  # No replica may be left as it was. To be told twice does no harm.
            for replica in self._group.live():
                replica.awaited = replica.link.call(method, *arguments)
            self._history.commit(state)
            raise
        except EngineNotReadyError:  # It was refused before it began.
            raise
        except Exception:  # It has failed halfway, and only the replicas know which parts are asleep now.
            errors = [replica.status.not_ready for replica in self._group.live()]
            parts = [part for error in errors if isinstance(error, EngineAsleepError) for part in error.parts]
            self._history.commit(state._replace(asleep=frozenset(parts)))
            raise
        live = self._group.live()
        self._history.commit(state._replace(files=live[0].status.files) if live else state)
