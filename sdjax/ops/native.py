"""Builds the C++ kernels for this CPU on first use, and registers them with XLA."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import logging
import math
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from sdjax._cache_dir import cache_dir

logger = logging.getLogger(__name__)

# The CPU features that each build needs, best first. Without its underscores, each is also a compiler flag.
_AVX512 = ("avx512f", "avx512vl", "avx512bw", "avx512dq", "avx2", "fma", "f16c")
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "avx512_bf16", "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": ("avx2", "fma", "f16c"),
    "portable": (),
}
_NEWEST = "avx512_bf16"  # which older compilers cannot build
_STORAGE_CODES = {"float32": 0, "bfloat16": 1, "float16": 2, "int8": 3, "float8_e4m3fn": 4}
_OPERATIONS = (
    *("linear", "attention", "experts", "advance", "score_nodes", "rotate_and_write", "low_rank"),
    *("norm", "add_and_norm", "gate", "softmax", "weighted_sum", "move_slots", "zeros"),
)
_BLOCK_OPERATIONS = ("block_linear", "block_experts", "block_rows")
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden", "-w")


def storage_code(dtype: np.dtype) -> np.int32:
    return np.int32(_STORAGE_CODES[dtype.name])


def kernel(
    operation: str,
    instruction_set: str,
    *results: tuple[int, ...] | jax.Array | jax.ShapeDtypeStruct,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """Returns a function of arrays, and of attributes by keyword, which returns one array or a tuple of several.

    A result is described by an array that it is like, or by its shape if it is float32. `aliases` maps the place of an
    argument that is updated in place to the place of its result.
    """
    types = [
        jax.ShapeDtypeStruct(result, np.float32)
        if isinstance(result, tuple)
        else jax.ShapeDtypeStruct(result.shape, result.dtype)
        for result in results
    ]
    name = f"sdjax_{operation}_{instruction_set}"
    if len(types) == 1:
        return jax.ffi.ffi_call(name, types[0], input_output_aliases=aliases)
    return jax.ffi.ffi_call(name, types, input_output_aliases=aliases)


def supported() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    features = set(_read("/proc/cpuinfo"))
    return [name for name, needs in INSTRUCTION_SETS.items() if features.issuperset(needs)]


def preferred() -> list[str]:
    """The builds to try in turn. The BF16 instructions have been measured to pay only on AMD's processors."""
    names = supported()
    if names[0] != _NEWEST:
        return names[:1]
    return names[:2] if "AuthenticAMD" in _read("/proc/cpuinfo") else names[1:2]


def thread_count() -> int:
    """SDJAX_NUM_THREADS, or the physical cores that this process may use."""
    if stated := os.environ.get("SDJAX_NUM_THREADS"):
        if not stated.isdecimal() or not 1 <= int(stated) <= 1024:
            raise ValueError(f"SDJAX_NUM_THREADS must be a whole number from 1 to 1024, not {stated!r}")
        return int(stated)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if (quota := _read("/sys/fs/cgroup/cpu.max")) and quota[0] != "max":
        limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


@functools.cache
def load(instruction_set: str) -> ctypes.CDLL | None:
    """Makes the targets `sdjax_<operation>_<instruction_set>` available, or says once why it cannot."""
    try:
        library = ctypes.CDLL(str(_build(instruction_set)))
    except (OSError, subprocess.CalledProcessError) as error:
        logger.log(
            logging.DEBUG if instruction_set == _NEWEST else logging.WARNING,
            "The %s CPU kernels could not be built, so sdjax runs on XLA's own operations, several times slower. "
            "Install g++ or clang++, or name a compiler in CXX. Cause: %s",
            instruction_set,
            error.stderr[-500:] if isinstance(error, subprocess.CalledProcessError) else error,
        )
        return None
    library.sdjax_start.restype = ctypes.c_void_p
    library.sdjax_start(thread_count())
    _register(library, _OPERATIONS, instruction_set)
    return library


@functools.cache
def load_block_kernels(instruction_set: str) -> None:
    """Adds the targets for quantised weights. VNNI changes no result, so they use it on any CPU that has it."""
    first = load(instruction_set)
    assert first
    has_vnni = instruction_set == "avx512" and "avx512_vnni" in _read("/proc/cpuinfo")
    try:
        library = ctypes.CDLL(str(_build(instruction_set, "block_kernels", ["-mavx512vnni"] if has_vnni else [])))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.stderr[-500:] if isinstance(error, subprocess.CalledProcessError) else error
        raise RuntimeError(
            "the CPU kernels for quantised weights could not be built; install g++ or clang++, "
            f'or pass kernels="reference", which is far slower. Cause: {cause}'
        ) from error
    library.sdjax_share_pool(ctypes.c_void_p(first.sdjax_start(thread_count())))
    _register(library, _BLOCK_OPERATIONS, instruction_set)


def _register(library: ctypes.CDLL, operations: Sequence[str], instruction_set: str) -> None:
    for name in (f"sdjax_{operation}" for operation in operations):
        jax.ffi.register_ffi_target(f"{name}_{instruction_set}", jax.ffi.pycapsule(library[name]), platform="cpu")


def transpose(instruction_set: str, source: np.ndarray, panels: np.ndarray) -> None:
    """From contiguous [16 n, units] into [n, units, 16], of which each panel is contiguous."""
    library = load(instruction_set)
    assert library and source.flags.c_contiguous and panels[:1].flags.c_contiguous and source.nbytes == panels.nbytes
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (source, panels))
    library.sdjax_transpose(*pointers, *map(ctypes.c_int64, (*panels.shape[:2], panels.itemsize, panels.strides[0])))


def _build(instruction_set: str, unit: str = "kernels", flags: Sequence[str] = ()) -> Path:
    here = Path(__file__).parent
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *flags]
    command += [f"-m{feature.replace('_', '')}" for feature in INSTRUCTION_SETS[instruction_set]]
    digest = hashlib.sha256(repr((command, jax.__version__, platform.machine(), platform.libc_ver())).encode())
    for source in (here / f"{unit}.cc", *sorted(here.glob("*.h"))):
        digest.update(source.read_bytes())
    name = f"{instruction_set}-{digest.hexdigest()[:16]}"
    command += ["-I", jax.ffi.include_dir(), str(here / f"{unit}.cc")]
    with contextlib.suppress(OSError):  # Storing the library meets the same error, and reports it.
        for library in cache_dir("kernels").glob(f"{name}-*.so"):
            if library.name == _name_for(name, library.read_bytes()):
                return library
    logger.info("Building the %s CPU %s, once", instruction_set, unit.replace("_", " "))
    scratch = Path(tempfile.mkdtemp(prefix="sdjax-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    built = scratch / f"{name}.so"
    subprocess.run([*command, "-o", str(built)], check=True, capture_output=True, text=True, errors="replace")
    try:
        return _store(name, built.read_bytes())
    except OSError as error:
        logger.warning("The CPU kernels cannot be kept between runs: %s", error)
        return built


def _store(name: str, contents: bytes) -> Path:
    library = cache_dir("kernels") / _name_for(name, contents)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        whole = Path(scratch) / library.name
        whole.write_bytes(contents)
        return whole.replace(library)


def _name_for(name: str, contents: bytes) -> str:
    """Loading a truncated library kills the process, so its name holds its checksum."""
    return f"{name}-{hashlib.sha256(contents).hexdigest()[:16]}.so"


def _read(path: str) -> list[str]:
    try:
        return Path(path).read_text().split()
    except OSError:
        return []
