"""Chooses a model's `Backend`. This is the only file that knows which tables of kernels there are."""

import dataclasses
import functools
import importlib
import logging
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from sdjax.ops import convolution, cut_off, experts, matches, scores  # noqa: F401 (They fill `OPERATIONS` too.)
from sdjax.ops.cpu import native
from sdjax.ops.cpu.table import CPU_TABLES
from sdjax.ops.dispatch import AXIS, OPERATIONS, TABLES, WHOLE, Backend, KernelTable
from sdjax.ops.triton.table import TRITON
from sdjax.platform import control
from sdjax.platform.devices import default_device, is_nvidia
from sdjax.platform.gpu_specs import GpuArch

__all__ = ["AXIS", "WHOLE", "Backend", "KernelTable", "aot_backend", "choose_backend", "make_mesh", "register_kernels"]

logger = logging.getLogger(__name__)

GPU_KERNELS = TRITON.name  # A CPU can interpret them.
# Kernels that a CPU interprets get a small card's shared memory, and few cores, since each of their programs is slow.
_INTERPRETED = GpuArch(capability=86, cores=4, shared_bytes=101_376, flops_per_byte=76)


def register_kernels(table: KernelTable) -> None:
    """Makes a table a value of the `kernels` option, in this process. `KernelTable` has an example."""
    if table.name in ("auto", *TABLES):
        raise ValueError(f"there are kernels named {table.name!r} already; choose another name")
    if unknown := table.operations.keys() - OPERATIONS:
        raise ValueError(f"{min(unknown)!r} is no operation; the operations are {', '.join(sorted(OPERATIONS))}")
    TABLES[table.name] = table


for _table in (TRITON, *CPU_TABLES):
    register_kernels(_table)


def choose_backend(kernels: str = "auto") -> Backend:
    """Resolves the `kernels` option for JAX's default device.

    "auto" is the best build on a CPU, Triton on an NVIDIA GPU, and the reference on any other platform.
    A GPU before Ampere gets the reference in place of Triton, which `choose_dtype` logs as a model loads.
    """
    if kernels not in ("auto", *TABLES):
        raise ValueError(f"kernels must be one of auto, {', '.join(TABLES)}, not {kernels!r}")
    device = default_device()
    is_old = _is_before_ampere(device)
    reference = Backend(device.platform, "reference", mimics_gpu=control.gpu_branches.value, before_ampere=is_old)
    if kernels == "auto" and reference.on_cpu:
        kernels = next(filter(_is_built, native.preferred()), "reference")
    elif kernels == "auto":
        kernels = TRITON.name if is_nvidia(device) else "reference"
    elif kernels in native.INSTRUCTION_SETS and not (reference.on_cpu and _is_built(kernels)):
        raise ValueError(f"kernels={kernels!r} cannot run on this machine ({device.platform}); use 'auto'")
    if kernels != TRITON.name:
        return dataclasses.replace(reference, kernels=kernels)
    arch = None if is_old else _arch_for_triton(device)
    return dataclasses.replace(reference, kernels=kernels, arch=arch) if arch else reference


def aot_backend(kernels: str, arch: GpuArch, mesh: Any = None, compiles: bool = False) -> Backend:
    """Resolves the `kernels` option for an NVIDIA GPU that is not there. Only one that `compiles` needs Triton."""
    names = ["auto", *(name for name in TABLES if name not in native.INSTRUCTION_SETS)]
    if kernels not in names:
        raise ValueError(f"on a GPU, kernels must be one of {', '.join(names)}, not {kernels!r}")
    kernels = TRITON.name if kernels == "auto" else kernels
    if arch.before_ampere:
        return Backend("gpu", "reference" if kernels == TRITON.name else kernels, mesh, before_ampere=True)
    backend = Backend("gpu", kernels, mesh, arch)
    if compiles and backend.table is TRITON and not _arch_for_triton(default_device()):
        raise ValueError("compiling for a card needs Triton: `pip install 'sdjax[cuda]'`")
    return backend


def make_mesh(size: int) -> Mesh | None:
    """Returns a mesh of the default device and those after it, or None for a single device."""
    first = default_device()
    devices = jax.local_devices(backend=first.platform)
    start = devices.index(first)
    if size > len(devices):
        raise ValueError(f"tensor_parallel_size={size} needs that many devices, but JAX sees {len(devices)}; lower it")
    chosen = np.array((devices[start:] + devices[:start])[:size])
    return Mesh(chosen, (AXIS,), axis_types=(AxisType.Auto,)) if size > 1 else None


@functools.cache
def _is_built(instruction_set: str) -> bool:
    return instruction_set in native.supported() and bool(native.load(instruction_set))


def _is_before_ampere(device: jax.Device) -> bool:
    try:
        return is_nvidia(device) and GpuArch.of(device).before_ampere
    except (AttributeError, ValueError):  # The plugin cannot describe the GPU.
        return False


@functools.cache
def _arch_for_triton(device: jax.Device) -> GpuArch | None:
    """Returns what to size the Triton kernels for, or None if they cannot run. Each model checks that they work."""
    if device.platform != "cpu" and not is_nvidia(device):
        logger.warning("The Triton kernels do not run on %s, so XLA's reference does", device.device_kind)
        return None
    try:
        importlib.import_module("sdjax.ops.triton.launch")
        return _INTERPRETED if device.platform == "cpu" else GpuArch.of(device)
    except (ImportError, AttributeError, ValueError) as error:  # With the last two, the plugin cannot describe the GPU.
        logger.warning("The Triton kernels need `pip install 'sdjax[cuda]'`, so the slower reference runs: %s", error)
        return None
