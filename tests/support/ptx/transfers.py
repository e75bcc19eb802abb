"""The instructions that move values: to and from memory, and between a warp's threads."""

import functools
from typing import NamedTuple

import numpy as np

from tests.support.ptx.arithmetic import OPERATIONS
from tests.support.ptx.memory import UNSET, Fault
from tests.support.ptx.threads import WARP
from tests.support.ptx.values import width


class _Copy(NamedTuple):
    """An asynchronous copy to shared memory."""

    addresses: np.ndarray
    data: np.ndarray
    group: np.ndarray
    is_open: np.ndarray  # These threads have not waited for it yet.


def _as_list(registers):
    return registers if isinstance(registers, list) else [registers]


def _is_shared(instruction):
    return any(modifier.startswith("shared") for modifier in instruction.modifiers)


def _load(threads, instruction):
    registers, place = instruction.operands[:2]
    if instruction.modifiers[0].startswith("param"):
        number = int(place[:-1].rpartition("_")[2])
        threads.set_bits(registers, np.full(len(threads), threads.memory.address_of(number), np.uint64))
        return
    registers, size, is_shared = _as_list(registers), width(instruction.type) // 8, _is_shared(instruction)
    data = threads.load(is_shared, threads.address(place, is_shared), size * len(registers), threads.active)
    values = data.view(f"i{size}" if instruction.type.startswith("s") else f"u{size}")
    for register, column in zip(registers, values.T, strict=True):
        threads.set_bits(register, column.astype(np.uint64))


def _store(threads, instruction):
    place, registers = instruction.operands[:2]
    size, is_shared = width(instruction.type) // 8, _is_shared(instruction)
    values = np.stack([threads.bits(register).astype(f"u{size}") for register in _as_list(registers)], 1)
    threads.store(is_shared, threads.address(place, is_shared), values.view(np.uint8), threads.active)


def _copy_asynchronously(threads, instruction):
    action = instruction.modifiers[1]
    if action == "commit_group":
        threads.committed += threads.active
    elif action == "wait_group":
        _land_copies(threads, int(instruction.operands[0]))
    else:
        _start_copy(threads, *instruction.operands)


def _start_copy(threads, destination, source, size, limit=None):
    """A thread copies zeros if its limit is a size of 0, or a predicate that holds."""
    limit = limit or size
    reads = threads.active & (~threads.holds(limit) if limit.startswith("%p") else threads.get(limit, "u32") > 0)
    data = threads.load(False, threads.address(source, False), int(size, 0), reads)
    addresses = threads.address(destination, True)
    threads.store(True, addresses, np.full_like(data, UNSET), threads.active)
    threads.copies.append(_Copy(addresses, data, threads.committed.copy(), threads.active.copy()))


def _land_copies(threads, groups_left):
    for copy in threads.copies:
        lands = copy.is_open & threads.active & (copy.group < threads.committed - groups_left)
        if lands.any():
            threads.store(True, copy.addresses, copy.data, lands)
            copy.is_open[lands] = False
    threads.copies = [copy for copy in threads.copies if copy.is_open.any()]


def _barrier(threads, instruction):
    if "warp" in instruction.modifiers:  # A warp's threads are always in step here.
        return
    by_program = threads.active.reshape(-1, threads.per_program)
    if (by_program.any(1) != by_program.all(1)).any():
        raise Fault("a barrier that only some of a program's threads reach")
    threads.turn += WARP * threads.active
    threads.shared.synchronize(by_program.all(1))


def _shuffle(threads, instruction):
    result, source, other = instruction.operands[:3]
    lane, other = threads.lane, threads.get(other, "s32") % WARP
    lanes = {"bfly": lane ^ other, "idx": other, "up": np.where(lane >= other, lane - other, lane)}
    first = np.arange(len(threads)) - lane
    threads.set_bits(result, threads.bits(source)[first + lanes[instruction.modifiers[1]]])


def _reduce_over_warp(threads, instruction):
    result, source = instruction.operands[:2]
    by_warp = threads.get(source, instruction.type).reshape(-1, WARP)
    reduced = functools.reduce(OPERATIONS[instruction.modifiers[1]], by_warp.T)
    threads.set(result, reduced.repeat(WARP), instruction.type)


def _transposed(words):
    """Transposes each warp's matrix of 8 by 8 halves, of which each thread has two."""
    matrices = words.astype(np.uint32).view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(matrices.swapaxes(1, 2)).view(np.uint32).ravel()


def _matrix_addresses(threads, place, matrix):
    """Returns where each thread's word of a matrix lies. Eight threads give its rows' addresses."""
    starts = threads.address(place, True).reshape(-1, WARP)[:, 8 * matrix : 8 * matrix + 8]
    return starts.repeat(4) + 4 * (threads.lane % 4)


def _load_matrices(threads, instruction):
    registers, place = instruction.operands
    addresses = [_matrix_addresses(threads, place, matrix) for matrix in range(len(_as_list(registers)))]
    for register, own in zip(_as_list(registers), addresses, strict=True):
        words = threads.load(True, own, 4, threads.active).view(np.uint32).ravel()
        threads.set(register, _transposed(words) if "trans" in instruction.modifiers else words, "b32")


def _store_matrices(threads, instruction):
    place, registers = instruction.operands
    for matrix, register in enumerate(_as_list(registers)):
        words = threads.bits(register).astype(np.uint32)
        words = _transposed(words) if "trans" in instruction.modifiers else words
        threads.store(True, _matrix_addresses(threads, place, matrix), words[:, None].view(np.uint8), threads.active)


INSTRUCTIONS = {
    "bar": _barrier,
    "barrier": _barrier,
    "cp": _copy_asynchronously,
    "ld": _load,
    "ldmatrix": _load_matrices,
    "redux": _reduce_over_warp,
    "shfl": _shuffle,
    "st": _store,
    "stmatrix": _store_matrices,
}
