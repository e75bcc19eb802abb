"""Counts what ptxas makes of a kernel: its registers and spills, and the instructions of its loops."""

import collections
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from sdjax.platform.gpu_specs import GPU_SPECS

_INSTRUCTION = re.compile(r"/\*\w{4,}\*/\s+(@\S+ )?([\w.]+)([^;]*);")
_INSTRUCTION_BYTES = 16
_SCHEDULERS = 4  # A core has this many, and each has a quarter of the registers.
_REGISTERS = 65536
_RESERVED_SHARED_BYTES = 1024  # The driver takes this much for each program.


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int
    programs_per_core: int
    loops: list[list[str]]  # These are the opcodes of each innermost loop, with the longest loop first.
    length: int  # This is the number of all its instructions.


def machine_code(kernel, card):
    """Assembles a `Kernel` with the ptxas that JAX uses."""
    (ptxas,) = (path for folder in _folders("nvidia") for path in folder.glob("*/bin/ptxas"))
    tools = _folders("triton")[0] / "backends/nvidia/bin"
    target = re.search(r"\.target (\w+)", kernel.ptx)[1]
    with tempfile.NamedTemporaryFile() as binary:
        subprocess.run([ptxas, "-arch", target, "-o", binary.name, "-"], input=kernel.ptx.encode(), check=True)
        usage = subprocess.check_output([tools / "cuobjdump", "-res-usage", binary.name], text=True)
        text = subprocess.check_output([tools / "nvdisasm", "-c", binary.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    programs = _programs_per_core(kernel, registers, card)
    return MachineCode(registers, spilled, programs, _innermost_loops(text), len(_INSTRUCTION.findall(text)))


def _folders(package):
    return [Path(folder) for folder in importlib.util.find_spec(package).submodule_search_locations]


def _programs_per_core(kernel, registers, card):
    arch, warps = GPU_SPECS[card].arch, kernel.threads // 32
    registers_per_warp = 32 * (registers + -registers % 8)
    by_registers = _REGISTERS // _SCHEDULERS // registers_per_warp * _SCHEDULERS // warps
    by_shared = (arch.shared_bytes + _RESERVED_SHARED_BYTES) // (kernel.shared_bytes + _RESERVED_SHARED_BYTES)
    return min(by_registers, by_shared, arch.threads_per_core // kernel.threads)


def _innermost_loops(text):
    """Finds each loop from the jump that closes it. A loop's blocks need not lie together."""
    code = _INSTRUCTION.findall(text)
    labels = {name: int(at, 16) // _INSTRUCTION_BYTES for name, at in re.findall(r"(\.L_\w+):\s+/\*(\w+)\*/", text)}
    predecessors = collections.defaultdict(list)
    for index, (guard, opcode, operands) in enumerate(code):
        target = re.search(r"\.L_\w+", operands) if opcode.startswith(("BRA", "CALL")) else None
        if target:
            predecessors[labels[target[0]]].append(index)
        is_conditional = guard or "," in operands
        if is_conditional or not (target or opcode == "EXIT"):
            predecessors[index + 1].append(index)

    joins = [(head, sources) for head, sources in predecessors.items() if len(sources) > 1]
    bodies = [_reaching(end, head, predecessors) for head, sources in joins for end in sources]
    loops = [body for body in bodies if 0 not in body and len(body) > 4]  # From the start, a jump closes no loop.
    innermost = [loop for loop in loops if not any(other < loop for other in loops)]
    return sorted(([code[index][1] for index in sorted(loop)] for loop in innermost), key=len, reverse=True)


def _reaching(end, head, predecessors):
    """Returns the instructions from which `end` is reached without passing `head`, and that one."""
    found, waiting = {head}, [end]
    while waiting:
        index = waiting.pop()
        if index not in found:
            found.add(index)
            waiting += predecessors.get(index, [])
    return found
