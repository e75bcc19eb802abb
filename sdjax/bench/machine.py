"""The limits that no engine can beat on this machine: how fast it streams weights, and how fast it multiplies."""

import dataclasses
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import archspec.cpu
import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ops.backend import Backend, choose_backend
from sdjax.ops.cpu import native
from sdjax.ops.linear import Matrix, make_matrix
from sdjax.ops.quant.block_matrix import make_concatenated
from sdjax.ops.quant.block_weights import Weight, each_array
from sdjax.platform.devices import default_device

_WIDTH = 4096


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str
    bytes_per_second: float
    flops: float

    def __str__(self) -> str:
        gigabytes, gigaflops = self.bytes_per_second / 1e9, self.flops / 1e9
        return f"{self.name}: streams {gigabytes:.1f} GB/s, multiplies at {gigaflops:.0f} GFLOP/s"


def measure_machine() -> Machine:
    """Measures each limit as the best of XLA's product and sdjax's own, on matrices too large for any cache."""
    best = choose_backend()
    dtype = jnp.dtype("float32" if best.on_cpu else "bfloat16")
    size, rows = (2**29, 96) if best.on_cpu else (2**31, 2048)
    noise = np.random.default_rng(0).normal(size=10_007).astype(dtype)
    part = np.resize(noise, (size // 4 // dtype.itemsize // _WIDTH, _WIDTH))
    multiply = jax.jit(lambda matrices, x: [matrix.apply(x) for matrix in matrices])
    stream, compute = [], []
    for backend in {best, best.reference}:
        matrices: list[Matrix] = [make_matrix([part.copy()], dtype, backend) for _ in range(4)]
        stream.append(size / _best_time(multiply, 8, matrices, jnp.asarray(part[:1])))
        compute.append(2 * rows * part.size / _best_time(multiply, 3, matrices[:1], jnp.asarray(part[:rows])))
        del matrices
    return Machine(machine_name(), max(stream), max(compute))


def product_seconds(
    weight: Weight, copies: int, dtype: np.dtype, backend: Backend, rows: Sequence[int]
) -> dict[int, float]:
    """Returns the time of one product for each count of rows. A pass goes over several copies of the weight."""
    matrices = [make_concatenated([each_array(np.array, weight)], dtype, backend) for _ in range(copies)]
    multiply = jax.jit(lambda matrices, x: [matrix.apply_unsummed(x, None, backend) for matrix in matrices])
    inputs = {count: jnp.ones((count, weight.shape[1]), backend.activation_dtype(dtype)) for count in rows}
    return {count: _best_time(multiply, 2, matrices, x) / copies for count, x in inputs.items()}


def _best_time(function: Callable[..., Any], tries: int, *args: Any) -> float:
    queued = 1 if default_device().platform == "cpu" else 10  # A GPU's launch time would show in a single call.
    times = []
    for _ in range(tries + 1):
        started = time.perf_counter()
        for _ in range(queued):
            result = function(*args)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - started) / queued)
    return min(times)


def machine_name() -> str:
    """Returns the GPU's name, or the CPU's with its threads and its best kernels."""
    backend = choose_backend()
    if not backend.on_cpu:
        return default_device().device_kind
    return f"{archspec.cpu.brand_string() or platform.machine()}, {native.thread_count()} threads, {backend.kernels}"
