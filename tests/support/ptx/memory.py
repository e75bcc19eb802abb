"""Global and shared memory, with the checks on each access."""

import numpy as np

_ARRAY_SHIFT = 40  # An address has its array's number above this bit.
_MANY = -1  # Several programs have read this byte.
UNSET = 0xFF  # As any float, such bytes are NaN.


class Fault(Exception):
    """A kernel did what a card would crash on, or get wrong now and then."""


def _bytes_at(addresses, size):
    if (addresses % size).any():
        raise Fault(f"a misaligned access of {size} bytes")
    return addresses[:, None] + np.arange(size)


class GlobalMemory:
    """A kernel's arrays. It may write only to the last `outputs` of them."""

    def __init__(self, arrays, outputs):
        self._arrays = [array.reshape(-1).view(np.uint8) for array in arrays]
        numbers = range(len(arrays) - outputs, len(arrays))
        # For each byte of an output, these have the program that used it, counted from 1.
        self._writer = {number: np.zeros(len(self._arrays[number]), np.int32) for number in numbers}
        self._reader = {number: np.zeros(len(self._arrays[number]), np.int32) for number in numbers}
        self._written_by = {number: np.zeros(len(self._arrays[number]), np.int32) for number in numbers}  # See `load`.

    @staticmethod
    def address_of(number):
        return number + 1 << _ARRAY_SHIFT

    def load(self, addresses, size, programs, turns):
        """Returns [threads, size] bytes.

        `programs` has each thread's program. `turns` has its warp, plus 32 for each barrier that it has passed.
        """
        data = np.empty((len(addresses), size), np.uint8)
        for number, threads, index in self._by_array(addresses, size):
            data[threads] = self._arrays[number][index]
            if number in self._writer:
                self._note_read(number, index, 1 + programs[threads, None])
                writer, own = self._written_by[number][index], turns[threads, None]
                if ((self._writer[number][index] != 0) & (writer // 32 == own // 32) & (writer != own)).any():
                    raise Fault(f"a race on array {number}: a warp reads what another has just written")
        return data

    def store(self, addresses, data, programs, turns):
        for number, threads, index in self._by_array(addresses, data.shape[1]):
            if number not in self._writer:
                raise Fault(f"a store to input {number}")
            self._note_write(number, index, 1 + programs[threads, None])
            self._written_by[number][index] = turns[threads, None]
            self._arrays[number][index] = data[threads]

    def _by_array(self, addresses, size):
        numbers = (addresses + (1 << _ARRAY_SHIFT - 1) >> _ARRAY_SHIFT) - 1  # An address may lie before its array.
        for number in np.unique(numbers).tolist():
            threads = numbers == number
            index = _bytes_at(addresses[threads] - self.address_of(number), size)
            if not 0 <= number < len(self._arrays) or index.min() < 0 or index.max() >= len(self._arrays[number]):
                raise Fault(f"an access outside array {number}")
            yield number, threads, index

    def _note_read(self, number, index, own):
        writer, reader = self._writer[number][index], self._reader[number]
        if ((writer != 0) & (writer != own)).any():
            raise Fault(f"a race between programs on array {number}")
        before = reader[index]
        reader[index] = own
        is_shared = (reader[index] != own) | ((before != 0) & (before != own))
        reader[index[is_shared]] = _MANY

    def _note_write(self, number, index, own):
        writer = self._writer[number]
        earlier = np.stack([writer[index], self._reader[number][index]])
        writer[index] = own
        if ((earlier != 0) & (earlier != own)).any() or (writer[index] != own).any():
            raise Fault(f"a race between programs on array {number}")


class SharedMemory:
    """The shared memory of several programs. Each method takes each thread's program, and its warp in that."""

    def __init__(self, programs, size):
        self._size = size
        self._bytes = np.full(programs * size, UNSET, np.uint8)
        # Each byte has a bit for each warp that has used it since the last barrier.
        self._writers = np.zeros(programs * size, np.uint32)
        self._readers = np.zeros(programs * size, np.uint32)

    def load(self, addresses, size, programs, warps):
        index = self._index(addresses, size, programs)
        writers = self._writers[index]
        # Warps that hold copies of a value all write it, and each may then read its own.
        if ((writers != 0) & (writers >> warps[:, None] & 1 == 0)).any():
            raise Fault("a race in shared memory: a warp reads what another has just written")
        _mark(self._readers, index, warps)
        return self._bytes[index]

    def store(self, addresses, data, programs, warps):
        index = self._index(addresses, data.shape[1], programs)
        others = ~(1 << warps[:, None])
        if (self._readers[index] & others).any():
            raise Fault("a race in shared memory: a warp overwrites what another has just read")
        if ((self._writers[index] & others != 0) & (self._bytes[index] != data) & (self._bytes[index] != UNSET)).any():
            raise Fault("a race in shared memory: two warps write different values")
        _mark(self._writers, index, warps)
        self._bytes[index] = data

    def synchronize(self, programs):
        """Notes that all the warps of these programs have met at a barrier."""
        for uses in (self._writers, self._readers):
            uses.reshape(len(programs), self._size)[programs] = 0

    def _index(self, addresses, size, programs):
        index = _bytes_at(addresses, size)
        if index.size and (index.min() < 0 or index.max() >= self._size):
            raise Fault("an access outside shared memory")
        return index + self._size * programs[:, None]


def _mark(uses, index, warps):
    for warp in np.unique(warps).tolist():
        uses[index[warps == warp]] |= 1 << warp
