"""Loads the C++ kernels that were built at installation, and registers them with XLA."""

import ctypes
import functools
import hashlib
import importlib.util
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sdjax.platform import host_limits, processor

logger = logging.getLogger(__name__)

# The CPU features that each build needs, best first. CMakeLists.txt has the flags that match.
_AVX512 = ("avx512f", "avx512vl", "avx512bw", "avx512dq", "avx2", "fma", "f16c")
INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "avx512_bf16", "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": ("avx2", "fma", "f16c"),
    "neon_bf16": ("asimddp", "i8mm", "bf16"),
    "neon_dot": ("asimddp",),
    "portable": (),
}
_STORAGE_CODES = {"float32": 0, "bfloat16": 1, "float16": 2, "int8": 3, "float8_e4m3fn": 4, "float8_e8m0fnu": 5}
_OPERATIONS = (
    *("linear", "attention", "experts", "advance", "score_nodes", "rotate_and_write", "low_rank"),
    *("norm", "add_and_norm", "gate", "clamped_swiglu", "softmax", "weighted_sum", "move_slots", "zeros"),
    *("top_k", "sum_of_exponentials", "cut_off", "best_matches"),
)
_BLOCK_OPERATIONS = ("block_linear", "block_experts", "block_rows")
_SOURCES = Path(__file__).with_name("csrc")

NOT_INSTALLED = (
    "sdjax was installed without its CPU kernels, so it runs on XLA's own operations, several times slower. "
    "Install g++ or clang++ and then sdjax again (`pip install --force-reinstall --no-deps --no-cache-dir`), "
    "or install a wheel that has them."
)


def storage_code(dtype: np.dtype) -> np.int32:
    """Returns the number by which the kernels know this type."""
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
    arrays = [jax.ShapeDtypeStruct(result, np.float32) if isinstance(result, tuple) else result for result in results]
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    returned: Any = types[0] if len(types) == 1 else types
    target = f"sdjax_{operation}_{instruction_set}"
    return jax.ffi.ffi_call(target, returned, input_output_aliases=aliases, vmap_method="sequential")


def supported() -> list[str]:
    """Returns the instruction sets that this CPU can run, best first."""
    return [name for name, needs in INSTRUCTION_SETS.items() if processor.detect().features.issuperset(needs)]


def preferred() -> list[str]:
    """Returns the builds to try in turn. AVX-512 BF16 has been measured to pay only on AMD's CPUs."""
    is_amd = processor.detect().vendor == "AuthenticAMD"
    return [name for name in supported() if is_amd or name != "avx512_bf16"]


def installed() -> list[str]:
    """Returns the instruction sets that this installation has kernels for, best first."""
    return [name for name in INSTRUCTION_SETS if _library("kernels", name)]


def thread_count() -> int:
    """Returns SDJAX_NUM_THREADS, or else the number of physical cores that this process may use."""
    if stated := os.environ.get("SDJAX_NUM_THREADS"):
        if not stated.isdecimal() or not 1 <= int(stated) <= 1024:
            raise ValueError(f"SDJAX_NUM_THREADS must be a whole number from 1 to 1024, not {stated!r}")
        return int(stated)
    return host_limits.cores()


@functools.cache
def load(instruction_set: str) -> ctypes.CDLL | None:
    """Makes the targets `sdjax_<operation>_<instruction_set>` available, or returns None if it cannot."""
    path = _library("kernels", instruction_set)
    if path is None:
        if instruction_set == "portable":  # It is tried last, and any compiler builds it.
            logger.warning(NOT_INSTALLED)
        return None
    _check_sources(path.parent)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        logger.warning("The %s CPU kernels cannot be loaded, so slower ones run: %s", instruction_set, error)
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
    path = _library("block_kernels", instruction_set)
    if instruction_set.startswith("avx512") and "avx512_vnni" in processor.detect().features:
        path = _library("block_kernels", "avx512_vnni") or path
    if path is None:
        raise RuntimeError(f"the {instruction_set} CPU kernels for quantised weights are missing; install sdjax again")
    library = ctypes.CDLL(str(path))
    library.sdjax_share_pool(ctypes.c_void_p(first.sdjax_start(thread_count())))
    _register(library, _BLOCK_OPERATIONS, instruction_set)


def _register(library: ctypes.CDLL, operations: Sequence[str], instruction_set: str) -> None:
    for name in (f"sdjax_{operation}" for operation in operations):
        jax.ffi.register_ffi_target(f"{name}_{instruction_set}", jax.ffi.pycapsule(library[name]), platform="cpu")


def transpose(instruction_set: str, source: np.ndarray, panels: np.ndarray) -> None:
    """Copies contiguous [16 n, units] into [n, units, 16], of which each panel is contiguous."""
    library = load(instruction_set)
    assert library and source.flags.c_contiguous and panels[:1].flags.c_contiguous and source.nbytes == panels.nbytes
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (source, panels))
    library.sdjax_transpose(*pointers, *map(ctypes.c_int64, (*panels.shape[:2], panels.itemsize, panels.strides[0])))


def _folder() -> Path | None:
    """Returns the libraries' folder. It lies outside the package, so that a checkout finds it as a wheel does."""
    spec = importlib.util.find_spec("sdjax_kernels")
    return Path(next(iter(spec.submodule_search_locations))) if spec and spec.submodule_search_locations else None


def _library(unit: str, instruction_set: str) -> Path | None:
    folder = _folder()
    path = folder and folder / f"{unit}_{instruction_set}.so"
    return path if path and path.is_file() else None


def _check_sources(folder: Path) -> None:
    """Refuses libraries that were built from other sources than those beside this file, as after a `git pull`."""
    for line in (folder / "sources.sha256").read_text().splitlines():
        digest, name = line.split(maxsplit=1)
        source = _SOURCES / name
        if not source.is_file() or hashlib.sha256(source.read_bytes()).hexdigest() != digest:
            raise RuntimeError(
                f"{source} has changed since the CPU kernels were built; run `make install`, or install sdjax again"
            )
