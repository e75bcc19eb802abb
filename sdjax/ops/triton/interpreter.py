"""Runs a kernel's own source on NumPy arrays, through Triton's interpreter, so that a CPU can test it.

Triton's switch for that, TRITON_INTERPRET, holds for a whole process. Here it holds for one call, so one process can
both interpret a kernel and compile it.
"""

import contextlib
import dataclasses
import itertools
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton.runtime import JITFunction
from triton.runtime import interpreter as triton_interpreter

# The interpreter replaces the functions of `triton.language` while it runs, so nothing else may use them meanwhile.
LANGUAGE_LOCK = threading.Lock()

# Padding rows hold NaN on purpose.
warnings.filterwarnings("ignore", "All-NaN slice", RuntimeWarning, triton_interpreter.__name__)


def run(
    kernel: JITFunction,
    grid: tuple[int, int, int],
    structure: Any,
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    constants: Mapping[str, Any],
    *operands: Any,
) -> list[np.ndarray]:
    """Runs the kernel at each point of the grid, and returns its outputs.

    What the kernel leaves unwritten holds NaN, and a load or store outside its arrays is an IndexError.
    """
    inputs = [_widened(np.array(operand)) for operand in operands]
    outputs = [_widened(np.full(result.shape, np.nan, result.dtype)) for result in results]
    for operand, result in aliases.items():
        outputs[result] = inputs[operand]
    arguments = jax.tree.unflatten(structure, [_pointer(array) for array in (*inputs, *outputs)])

    builder = triton_interpreter.interpreter_builder
    with LANGUAGE_LOCK, _interpreting(kernel, [*inputs, *outputs]), np.errstate(all="ignore"):
        builder.set_grid_dim(*grid)
        for point in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*point)
            kernel(*arguments, **constants)
    return [output.astype(result.dtype) for output, result in zip(outputs, results, strict=True)]


def _widened(array: np.ndarray) -> np.ndarray:
    """Returns bfloat16 as float32, since the interpreter has no arithmetic for it."""
    return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array


def _pointer(array: np.ndarray) -> tl.tensor:
    kind = tl.pointer_type(getattr(tl, array.dtype.name))
    return tl.tensor(triton_interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


@contextlib.contextmanager
def _interpreting(kernel: JITFunction, arrays: Sequence[np.ndarray]) -> Iterator[None]:
    builder = triton_interpreter.interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store
    starts = np.array([array.ctypes.data for array in arrays], np.uint64)
    ends = starts + np.array([array.nbytes for array in arrays], np.uint64)

    def check(pointers: Any, mask: Any) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size and not ((starts <= addresses.min()) & (addresses.max() < ends)).any():
            raise IndexError(f"the kernel {kernel.__name__} reaches outside its arrays")

    def checked_load(pointers: Any, mask: Any, *rest: Any) -> Any:
        check(pointers, mask)
        return load(pointers, mask, *rest)

    def checked_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        check(pointers, mask)
        return store(pointers, value, mask, *rest)

    rewritten: dict[Any, Any] = {}

    def call(function: JITFunction, *arguments: Any, **keywords: Any) -> Any:
        if function.fn not in rewritten:
            rewritten[function.fn] = triton_interpreter.InterpretedFunction(function.fn).rewrite()
        return rewritten[function.fn](*arguments, **keywords)

    with contextlib.ExitStack() as undo:
        for function in (kernel, tl.sum):  # Triton's library reaches the language through another module.
            scope = triton_interpreter._patch_lang(function.fn)  # noqa: SLF001
            undo.callback(scope.restore)
        scope.set_attr(JITFunction, "__call__", call)
        # Outside Triton's debug mode, nothing reads the results of its slow checks for overflow.
        scope.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        scope.set_attr(builder, "create_masked_load", checked_load)
        scope.set_attr(builder, "create_masked_store", checked_store)
        scope.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())  # 3.6's fails on NumPy 2.5.
        yield
