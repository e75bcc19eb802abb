"""JAX's allocator of GPU memory. It is set up through the environment, which JAX reads once, when it starts."""

import functools
import logging
import math
import os

import jax
import psutil
from jax._src import xla_bridge  # the only way to ask whether JAX has started without starting it

from sdjax.ops import cuda

logger = logging.getLogger(__name__)

LIMIT = "JAX's own limit (set XLA_CLIENT_MEM_FRACTION before JAX starts)"
_KIND = "XLA_PYTHON_CLIENT_ALLOCATOR"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses to start with both.
_JAX_FRACTION = 0.75
_PINNED_GB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


def allow_share(utilization: float) -> None:
    """Lets an engine have this share of each GPU. What the user has set stays, and once JAX has started all does."""
    if has_started():
        return
    if not any(name in os.environ for name in _FRACTIONS):
        if utilization > _JAX_FRACTION:
            os.environ[_FRACTIONS[0]] = str(utilization)
        elif utilization < _JAX_FRACTION:
            # A lower limit would also bind a trainer in this process, so JAX takes memory only as it is needed.
            os.environ.setdefault(_PREALLOCATE, "false")


def prepare_for_sleep() -> None:
    if has_started():
        return
    # Sleeping weights lie in pinned host memory, of which XLA would take no more than 64 GB.
    os.environ.setdefault(_PINNED_GB, str(max(64, math.ceil(psutil.virtual_memory().total / 2**30))))
    if _KIND not in os.environ:
        os.environ[_KIND] = "cuda_async"  # Its memory can go back to the driver.
        os.environ.setdefault(_PREALLOCATE, "false")


def has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def keep_freed_memory(*devices: jax.Device) -> None:
    """Without preallocation, cuda_async would let the driver unmap a step's temporaries at every synchronisation."""
    if os.environ.get(_KIND) == "cuda_async":
        for device in devices:
            if device.platform != "cpu":
                cuda.keep_pool(device.local_hardware_id)


def release(*devices: jax.Device) -> None:
    """Hands freed memory back to the driver."""
    if os.environ.get(_KIND) == "cuda_async":
        for device in devices:
            cuda.trim_pool(device.local_hardware_id)
    elif os.environ.get(_KIND) != "platform":
        _warn_memory_stays()


@functools.cache
def _warn_memory_stays() -> None:
    logger.warning(
        "Freed GPU memory is available to JAX in this process, but not to other programs. To return it to the "
        "driver, create the LLM with enable_sleep_mode=True before JAX starts, or set %s=cuda_async.",
        _KIND,
    )
