"""Which implementation of the operations runs, and what follows from the platform."""

import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from sdjax.ops.cpu import native
from sdjax.platform import control
from sdjax.platform.devices import default_device
from sdjax.platform.gpu_specs import GpuArch

logger = logging.getLogger(__name__)

KERNELS = ("auto", "reference", "triton", *native.INSTRUCTION_SETS)
AXIS = "model"  # of a mesh
WHOLE, COLUMNS = PartitionSpec(), PartitionSpec(None, AXIS)

# Kernels that a CPU interprets get a small card's shared memory, and few cores, since each of their programs is slow.
_INTERPRETED = GpuArch(capability=86, cores=4, shared_bytes=101_376)


@dataclasses.dataclass(frozen=True)
class Backend:
    platform: str  # JAX's name for it: "cpu", "gpu"
    kernels: str  # "reference", "triton" (interpreted on CPU), or a CPU instruction set
    mesh: Mesh | None = None  # over which a model's weights and cache are split
    arch: GpuArch | None = None  # what the Triton kernels are sized for
    mimics_gpu: bool = False  # a CPU that takes a GPU's branches and types, so that tests can run them

    @property
    def shards(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def unsharded(self) -> "Backend":
        return dataclasses.replace(self, mesh=None)

    @property
    def reference(self) -> "Backend":
        """With XLA's own operations in place of the kernels."""
        return dataclasses.replace(self, kernels="reference", arch=None)

    def on_each_device(self, function: Callable[..., Any], given: Any, returned: Any) -> Callable[..., Any]:
        """XLA cannot partition a kernel, so over a mesh each device calls it on its own part of the arguments."""
        if self.mesh is None:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=given, out_specs=returned, check_vma=False)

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
    def like_gpu(self) -> bool:
        return not self.on_cpu or self.mimics_gpu

    @property
    def is_native(self) -> bool:
        return self.kernels in native.INSTRUCTION_SETS

    @property
    def fixes_order(self) -> bool:
        """Whether every sum of a layer is in a CPU kernel, so that a token's result has the same bits in any batch."""
        return self.is_native and not self.mimics_gpu and self.mesh is None

    def activation_dtype(self, dtype: np.dtype) -> np.dtype:
        """A CPU computes in float32 whatever it stores, so narrower activations would only add conversions."""
        return dtype if self.like_gpu else np.dtype(np.float32)

    def storage_dtype(self, dtype: np.dtype) -> np.dtype:
        """On CPU, XLA copies a whole 16-bit float array to update a part of it, but not the same bits as integers.

        float8 is held as its bits everywhere, since older cards have no such type.
        """
        if dtype == jnp.float8_e4m3fn:
            return np.dtype(np.uint8)
        return np.dtype(np.uint16) if self.on_cpu and dtype.itemsize == 2 else dtype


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
    """Resolves the `kernels` option for JAX's default device."""
    if kernels not in KERNELS:
        raise ValueError(f"kernels must be one of {', '.join(KERNELS)}, not {kernels!r}")
    device = default_device()
    reference = Backend(device.platform, "reference", mimics_gpu=control.gpu_branches.value)
    if kernels == "reference":
        return reference
    if kernels == "triton" or (kernels == "auto" and not reference.on_cpu):
        arch = _arch_for_triton(device)
        return dataclasses.replace(reference, kernels="triton", arch=arch) if arch else reference
    for name in native.preferred() if kernels == "auto" else [kernels]:
        if reference.on_cpu and _is_built(name):
            return dataclasses.replace(reference, kernels=name)
    if kernels != "auto":
        raise ValueError(f"kernels={kernels!r} cannot run on this machine ({device.platform}); use 'auto'")
    return reference


def precision(dtype: np.dtype) -> jax.lax.Precision | None:
    """A GPU multiplies float32 as TF32 unless told otherwise."""
    return jax.lax.Precision.HIGHEST if dtype == np.float32 else None


@functools.cache
def _is_built(instruction_set: str) -> bool:
    return instruction_set in native.supported() and bool(native.load(instruction_set))


@functools.cache
def _arch_for_triton(device: jax.Device) -> GpuArch | None:
    """None if the Triton kernels are out of the question. Whether they work is checked for each model."""
    try:
        importlib.import_module("sdjax.ops.triton.launch")
        return _INTERPRETED if device.platform == "cpu" else GpuArch.of(device)
    except (ImportError, AttributeError, ValueError) as error:  # The last two come from devices that are not NVIDIA's.
        logger.warning(
            "The Triton kernels need an NVIDIA GPU and `pip install 'sdjax[cuda]'`, so XLA's slower reference runs: %s",
            error,
        )
        return None
