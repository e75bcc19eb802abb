"""JAX's allocator of GPU memory. It is set up through the environment, which JAX reads once, when it starts."""

import functools
import importlib.util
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
_LEAST_SHARE = 0.001  # At 0, JAX would report no limit.
_ROUNDING = 2 * 2**20  # XLA rounds its pool up to a multiple of this.
_KIND = "XLA_PYTHON_CLIENT_ALLOCATOR"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_SHARE, _OLDER_SHARE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to start with both.
_PINNED_GB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"

_started_with: dict[str, str] = {}
_share_was_lowered = False  # Whether other programs left JAX less than the share that it would have had.


def start_jax(utilization: float, sleeps: bool, gpus: int = 1) -> None:
    """Starts JAX so that an engine can have this share of the first `gpus` GPUs. It does nothing if JAX has started."""
    global _share_was_lowered
    if has_started():
        return
    added = {name: value for name, value in _settings(utilization, sleeps).items() if name not in os.environ}
    if _has_own_pool(added) and not _user_has_set_share():
        spare = _spare_share(gpus)
        _share_was_lowered = spare < max(utilization, DEFAULT_SHARE)
        if _share_was_lowered:
            added[_SHARE] = str(spare)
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
    if not _user_has_set_share():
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


def _user_has_set_share() -> bool:
    return _SHARE in os.environ or _OLDER_SHARE in os.environ


def _has_own_pool(added: dict[str, str]) -> bool:
    """Returns whether JAX would start with its default allocator, whose pool may grow to the limit at once."""
    return (added.get(_KIND) or os.environ.get(_KIND)) not in ("cuda_async", "platform")


def _spare_share(gpus: int) -> float:
    """Returns the largest share that leaves the driver its reserve on each of the first `gpus` GPUs."""
    cards = filter(None, map(cuda.memory, _ordinals()[:gpus]))
    share = min(((card.spare - _ROUNDING) / card.total for card in cards), default=1)
    return max(_LEAST_SHARE, math.floor(1000 * share) / 1000)


def _may_use_cuda() -> bool:
    platforms = (jax.config.values["jax_platforms"] or "cuda").split(",")
    return ("cuda" in platforms or "gpu" in platforms) and importlib.util.find_spec("jax_plugins") is not None


def _ordinals() -> list[int]:
    """Returns the driver's numbers for the GPUs that JAX will use. If it will use none, the driver is left alone."""
    if not _may_use_cuda():
        return []
    present = range(cuda.gpu_count())
    visible = os.environ.get("JAX_CUDA_VISIBLE_DEVICES") or jax.config.values["jax_cuda_visible_devices"]
    return [ordinal for ordinal in present if visible == "all" or str(ordinal) in visible.split(",")]


def limit_name() -> str:
    """Returns what messages call JAX's limit on a GPU's memory."""
    if _share_was_lowered:
        return "the memory that was free when JAX started"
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
