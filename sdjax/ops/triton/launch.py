"""Runs a Triton kernel inside `jax.jit`.

Triton only turns the kernel's source into its intermediate representation (IR). XLA compiles that with its own copy of
Triton, so a kernel is part of its program: it is cached with it, and captured in its CUDA graph.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from sdjax.ops.dispatch import Backend
from sdjax.ops.triton import interpreter

LEAST_TILE = 16  # A product on tensor cores has at least this many rows and columns.
_TYPES = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32", "int32": "*i32", "int8": "*i8", "uint8": "*u8"}


@dataclasses.dataclass(frozen=True)
class InPlace:
    """An output that starts as this array, and takes over its memory."""

    array: jax.Array


def tile_size(size: int) -> int:
    """Returns the least side of a tile that holds so many rows or columns."""
    return max(LEAST_TILE, triton.next_power_of_2(size))


def launch(
    kernel: Any,
    backend: Backend,
    grid: tuple[int, int, int],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    warps: int = 4,
    stages: int = 1,
    **constants: Any,
) -> Any:
    """Calls `kernel(*inputs, *outputs, **constants)` at each point of the grid, and returns the outputs.

    An input is an array, a tuple of arrays, or None. An output is a `ShapeDtypeStruct`, an `InPlace`, or a tuple of
    those. The array of an `InPlace` has to be among the inputs too, but the kernel must reach it through the output.
    """
    operands, structure = jax.tree.leaves(inputs), jax.tree.structure((*inputs, *outputs))
    results, aliases = [], {}
    for index, output in enumerate(jax.tree.leaves(outputs)):
        if isinstance(output, InPlace):
            output = output.array
            aliases[next(place for place, operand in enumerate(operands) if operand is output)] = index
        results.append(jax.ShapeDtypeStruct(output.shape, output.dtype))

    if backend.on_cpu:
        run = functools.partial(interpreter.run, kernel, grid, structure, results, aliases, constants)
        values = jax.pure_callback(run, results, *operands)
    else:
        assert backend.arch
        types = jax.tree.unflatten(structure, [_TYPES[array.dtype.name] for array in (*operands, *results)])
        code = _intermediate_code(kernel, types, tuple(constants.items()), backend.arch.capability)
        sizes = {"grid_x": grid[0], "grid_y": grid[1], "grid_z": grid[2], "num_warps": warps, "num_stages": stages}
        attributes = {name: np.int32(size) for name, size in sizes.items()}
        call = jax.ffi.ffi_call("__gpu$xla.gpu.triton", results, input_output_aliases=aliases)
        values = call(*operands, name=kernel.__name__, ir=code, debug=False, **attributes)
    return jax.tree.unflatten(jax.tree.structure(outputs), values)


@functools.lru_cache(maxsize=1024)
def _intermediate_code(
    kernel: Any, types: tuple[Any, ...], settings: tuple[tuple[str, Any], ...], capability: int
) -> str:
    """Returns the kernel's IR as text.

    It has no source locations, so moving the package does not empty the cache of compiled programs.
    """
    pointers: Mapping[str, Any] = dict(zip(kernel.arg_names, types, strict=False))
    constants = dict(settings) | {name: None for name, kind in pointers.items() if kind is None}
    signature = {name: "constexpr" if name in constants else pointers[name] for name in kernel.arg_names}
    # XLA aligns every buffer. Unless Triton is told so, it does not vectorise loads.
    paths = (tuple(key.idx for key in path) for path, _ in jax.tree.leaves_with_path(types))
    source = ASTSource(kernel, signature, constants, {path: [["tt.divisibility", 16]] for path in paths})

    target = GPUTarget("cuda", capability, 32)
    compiler = make_backend(target)
    options = compiler.parse_options({})
    context = ir.context()
    ir.load_dialects(context)
    compiler.load_dialects(context)
    with interpreter.LANGUAGE_LOCK:
        functions = compiler.get_codegen_implementation(options)
        module = source.make_ir(target, options, functions, compiler.get_module_map(), context)
    return compiler.make_ttir(module, {}, options, capability).str_nodebug()
