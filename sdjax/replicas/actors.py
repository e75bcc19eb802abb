"""Replicas as Ray actors, on any machines of a cluster. Ray places them, and ends them."""

import contextlib
import functools
import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from sdjax.replicas.worker import Link, Reply, Worker

logger = logging.getLogger(__name__)

_PATIENCE = 5.0  # An actor that has been killed gets this many seconds to be gone.
_DISCONNECTED = "Ray has been shut down"
_SECRETS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")  # Ray's dashboard shows an actor's variables. The token goes by call.

# If sdjax has connected to Ray, this has an item for each engine that uses it. The last one disconnects, which ends a
# local Ray.
_keeping_ray: set[object] = set()


@contextlib.contextmanager
def actor_starters(count: int, gpus_each: int) -> Iterator[list[Callable[[], Link]]]:
    """Yields a function for each replica, which starts it as often as it is called."""
    try:
        ray = importlib.import_module("ray")
    except ImportError as error:
        raise ValueError("data_parallel_backend='ray' needs Ray; install sdjax's `ray` extra") from error
    user = object()
    connects = not ray.is_initialized()
    if connects or _keeping_ray:
        _keeping_ray.add(user)
    try:
        if connects:
            _connect(ray)
        gpus, variables = _needs(ray, count, gpus_each)
        hub = {name: value for name, value in os.environ.items() if name.startswith("HF_") and name not in _SECRETS}
        as_actor = ray.remote(
            num_cpus=0,  # So neither they nor the user's own tasks can be left waiting for any.
            num_gpus=gpus,
            memory=2**20,  # Ray places an actor that asks for nothing at random, whatever its strategy.
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": hub | variables},
            concurrency_groups={"pulse": 1},
        )
        yield [functools.partial(_Actor, ray, as_actor(Worker))] * count
    finally:
        if _keeping_ray == {user}:
            ray.shutdown()
        _keeping_ray.discard(user)


def _connect(ray: Any) -> None:
    """Joins the cluster at `RAY_ADDRESS`, or else starts a local Ray."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address := os.environ.get("RAY_ADDRESS"):
        try:
            ray.init(address, logging_level=logging.WARNING)
        except ConnectionError as error:
            raise ValueError(f"there is no Ray cluster at RAY_ADDRESS={address}: {error}") from error
    else:
        ray.init("local", include_dashboard=False, logging_level=logging.WARNING)


def _needs(ray: Any, count: int, gpus_each: int) -> tuple[int, dict[str, str]]:
    """Returns each actor's GPUs and variables. Unless told to, it does not wait for GPUs that the cluster lacks."""
    platforms = os.environ.get("JAX_PLATFORMS", "")
    on_gpus = gpus_each, {"JAX_PLATFORMS": "cuda,cpu"}  # JAX then fails where it would have fallen back to the CPU.
    if {"cuda", "gpu"} & set(platforms.split(",")):
        return on_gpus
    waiting = "set JAX_PLATFORMS=cuda to wait for GPUs, as on a cluster that scales itself"
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if platforms != "cpu" and any(machine.get("GPU") for machine in machines):
        room = sum(int(machine.get("GPU", 0)) // gpus_each for machine in machines)
        if count > room:
            raise ValueError(
                f"the Ray cluster's GPUs hold {room} replicas of tensor_parallel_size={gpus_each}, "
                f"fewer than data_parallel_size={count}; lower those, or {waiting}"
            )
        return on_gpus
    if platforms != "cpu":
        logger.warning("The Ray cluster has no GPU now, so the replicas run on CPUs; %s", waiting)
    fewest_cpus = min((int(machine["CPU"]) for machine in machines if machine.get("CPU")), default=1)
    on_each_machine = -(-count // len(machines))
    threads = os.environ.get("SDJAX_NUM_THREADS") or str(max(1, fewest_cpus // on_each_machine))
    return 0, {"JAX_PLATFORMS": "cpu", "SDJAX_NUM_THREADS": threads}


class _Actor:
    """A `Link` to a Ray actor.

    A new actor replaces one that dies. Ray's own restart would bring it back empty, and answer calls from there.
    """

    waits_for_a_machine = True

    def __init__(self, ray: Any, remote: Any) -> None:
        if not ray.is_initialized():
            raise ConnectionError(_DISCONNECTED)
        self._ray = ray
        self._handle = remote.remote()
        self._is_closed = False
        self._closing = threading.RLock()

    def call(self, method: str, *arguments: Any) -> Future[Reply]:
        return self._submit(lambda: self._handle.answer.remote(method, *arguments))

    def pulse(self) -> Future[float]:
        return self._submit(lambda: self._handle.busy_seconds.options(concurrency_group="pulse").remote())

    def close(self) -> None:
        with self._closing:
            if not self._is_closed and self._ray.is_initialized():
                self._ray.kill(self._handle)
                wait([self.call("drop_staged")], _PATIENCE)  # This fails once the actor is gone.
            self._is_closed = True

    def _submit(self, remote_call: Callable[[], Any]) -> Future[Any]:
        """Makes the call, unless Ray is disconnected. After the user's `ray.shutdown()`, it would start a new Ray."""
        if self._ray.is_initialized():
            return remote_call().future()
        failed: Future[Any] = Future()
        failed.set_exception(ConnectionError(_DISCONNECTED))
        return failed
