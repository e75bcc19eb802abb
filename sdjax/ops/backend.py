"""Which implementation of the operations runs, and what follows from the platform."""

import dataclasses
import functools
import logging

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from sdjax.ops import native

logger = logging.getLogger(__name__)

KERNELS = ("auto", "reference", "pallas", *native.INSTRUCTION_SETS)
AXIS = "model"  # of a mesh
WHOLE, COLUMNS = PartitionSpec(), PartitionSpec(None, AXIS)


@dataclasses.dataclass(frozen=True)
class Backend:
    platform: str  # JAX's name for it: "cpu", "gpu"
    kernels: str  # "reference", "pallas" (interpreted on CPU), or a CPU instruction set
    mesh: Mesh | None = None  # over which a model's weights and cache are split

    @property
    def shards(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def unsharded(self) -> "Backend":
        return dataclasses.replace(self, mesh=None)

    def held_heads(self, kv_heads: int) -> int:
        """KV heads are repeated until each device has one."""
        return max(kv_heads, self.shards)

    def placement(self) -> Sharding:
        """For what is not split: whole on each device."""
        if self.mesh:
            return NamedSharding(self.mesh, WHOLE)
        return SingleDeviceSharding(default_device(), memory_kind="device")

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def is_native(self) -> bool:
        return self.kernels in native.INSTRUCTION_SETS

    def activation_dtype(self, dtype: np.dtype) -> np.dtype:
        """A CPU computes in float32 whatever it stores, so narrower activations would only add conversions."""
        return np.dtype(np.float32) if self.on_cpu else dtype

    def storage_dtype(self, dtype: np.dtype) -> np.dtype:
        """On CPU, XLA copies a whole 16-bit float array to update a part of it, but not the same bits as integers."""
        return np.dtype(np.uint16) if self.on_cpu and dtype.itemsize == 2 else dtype


def default_device() -> jax.Device:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined, unused-ignore]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def make_mesh(size: int) -> Mesh | None:
    """Of the default device and those after it."""
    first = default_device()
    devices = jax.local_devices(backend=first.platform)
    start = devices.index(first)
    if size > len(devices):
        raise ValueError(f"tensor_parallel_size={size} needs that many devices, but JAX sees {len(devices)}; lower it")
    chosen = np.array((devices[start:] + devices[:start])[:size])
    return Mesh(chosen, (AXIS,), axis_types=(AxisType.Auto,)) if size > 1 else None


def choose_backend(kernels: str = "auto") -> Backend:
    """Resolves the `kernels` option for JAX's default device. Only "auto" falls back to the reference."""
    if kernels not in KERNELS:
        raise ValueError(f"kernels must be one of {', '.join(KERNELS)}, not {kernels!r}")
    device = default_device()
    if kernels != "auto":
        if not _is_available(kernels, device):
            raise ValueError(f"kernels={kernels!r} cannot run on this machine ({device.platform}); use 'auto'")
        return Backend(device.platform, kernels)
    best = native.preferred() if device.platform == "cpu" else ["pallas"]
    return Backend(device.platform, next((name for name in best if _is_available(name, device)), "reference"))


def precision(dtype: np.dtype) -> jax.lax.Precision | None:
    """A GPU multiplies float32 as TF32 unless told otherwise."""
    return jax.lax.Precision.HIGHEST if dtype == np.float32 else None


@functools.cache
def _is_available(kernels: str, device: jax.Device) -> bool:
    if kernels == "reference":
        return True
    if kernels != "pallas":
        return device.platform == "cpu" and kernels in native.supported() and bool(native.load(kernels))
    try:
        from sdjax.ops import pallas_attention

        if device.platform != "cpu":
            pallas_attention.compile_probe()
    except Exception as error:  # an old card, or a jax without Triton: each fails in a way of its own
        logger.warning("The Pallas attention kernel is unavailable, so XLA's slower attention runs: %s", error)
        return False
    return True
