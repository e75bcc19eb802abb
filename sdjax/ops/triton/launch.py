"""Runs a Triton kernel inside `jax.jit`.

Triton only turns the kernel's source into its intermediate representation (IR). XLA compiles that with its own copy of
Triton, so a kernel is part of its program: it is cached with it, and captured in its CUDA graph.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from sdjax.ops.dispatch import Backend
from sdjax.ops.triton import interpreter

_TYPES = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32"}
_TYPES |= {"int32": "*i32", "int8": "*i8", "uint16": "*u16", "uint8": "*u8"}


@dataclasses.dataclass(frozen=True)
class InPlace:
    """An output that starts as this array, and takes over its memory."""

    array: jax.Array


class Launch(NamedTuple):
    """One call of a kernel, apart from the values of its operands."""

    kernel: Any
    grid: tuple[int, int, int]
    structure: Any  # This is the pytree of the kernel's pointers, whose leaves are the operands and then the results.
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: dict[int, int]  # Each of these operands becomes that result.
    warps: int
    stages: int
    registers: int | None
    constants: dict[str, Any]

    def constants_for(self, capability: int) -> dict[str, Any]:
        """Returns the kernel's constants. One that uses a card's own instructions asks for `CAPABILITY` too."""
        return self.constants | ({"CAPABILITY": capability} if "CAPABILITY" in self.kernel.arg_names else {})

    def on_gpu(self, capability: int, *operands: Any) -> Any:
        """Adds the call to the program that is being traced, and returns its results."""
        pointers = [_TYPES[array.dtype.name] for array in (*operands, *self.results)]
        constants = tuple(self.constants_for(capability).items())
        types = jax.tree.unflatten(self.structure, pointers)
        code = _intermediate_code(self.kernel, types, constants, self.registers, capability)
        sizes = dict(zip(("grid_x", "grid_y", "grid_z"), self.grid, strict=True))
        sizes |= {"num_warps": self.warps, "num_stages": self.stages}
        attributes = {name: np.int32(size) for name, size in sizes.items()}
        call = jax.ffi.ffi_call("__gpu$xla.gpu.triton", self.results, input_output_aliases=self.aliases)
        return call(*operands, name=self.kernel.__name__, ir=code, debug=False, **attributes)


def launch(
    kernel: Any,
    backend: Backend,
    grid: tuple[int, int, int],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
    **constants: Any,
) -> Any:
    """Calls `kernel(*inputs, *outputs, **constants)` at each point of the grid, and returns the outputs.

    An input is an array, a tuple of arrays, or None. An output is a `ShapeDtypeStruct`, an `InPlace`, or a tuple of
    those. The array of an `InPlace` has to be among the inputs too, but the kernel must reach it through the output.

    A thread may use so many `registers`. Left to itself, ptxas would rather spill a few than pass a round number.
    """
    operands, structure = jax.tree.leaves(inputs), jax.tree.structure((*inputs, *outputs))
    results, aliases = [], {}
    for index, output in enumerate(jax.tree.leaves(outputs)):
        if isinstance(output, InPlace):
            output = output.array
            aliases[next(place for place, operand in enumerate(operands) if operand is output)] = index
        results.append(jax.ShapeDtypeStruct(output.shape, output.dtype))

    call = Launch(kernel, grid, structure, tuple(results), aliases, warps, stages, registers, constants)
    assert backend.arch
    values = interpreter.call(call, *operands) if backend.on_cpu else call.on_gpu(backend.arch.capability, *operands)
    return jax.tree.unflatten(jax.tree.structure(outputs), values)


@functools.lru_cache(maxsize=1024)
def _intermediate_code(
    kernel: Any, types: tuple[Any, ...], settings: tuple[tuple[str, Any], ...], registers: int | None, capability: int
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
    if registers:
        module.set_attr("ttg.maxnreg", ir.builder(context).get_int32_attr(registers))
    return compiler.make_ttir(module, {}, options, capability).str_nodebug()
