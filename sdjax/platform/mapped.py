"""Arrays that lie in the host's memory, and that a GPU reads in place, over its bus.

Pinned memory has the same address on the host and on every GPU. DLPack presents it to JAX as the device's own. So a
program takes such an array like any other, with no transfer and no callback that would cut its CUDA graph.
"""

import ctypes
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from sdjax.platform import cuda, memory
from sdjax.platform.devices import is_nvidia

_DLPACK_CUDA = 2
_DLPACK_BFLOAT = 4


def can_map(device: jax.Device) -> bool:
    """Returns whether the device can read the host's memory."""
    return device.platform == "cpu" or is_nvidia(device)


def to_mapped(values: np.ndarray, sharding: Sharding) -> jax.Array:
    """Returns a copy in the host's memory, which all the devices of a replicated sharding share.

    It must never be donated.
    """
    devices: list[Any] = list(sharding.addressable_devices)
    if devices[0].platform == "cpu":
        return memory.to_device(memory.to_host(values), sharding)
    try:
        buffer = cuda.pinned_bytes(values.nbytes, devices[0].local_hardware_id)
    except OSError as error:
        raise ValueError(
            f"the host cannot pin {values.nbytes / 1e9:.3g} GB for an embedding that the GPU has no room for "
            f"({error}); free some of its memory, or state a max_model_len that fits without that"
        ) from error
    pinned = np.frombuffer(buffer, values.dtype).reshape(values.shape)
    pinned[...] = values
    views = [jax.dlpack.from_dlpack(_OnGpu(pinned, device.local_hardware_id)) for device in devices]
    return jax.make_array_from_single_device_arrays(values.shape, sharding, views)


class _DLTensor(ctypes.Structure):
    """The first fields of DLPack's description of a tensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _OnGpu:
    """Exports a pinned array as one of a GPU. NumPy's capsule keeps the memory until JAX has done with it."""

    def __init__(self, pinned: np.ndarray, ordinal: int) -> None:
        self._pinned = pinned
        self._ordinal = ordinal

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._ordinal

    def __dlpack__(self, **_: Any) -> Any:
        is_bfloat = self._pinned.dtype == jnp.bfloat16  # NumPy does not export that type.
        capsule = (self._pinned.view(np.uint16) if is_bfloat else self._pinned).__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        tensor = _DLTensor.from_address(address)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if is_bfloat:
            tensor.type_code = _DLPACK_BFLOAT
        return capsule
