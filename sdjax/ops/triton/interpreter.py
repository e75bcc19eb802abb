"""Runs a kernel's own source on NumPy arrays, through Triton's interpreter, so that a CPU can test it.

Triton's switch for that, TRITON_INTERPRET, holds for a whole process. Here it holds for one call, so one process can
both interpret a kernel and compile it.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton.runtime import JITFunction
from triton.runtime import interpreter as triton_interpreter

if TYPE_CHECKING:
    from sdjax.ops.triton.launch import Launch

_NO_CARD = 0  # With this as its `CAPABILITY` a kernel uses no assembly, which the interpreter cannot run.
# The interpreter replaces the functions of `triton.language` while it runs, so nothing else may use them meanwhile.
LANGUAGE_LOCK = threading.Lock()

# Padding rows hold NaN on purpose.
warnings.filterwarnings("ignore", "All-NaN slice", RuntimeWarning, triton_interpreter.__name__)


def call(launch: "Launch", *operands: Any) -> Any:
    """Adds the launch to the program that is being traced, as a call of Python, and returns its results."""
    return jax.pure_callback(functools.partial(_run, launch), launch.results, *operands)


def _run(launch: "Launch", *operands: Any) -> tuple[np.ndarray, ...]:
    """Runs the kernel at each point of the grid, and returns its outputs.

    What the kernel leaves unwritten holds NaN, and a load or store outside its arrays is an IndexError.
    """
    inputs = [_widened(np.array(operand)) for operand in operands]
    outputs = [_widened(_unset(result)) for result in launch.results]
    for operand, result in launch.aliases.items():
        outputs[result] = inputs[operand]
    arguments = jax.tree.unflatten(launch.structure, [_pointer(array) for array in (*inputs, *outputs)])
    constants = launch.constants_for(_NO_CARD)

    builder = triton_interpreter.interpreter_builder
    with LANGUAGE_LOCK, _interpreting(launch.kernel, [*inputs, *outputs]), np.errstate(all="ignore"):
        builder.set_grid_dim(*launch.grid)
        for point in itertools.product(*map(range, launch.grid)):
            builder.set_grid_idx(*point)
            launch.kernel(*arguments, **constants)
    return tuple(output.astype(result.dtype) for output, result in zip(outputs, launch.results, strict=True))


def _unset(result: jax.ShapeDtypeStruct) -> np.ndarray:
    """Returns an array with every bit set, which is NaN in any float."""
    return np.full(result.size * result.dtype.itemsize, 0xFF, np.uint8).view(result.dtype).reshape(result.shape)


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

    def interpreted(function: JITFunction, *arguments: Any, **keywords: Any) -> Any:
        if function.fn not in rewritten:
            rewritten[function.fn] = triton_interpreter.InterpretedFunction(function.fn).rewrite()
        return rewritten[function.fn](*arguments, **keywords)

    with contextlib.ExitStack() as undo:
        for function in (kernel, tl.sum):  # Triton's library reaches the language through another module.
            scope = triton_interpreter._patch_lang(function.fn)  # noqa: SLF001
            undo.callback(scope.restore)
        scope.set_attr(JITFunction, "__call__", interpreted)
        # Outside Triton's debug mode, nothing reads the results of its slow checks for overflow.
        scope.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        scope.set_attr(builder, "create_masked_load", checked_load)
        scope.set_attr(builder, "create_masked_store", checked_store)
        scope.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())  # 3.6's fails on NumPy 2.5.
        yield
