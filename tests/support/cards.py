"""Compiles a Triton kernel for a card that is not there, as XLA does for users, and runs the PTX that comes out."""

import contextlib
import dataclasses
import functools
import importlib.util
import math
import re
import tempfile
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src import config as jax_config

from sdjax.ops.backend import Backend
from sdjax.ops.triton import interpreter
from sdjax.platform.gpu_specs import GPU_SPECS, aot_devices
from tests.support import ptx

needs_cuda_extra = pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs the cuda extra")

# conftest.py turns these off for all other programs.
_AS_FOR_USERS = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
_THUNK = r"{name}.*threads\D+(\d+),.*(?:shared_memory: |shmem_bytes=)(\d+)"  # jax 0.12 has the second wording.


class Kernel(NamedTuple):
    """What XLA makes of a launch."""

    ptx: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int


def compile_launch(launch, operands, card):
    """Returns the kernel for operands of these shapes and types."""
    spec, name = GPU_SPECS[card], launch.kernel.__name__
    place = jax.sharding.SingleDeviceSharding(aot_devices(spec)[0])
    arguments = [jax.ShapeDtypeStruct(operand.shape, operand.dtype, sharding=place) for operand in operands]
    program = jax.jit(functools.partial(launch.on_gpu, spec.arch.capability), donate_argnums=tuple(launch.aliases))
    # A program that came from JAX's cache would leave no files.
    with tempfile.TemporaryDirectory() as folder, jax_config.persistent_cache_min_compile_time_secs(math.inf):
        program.lower(*arguments).compile({"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"} | _AS_FOR_USERS)
        (text,) = [text for path in Path(folder).glob("*.ptx") if f".entry {name}" in (text := path.read_text())]
        thunks = next(Path(folder).glob("*thunk_sequence.txt")).read_text()
    threads, shared_bytes = re.search(_THUNK.format(name=name), thunks).groups()
    return Kernel(text, launch.grid, int(threads), int(shared_bytes))


def backend_like(card, cores=None):
    """Returns a backend that makes a CPU take this card's tiles. With fewer cores, its grids are smaller."""
    arch = GPU_SPECS[card].arch
    return Backend("cpu", "triton", arch=dataclasses.replace(arch, cores=cores or arch.cores), mimics_gpu=True)


@contextlib.contextmanager
def _instead_of_interpreting(call):
    with mock.patch.object(interpreter, "call", call):
        yield


@contextlib.contextmanager
def running_ptx(card, change=lambda name, text: text):
    """Makes the kernels that are traced for a CPU meanwhile run this card's PTX. Yields a list of their names.

    `change` may alter each kernel's text.
    """
    names = []

    def call(launch, *operands):
        kernel = compile_launch(launch, operands, card)
        names.append(launch.kernel.__name__)
        kernel = kernel._replace(ptx=change(names[-1], kernel.ptx))
        run = functools.partial(_run, kernel, launch)
        return jax.pure_callback(lambda *arrays: pool.apply(run, arrays), launch.results, *operands)

    # XLA's own threads take subnormal numbers for zero, and a card does not.
    with ThreadPool(1) as pool, _instead_of_interpreting(call):
        yield names


def _run(kernel, launch, *operands):
    inputs = [np.array(operand) for operand in operands]
    outputs = [interpreter._unset(result) for result in launch.results]
    for operand, result in launch.aliases.items():
        outputs[result] = inputs[operand]
    ptx.run(*kernel, [*inputs, *outputs], len(outputs))
    return tuple(outputs)


def launches_of(function, *arguments):
    """Traces a function whose backend is a CPU's, and returns each launch that it makes, with its operands."""
    launches = []

    def call(launch, *operands):
        launches.append((launch, operands))
        return tuple(jax.numpy.zeros(result.shape, result.dtype) for result in launch.results)

    with _instead_of_interpreting(call):
        jax.eval_shape(lambda *arguments: function(*arguments), *arguments)  # A new function is always traced.
    return launches
