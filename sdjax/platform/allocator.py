"""JAX's allocator of GPU memory. It is set up through the environment, which JAX reads once, when it starts."""

import functools
import logging
import math
import os

import jax
import psutil
from jax._src import xla_bridge  # Only it can tell whether JAX has started, without starting it.

from sdjax.platform import cuda
from sdjax.platform.devices import is_nvidia

logger = logging.getLogger(__name__)

DEFAULT_SHARE = 0.75  # This is JAX's own limit, as a share of each GPU.
_KIND = "XLA_PYTHON_CLIENT_ALLOCATOR"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_SHARE, _OLDER_SHARE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to start with both.
_PINNED_GB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"

_started_with: dict[str, str] = {}


def start_jax(utilization: float, sleeps: bool) -> None:
    """Starts JAX so that an engine can have this share of each GPU. It does nothing if JAX has started."""
    if has_started():
        return
    added = {name: value for name, value in _settings(utilization, sleeps).items() if name not in os.environ}
    os.environ.update(added)
    try:
        jax.devices()
    finally:
        # A child process would take them for the user's own settings.
        for name in added:
            del os.environ[name]
    _started_with.update(added)


def _settings(utilization: float, sleeps: bool) -> dict[str, str]:
    settings = {}
    if _SHARE not in os.environ and _OLDER_SHARE not in os.environ:
        if utilization > DEFAULT_SHARE:
            settings[_SHARE] = str(utilization)
        elif utilization < DEFAULT_SHARE:
            # A lower limit would also bind a trainer in this process, so JAX takes memory only as it is needed.
            settings[_PREALLOCATE] = "false"
    if sleeps:
        # Sleeping weights lie in pinned host memory, of which XLA would take no more than 64 GB.
        settings[_PINNED_GB] = str(max(64, math.ceil(psutil.virtual_memory().total / 2**30)))
    if sleeps and _KIND not in os.environ:
        settings[_KIND] = "cuda_async"  # Its memory can go back to the driver.
        settings[_PREALLOCATE] = "false"
    return settings


def limit_name() -> str:
    """Returns what messages call JAX's limit on a GPU's memory."""
    variable = _OLDER_SHARE if _OLDER_SHARE in os.environ else _SHARE
    return f"JAX's own limit (set {variable} before JAX starts)"


def _kind() -> str | None:
    return _started_with.get(_KIND) or os.environ.get(_KIND)


def has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def keep_freed_memory(*devices: jax.Device) -> None:
    """Has the driver keep freed memory in its pool.

    Without preallocation, cuda_async would let the driver unmap a step's temporaries at every synchronisation.
    """
    if _kind() == "cuda_async":
        for device in filter(is_nvidia, devices):
            cuda.keep_pool(device.local_hardware_id)


def release(*devices: jax.Device) -> None:
    """Hands freed memory back to the driver."""
    if _kind() == "cuda_async":
        for device in devices:
            cuda.trim_pool(device.local_hardware_id)
    elif _kind() != "platform":
        _warn_memory_stays()


@functools.cache
def _warn_memory_stays() -> None:
    logger.warning(
        "Freed GPU memory is available to JAX in this process, but not to other programs. To return it to the "
        "driver, create the LLM with enable_sleep_mode=True before JAX starts, or set %s=cuda_async.",
        _KIND,
    )
