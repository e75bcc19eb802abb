"""The few calls to NVIDIA's driver that JAX does not offer."""

import contextlib
import ctypes
import logging
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

# The driver takes memory outside JAX's pool for each new program's kernels and graphs, also in the middle of a request.
DRIVER_RESERVE = 768 * 2**20
CONTEXT_BYTES = 400 * 2**20  # An estimate assumes that the process's own context takes this much.

_RELEASE_THRESHOLD = 4  # CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
_RESERVED_MEM_CURRENT = 5  # CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
_PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP


class Memory(NamedTuple):
    free: int
    total: int
    pooled: int  # The pool behind the cuda_async allocator holds this much.

    @property
    def spare(self) -> int:
        """What JAX may still take."""
        return max(0, self.free - DRIVER_RESERVE)


def gpu_count() -> int:
    """Returns how many GPUs the driver sees, whatever JAX does."""
    count = ctypes.c_int()
    try:
        _call("cuInit", 0)
        _call("cuDeviceGetCount", ctypes.byref(count))
    except OSError:
        return 0
    return count.value


def memory(ordinal: int) -> Memory | None:
    """Returns the driver's figures for this GPU, or None without NVIDIA's driver."""
    free, total, pooled = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_uint64()
    try:
        with _default_pool(ordinal) as pool:
            _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
            _call("cuMemPoolGetAttribute", pool, _RESERVED_MEM_CURRENT, ctypes.byref(pooled))
    except OSError as error:
        logger.debug("No memory figures from the CUDA driver: %s", error)
        return None
    return Memory(free.value, total.value, pooled.value)


def keep_pool(ordinal: int) -> None:
    """Has the cuda_async allocator's pool shrink only when it is trimmed."""
    try:
        with _default_pool(ordinal) as pool:
            _call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(ctypes.c_uint64(2**64 - 1)))
    except OSError as error:
        logger.warning("Steps may be slow, since the driver may unmap their memory each time: %s", error)


def trim_pool(ordinal: int) -> None:
    """Returns the unused part of the cuda_async allocator's pool to the driver."""
    try:
        with _default_pool(ordinal) as pool:
            _call("cuCtxSynchronize")  # Frees are queued on streams.
            _call("cuMemPoolTrimTo", pool, ctypes.c_size_t(0))
    except OSError as error:
        logger.warning("Freed GPU memory could not be returned to the driver: %s", error)


def pinned_bytes(size: int, ordinal: int) -> Any:
    """Returns a buffer of the host that every GPU can read. It is freed with its last reference.

    JAX must be using the GPU `ordinal`, since the memory belongs to that one's context.
    """
    address = ctypes.c_void_p()
    with _in_context(ordinal):
        _call("cuMemHostAlloc", ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
    assert address.value
    buffer = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(buffer, _free_pinned, address, ordinal).atexit = False
    return buffer


def _free_pinned(address: ctypes.c_void_p, ordinal: int) -> None:
    with _in_context(ordinal):
        _call("cuCtxSynchronize")  # XLA lets go of an array as soon as the programs that read it are queued.
        _call("cuMemFreeHost", address)


@contextlib.contextmanager
def _default_pool(ordinal: int) -> Iterator[ctypes.c_void_p]:
    pool = ctypes.c_void_p()
    with _in_context(ordinal) as device:
        _call("cuDeviceGetDefaultMemPool", ctypes.byref(pool), device)
        yield pool


@contextlib.contextmanager
def _in_context(ordinal: int) -> Iterator[ctypes.c_int]:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    with contextlib.ExitStack() as undo:
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
        _call("cuCtxPushCurrent_v2", context)
        undo.callback(_call, "cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
        yield device


def _call(name: str, *arguments: Any) -> None:
    if status := ctypes.CDLL("libcuda.so.1")[name](*arguments):
        raise OSError(f"{name} returned CUDA error {status}")
