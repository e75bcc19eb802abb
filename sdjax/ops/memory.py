"""Device memory: how much there is, moving arrays in and out of it, and giving it back."""

import ctypes
import functools
import logging
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
import psutil
from jax._src import xla_bridge  # the only way to ask whether JAX has started without starting it
from jax.sharding import Sharding, SingleDeviceSharding

from sdjax.ops import cuda
from sdjax.ops.backend import default_device

logger = logging.getLogger(__name__)

_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"


def host_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Aligned so that the CPU device adopts it without a copy, and with it the huge pages that NumPy asks for."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def to_device(array: np.ndarray | jax.Array, sharding: Sharding | None = None) -> jax.Array:
    """The result is committed to its device: a change from uncommitted to committed would compile programs again."""
    return jax.device_put(array, sharding or SingleDeviceSharding(default_device(), memory_kind="device"))


def to_host(array: jax.Array) -> np.ndarray | jax.Array:
    """A copy outside the device. From a GPU it is pinned, which brings it back several times faster."""
    if any(device.platform != "cpu" for device in array.devices()):
        return jax.device_put(array, array.sharding.with_memory_kind("pinned_host")).block_until_ready()
    copy = host_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def free(arrays: Iterable[jax.Array]) -> None:
    for array in arrays:
        if not array.is_deleted():
            array.delete()


def pool_budget(device: jax.Device, utilization: float, weight_bytes: int, working_bytes: int) -> int:
    """The bytes that KV pools may take, once the weights are loaded.

    The figure is rounded down: programs are compiled for one size of pool, and free memory differs with every start.
    """
    if device.platform == "cpu":
        return _leading_bits(_free_host_bytes() // 4, 2)
    stats = device.memory_stats() or {}
    in_use = stats.get("bytes_in_use", weight_bytes)
    driver = cuda.memory(device.local_hardware_id)
    limits = [stats["bytes_limit"] - in_use] if stats.get("bytes_limit") else []
    if driver:
        held = max(stats.get("pool_bytes") or 0, driver.pooled)  # JAX's allocator may hold more than it uses
        limits += [utilization * driver.total - weight_bytes, driver.free + max(0, held - in_use)]
    if not limits:
        raise ValueError(f"cannot tell how much memory {device} has; set kv_cache_memory_bytes")
    return _leading_bits(max(0, int(min(limits)) - working_bytes), 5)


def prefer_releasable_allocator() -> None:
    """Asks for the GPU allocator whose memory can go back to the driver. JAX reads this when it starts."""
    if _ALLOCATOR not in os.environ and not xla_bridge.backends_are_initialized():
        os.environ[_ALLOCATOR] = "cuda_async"
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def release(*devices: jax.Device) -> None:
    """Hands freed memory back to the driver, or on CPU to the operating system."""
    if devices[0].platform == "cpu":
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
    elif os.environ.get(_ALLOCATOR) == "cuda_async":
        for device in devices:
            cuda.trim_pool(device.local_hardware_id)
    elif os.environ.get(_ALLOCATOR) != "platform":
        _warn_memory_stays()


def peak_bytes(device: jax.Device) -> int:
    """The most memory used so far: of the device, or on CPU of the process."""
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@functools.cache
def _warn_memory_stays() -> None:
    logger.warning(
        "Freed GPU memory is available to JAX in this process, but not to other programs. To return it to the "
        "driver, create the LLM with enable_sleep_mode=True before JAX starts, or set %s=cuda_async.",
        _ALLOCATOR,
    )


def _leading_bits(value: int, count: int) -> int:
    shift = max(0, value.bit_length() - count)
    return value >> shift << shift


def _free_host_bytes() -> int:
    available = psutil.virtual_memory().available
    try:  # a container's limit does not show in the machine's figures
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return available
    return max(0, min(available, limit - psutil.Process().memory_info().rss))
