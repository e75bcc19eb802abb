"""The threads of a few programs, which take each instruction together."""

import numpy as np

from tests.support.ptx.memory import SharedMemory
from tests.support.ptx.values import decode, encode, literal

WARP = 32
_UNSET_REGISTER = 2**64 - 1


class Threads:
    """Registers and memory. Each value is an array with an entry for each thread."""

    def __init__(self, numbers, grid, threads, shared_bytes, memory):
        each = np.arange(len(numbers) * threads)
        self.per_program = threads
        self.program = each // threads  # This counts within these programs,
        self.number = numbers[self.program]  # and this within the grid.
        self.warp = each % threads // WARP
        self.turn = self.warp.copy()  # Each barrier adds `WARP` to this, which is more than any warp's number.
        self.lane = each % WARP
        self.active = np.ones(len(each), bool)  # These take the present instruction.
        self.memory = memory
        self.shared = SharedMemory(len(numbers), shared_bytes)
        self.copies = []  # These are asynchronous, and have not landed.
        self.committed = np.zeros(len(each), int)  # Each thread has closed this many groups of copies.

        given = {"%tid.x": each % threads, "%laneid": self.lane, "global_smem": 0 * each}
        given |= {"%lanemask_lt": 2**self.lane - 1, "%lanemask_gt": 2**WARP - 2 ** (self.lane + 1)}
        for axis, place in zip("xyz", np.unravel_index(self.number, grid, order="F"), strict=True):
            given[f"%ctaid.{axis}"] = place
        self._registers = {name: values.astype(np.uint64) for name, values in given.items()}

    def __len__(self):
        return len(self.lane)

    def bits(self, operand):
        """Returns the bits of a register or of a number."""
        if operand not in self._registers:
            is_number = operand[0].isdigit() or operand[0] == "-"
            self._registers[operand] = np.full(len(self), literal(operand) if is_number else _UNSET_REGISTER, np.uint64)
        return self._registers[operand]

    def get(self, operand, kind):
        return decode(self.bits(operand), kind)

    def holds(self, predicate):
        """Returns a predicate, or with "!" before it the opposite."""
        return self.get(predicate.lstrip("!"), "pred") != predicate.startswith("!")

    def set_bits(self, register, bits):
        self._registers[register] = bits if self.active.all() else np.where(self.active, bits, self.bits(register))

    def set(self, register, values, kind):
        self.set_bits(register, encode(values, kind))

    def address(self, operand, is_shared):
        """Returns the value of an operand such as "[%rd4+16]". An address in shared memory has 32 bits."""
        total = sum(self.bits(part.strip()) for part in operand[1:-1].split("+"))
        return decode(total, "s32" if is_shared else "s64")

    def load(self, is_shared, addresses, size, mask):
        """Returns [threads, size] bytes, which are zero outside the mask."""
        data = np.zeros((len(self), size), np.uint8)
        if is_shared:
            data[mask] = self.shared.load(addresses[mask], size, self.program[mask], self.warp[mask])
        else:
            data[mask] = self.memory.load(addresses[mask], size, self.number[mask], self.turn[mask])
        return data

    def store(self, is_shared, addresses, data, mask):
        if is_shared:
            self.shared.store(addresses[mask], data[mask], self.program[mask], self.warp[mask])
        else:
            self.memory.store(addresses[mask], data[mask], self.number[mask], self.turn[mask])
