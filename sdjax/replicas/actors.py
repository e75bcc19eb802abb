"""Replicas as Ray actors, on any machines of a cluster."""

import concurrent.futures
import contextlib
import logging
import os
from typing import Any

from sdjax.replicas.worker import Link, Reply, Worker

_PATIENCE = 30.0  # An actor that has been killed gets this many seconds to be gone.

# If sdjax has connected to Ray, these are its live actors. The last to go disconnects, which ends a local instance.
_keeping_ray: set["_Actor"] = set()


def start_actors(count: int, gpus_each: int) -> list[Link]:
    try:
        import ray
    except ImportError as error:
        raise ValueError("data_parallel_backend='ray' needs Ray; install sdjax's `ray` extra") from error
    connects = not ray.is_initialized()
    with contextlib.ExitStack() as undo:
        if connects:
            undo.callback(ray.shutdown)
            _connect(ray)
        # They reserve no CPUs, so that neither they nor the user's own tasks can be left waiting for any.
        remote = ray.remote(num_cpus=0, scheduling_strategy="SPREAD", **_needs(ray, count, gpus_each))(Worker)
        actors = [_Actor(ray, remote.remote()) for _ in range(count)]
        undo.pop_all()
    if connects or _keeping_ray:
        _keeping_ray.update(actors)
    return list(actors)


def _connect(ray: Any) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address := os.environ.get("RAY_ADDRESS"):
        try:
            ray.init(address, logging_level=logging.WARNING)
        except ConnectionError as error:
            raise ValueError(f"there is no Ray cluster at RAY_ADDRESS={address}: {error}") from error
    else:
        ray.init("local", include_dashboard=False, logging_level=logging.WARNING)


def _needs(ray: Any, count: int, gpus_each: int) -> dict[str, Any]:
    """Returns each actor's options. Ray would wait for ever for GPUs that the cluster does not have."""
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not any(machine.get("GPU") for machine in machines):
        fewest_cpus = min((int(machine["CPU"]) for machine in machines if machine.get("CPU")), default=1)
        on_each_machine = -(-count // len(machines))
        threads = os.environ.get("SDJAX_NUM_THREADS") or str(max(1, fewest_cpus // on_each_machine))
        return {"runtime_env": {"env_vars": {"JAX_PLATFORMS": "cpu", "SDJAX_NUM_THREADS": threads}}}
    room = sum(int(machine.get("GPU", 0)) // gpus_each for machine in machines)
    if count > room:
        raise ValueError(
            f"the Ray cluster's GPUs hold {room} replicas of tensor_parallel_size={gpus_each}, "
            f"fewer than data_parallel_size={count}"
        )
    return {"num_gpus": gpus_each}


class _Actor:
    """A `Link`."""

    def __init__(self, ray: Any, handle: Any) -> None:
        self._ray = ray
        self._handle = handle

    def call(self, method: str, *arguments: Any) -> concurrent.futures.Future[Reply]:
        return self._handle.answer.remote(method, *arguments).future()

    def close(self) -> None:
        if self._handle is None or not self._ray.is_initialized():
            return
        self._ray.kill(self._handle)
        concurrent.futures.wait([self.call("drop_staged")], _PATIENCE)  # This fails once the actor is gone.
        self._handle = None
        if self in _keeping_ray:
            _keeping_ray.remove(self)
            if not _keeping_ray:
                self._ray.shutdown()
