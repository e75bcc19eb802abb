"""Runs the kernels that are built for Arm under qemu, as the targets of this machine's XLA. `make arm` builds them."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import jax
import pytest

from sdjax.ops.backend import choose_backend
from sdjax.ops.cpu import native
from sdjax.ops.dispatch import TABLES

BUILD = Path(__file__).parents[3] / "build/arm"
# Each build runs on a processor that has no more than it needs, so any other instruction ends the runner.
# "neon_portable" is Arm's "portable", which needs another name beside this machine's own.
PROCESSORS = {"neon_bf16": "max,sve=off", "neon_dot": "neoverse-n1", "neon_portable": "cortex-a72"}

_runners = {}  # Each ends when its input closes, with this process.


def backend(build, log=None):
    """Returns a backend whose kernels are that build's, on two threads.

    With a path as `log`, they run on one thread, and that file gains a line for each instruction.
    """
    if jax.default_backend() != "cpu" or not (shutil.which("qemu-aarch64") and (BUILD / "runner").exists()):
        pytest.skip("the kernels for Arm need `make arm` and qemu-aarch64")
    name = f"{build}_logged" if log else build
    if name not in _runners:
        _runners[name] = _start(build, name, log)
        TABLES.setdefault(name, dataclasses.replace(TABLES["portable"], name=name))
    return dataclasses.replace(choose_backend("reference"), kernels=name)


@contextlib.contextmanager
def as_if_native(build):
    """Lets an engine take the build as its option `kernels`."""
    backend(build)
    with mock.patch("sdjax.ops.backend._is_built", return_value=True):
        yield


def _start(build, name, log):
    native._check_sources(BUILD / "kernels")
    suffix = build.replace("neon_portable", "portable")
    libraries = [BUILD / f"kernels/{unit}_{suffix}.so" for unit in ("kernels", "block_kernels")]
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", PROCESSORS[build]]
    environment = dict(os.environ)
    if log:
        qemu += ["-d", "nochain,exec", "-D", log]
        environment |= {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}  # qemu 8.1 renamed it.
    command = [*qemu, BUILD / "runner", "1" if log else "2", *libraries]
    runner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    relay = _relay()
    wire = ctypes.c_void_p(relay.open_wire(os.dup(runner.stdout.fileno()), os.dup(runner.stdin.fileno())))
    for operation in (*native._OPERATIONS, *native._BLOCK_OPERATIONS):
        handler = relay.new_handler(f"sdjax_{operation}".encode(), wire)
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler))
        jax.ffi.register_ffi_target(f"sdjax_{operation}_{name}", capsule, platform="cpu")
    return runner


@functools.cache
def _relay():
    """Loads the relay. From then on, this machine's own build lays out the weights for the emulated ones."""
    load, load_block_kernels = native.load, native.load_block_kernels

    @functools.wraps(load.__wrapped__)
    def load_own(name):
        return load("portable" if name in _runners else name)

    native.load = load_own
    native.load_block_kernels = lambda name: None if name in _runners else load_block_kernels(name)

    relay = ctypes.CDLL(str(BUILD / "relay.so"))
    relay.open_wire.restype = relay.new_handler.restype = ctypes.c_void_p
    return relay
