"""One model's weights as a flat tuple, on the device or asleep."""

from typing import Any

import jax

from sdjax.ops import memory


class Weights:
    def __init__(self, model: Any, device: jax.Device) -> None:
        leaves = jax.tree.leaves(model)
        self.structure: Any = jax.tree.structure(model)
        self.arrays: tuple[jax.Array, ...] = tuple(leaves)  # empty while asleep
        self.nbytes = sum(leaf.nbytes for leaf in leaves)
        self._device = device
        self._stored: list[Any] = leaves  # each on the device or on the host, so an interrupted move loses nothing
        self._on_device = len(leaves)  # how many, from the first

    def offload(self) -> None:
        """One array at a time, so that on CPU the weights are never held twice."""
        self.arrays = ()
        while self._on_device:
            array = self._stored[self._on_device - 1]
            self._stored[self._on_device - 1] = memory.to_host(array)
            self._on_device -= 1
            array.delete()

    def restore(self) -> None:
        while self._on_device < len(self._stored):
            self._stored[self._on_device] = memory.to_device(self._stored[self._on_device], self._device)
            self._on_device += 1
        self.arrays = jax.block_until_ready(tuple(self._stored))

    def pin(self) -> None:
        """Pinning host memory is slow, and JAX keeps it for reuse: this moves the cost from the first sleep to now."""
        if self._device.platform != "cpu":
            memory.free([memory.to_host(array) for array in self.arrays])  # type: ignore[misc]

    def drop(self) -> None:
        memory.free(self._stored[: self._on_device])
        self.arrays, self._stored, self._on_device = (), [], 0
