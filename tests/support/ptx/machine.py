"""Takes a grid's programs through a kernel."""

import math

import numpy as np

from tests.support.ptx import arithmetic, tensor_cores, transfers
from tests.support.ptx.memory import Fault, GlobalMemory
from tests.support.ptx.program import parse
from tests.support.ptx.threads import Threads

_THREADS_AT_ONCE = 2048
_INSTRUCTIONS = arithmetic.INSTRUCTIONS | tensor_cores.INSTRUCTIONS | transfers.INSTRUCTIONS
_WITHOUT_EFFECT = ("fence", "griddepcontrol")


def run(ptx, grid, threads, shared_bytes, arrays, outputs):
    """Runs a kernel whose arguments are the arrays. It writes into the last `outputs` of them, or raises `Fault`."""
    program, memory = parse(ptx), GlobalMemory(arrays, outputs)
    numbers, at_once = np.arange(math.prod(grid)), max(1, _THREADS_AT_ONCE // threads)
    with np.errstate(all="ignore"):
        for first in range(0, len(numbers), at_once):
            _run_to_the_end(program, Threads(numbers[first : first + at_once], grid, threads, shared_bytes, memory))


def _run_to_the_end(program, threads):
    """Always runs the threads that are furthest behind, so those that a branch has parted meet again."""
    end = len(program.instructions)
    counters = np.zeros(len(threads), np.int32)
    while (counter := counters.min()) < end:
        instruction = program.instructions[counter]
        threads.active = counters == counter
        counters += threads.active
        if instruction.guard:
            threads.active &= threads.holds(instruction.guard)

        if instruction.name == "bra":
            counters[threads.active] = program.labels[instruction.operands[0]]
        elif instruction.name == "ret":
            counters[threads.active] = end
        elif instruction.name not in _WITHOUT_EFFECT and threads.active.any():
            _execute(instruction, threads)


def _execute(instruction, threads):
    if instruction.name not in _INSTRUCTIONS:
        raise NotImplementedError(f"the emulator lacks `{instruction.text}`")
    try:
        _INSTRUCTIONS[instruction.name](threads, instruction)
    except Fault as fault:
        raise Fault(f"{fault}, at `{instruction.text}`") from None
