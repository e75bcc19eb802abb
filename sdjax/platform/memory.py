"""Device memory: how much there is, moving arrays in and out of it, and giving it back."""

import contextlib
import ctypes
import logging
import math
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding, SingleDeviceSharding

from sdjax.platform import allocator, claims, cuda, host_limits
from sdjax.platform.devices import default_device, is_nvidia

logger = logging.getLogger(__name__)

FREE_MEMORY = "the memory that other programs and the driver leave free"
_FREEING_SECONDS = 0.5  # If it takes longer, another thread has allocated meanwhile.


class Room(NamedTuple):
    """The memory that an engine's weights leave it, on each of its devices."""

    bytes: int
    limit: str  # This names what sets that figure.
    at_most: int  # There is this much if gpu_memory_utilization is ignored.

    def less(self, used: int) -> "Room":
        return Room(self.bytes - used, self.limit, self.at_most - used)


def host_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an empty array that the CPU device adopts without a copy, and with it NumPy's huge pages."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def to_device(array: np.ndarray | jax.Array, sharding: Sharding | None = None) -> jax.Array:
    """Returns the array committed to its device.

    A change from uncommitted to committed would compile programs again.
    """
    return jax.device_put(array, sharding or SingleDeviceSharding(default_device(), memory_kind="device"))


def pinned(array: jax.Array) -> jax.Array | None:
    """Returns a copy in pinned host memory, from which a GPU reads several times faster.

    Returns None if there is no more.
    """
    try:
        return jax.device_put(array, array.sharding.with_memory_kind("pinned_host")).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # XLA's cap on it was fixed when JAX started.
        logger.debug("An array could not be pinned: %s", error)
        return None


def to_host(array: np.ndarray | jax.Array) -> np.ndarray:
    """Returns a writable copy on the host."""
    copy = host_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def free(arrays: Iterable[jax.Array]) -> None:
    for array in arrays:
        if not array.is_deleted():
            array.delete()


@contextlib.contextmanager
def awaiting_free(arrays: Iterable[jax.Array]) -> Iterator[None]:
    """Waits, after a block that deletes these arrays, until their devices have the memory back.

    XLA lets go of a copy's source on a thread of its own, shortly after the copy is ready. `release` would miss it.
    """
    goals: dict[jax.Device, int] = {}
    for array in arrays:
        shard_bytes = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for device in filter(is_nvidia, array.sharding.device_set):
            goals[device] = goals.get(device, _bytes_in_use(device)) - shard_bytes
    yield
    deadline = time.monotonic() + _FREEING_SECONDS
    for device, goal in goals.items():
        while _bytes_in_use(device) > max(0, goal) and time.monotonic() < deadline:
            time.sleep(0.001)


def _bytes_in_use(device: jax.Device) -> int:
    return (device.memory_stats() or {}).get("bytes_in_use", 0)


def room(devices: Collection[jax.Device], utilization: float, weight_bytes: int) -> Room | None:
    """Returns the room of the device that has the least once the weights are loaded, or None if one does not tell."""
    if all(device.platform == "cpu" for device in devices):
        return _host_room(len(devices))
    rooms = [_gpu_room(device, utilization, weight_bytes) for device in devices]
    return min(filter(None, rooms)) if all(rooms) else None


def room_on_idle_card(card_bytes: int, utilization: float) -> Room:
    """Returns what `room` would find on a card that no other program uses, before any weights are loaded."""
    spare = cuda.Memory(free=card_bytes - cuda.CONTEXT_BYTES, total=card_bytes, pooled=0).spare
    at_most = min(spare, int(max(utilization, allocator.DEFAULT_SHARE) * card_bytes))
    share = int(utilization * card_bytes)
    if share > spare:
        return Room(spare, FREE_MEMORY, at_most)
    return Room(share, f"gpu_memory_utilization={utilization}", at_most)


def steady(budget: int) -> int:
    """Rounds a budget down, since programs are compiled for one size of pool, and free memory differs at each start."""
    return _leading_bits(max(0, budget), 5)


def at_driver(device: jax.Device) -> cuda.Memory | None:
    """Returns the driver's own figures for an NVIDIA GPU, and None for any other device."""
    return cuda.memory(device.local_hardware_id) if is_nvidia(device) else None


def warn_if_driver_is_short(devices: Collection[jax.Device]) -> None:
    """Logs a line if most of the driver's reserve is gone, as when JAX was started with too large a share."""
    free = min((driver.free for driver in map(at_driver, devices) if driver), default=math.inf)
    if free < cuda.DRIVER_RESERVE / 3:
        logger.warning(
            "Only %d MiB of the GPU are left for its driver, so a new program may fail to load. "
            "Free some memory, or start JAX with a lower XLA_CLIENT_MEM_FRACTION.",
            free / 2**20,
        )


def _gpu_room(device: jax.Device, utilization: float, weight_bytes: int) -> Room | None:
    stats, driver = device.memory_stats() or {}, at_driver(device)
    in_use = stats.get("bytes_in_use", weight_bytes)
    limits = {}
    if stats.get("bytes_limit"):
        limits[allocator.limit_name()] = stats["bytes_limit"] - in_use
    if driver:
        held = max(stats.get("pool_bytes") or 0, driver.pooled)  # JAX's allocator may hold more than it uses.
        limits[FREE_MEMORY] = driver.spare + max(0, held - in_use)
    if not limits:
        return None
    limit = min(limits, key=limits.__getitem__)
    share = int(utilization * driver.total) - weight_bytes if driver else math.inf
    # JAX's limit is usually the same share of the card, give or take its rounding and a few small arrays.
    if driver and share <= limits[limit] + 0.005 * driver.total:
        return Room(int(min(share, limits[limit])), f"gpu_memory_utilization={utilization}", limits[limit])
    return Room(limits[limit], limit, limits[limit])


def release(*devices: jax.Device) -> None:
    """Hands freed memory back to the driver, or on CPU to the operating system."""
    if is_nvidia(devices[0]):
        allocator.release(*devices)
    elif sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def peak_bytes(device: jax.Device) -> int:
    """Returns the most memory used so far: by the device, or on CPU by the process."""
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _leading_bits(value: int, count: int) -> int:
    shift = max(0, value.bit_length() - count)
    return value >> shift << shift


def _host_room(devices: int) -> Room:
    """Returns each CPU device's room.

    Other engines' pools count though they are still empty, and up to three engines are sized as if each were alone.
    """
    size = min(host_limits.free_bytes() // 4, host_limits.free_bytes(claims.promised()) // 2)
    share = _leading_bits(size, 2) // devices  # Host devices share one memory.
    return Room(share, "a quarter of the free memory", share)


def bytes_of(tree: Any) -> int:
    """Returns the bytes of a pytree of arrays, which may be abstract."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
