"""Tensor parallelism: matrices that are split over a mesh, and where everything else lies on it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from sdjax.ops.attention import KVPool
from sdjax.ops.dispatch import AXIS, COLUMNS, WHOLE, Backend
from sdjax.ops.host_table import HostTable
from sdjax.ops.linear import DenseMatrix, Matrix, QuantizedMatrix, quantize, starts_of
from sdjax.ops.quant.block_forms import BlockForm
from sdjax.ops.quant.block_matrix import BlockMatrix, join, make_concatenated
from sdjax.ops.quant.block_tiles import Tiles
from sdjax.ops.quant.block_weights import Blocks, repeated_row, with_zero_rows
from sdjax.ops.quant.permuted import PermutedMatrix
from sdjax.ops.recurrence import States
from sdjax.platform.memory import bytes_of

_STACKED = PartitionSpec(AXIS)


class ShardedMatrix(struct.PyTreeNode, Matrix):
    """A matrix of which each device has a slice: of the inputs, or of each part's outputs."""

    shards: Matrix  # Each of its arrays is the devices' arrays, end to end.
    parts: tuple[int, ...] = struct.field(pytree_node=False)
    by_inputs: bool = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)

    def apply(self, x: Array, live: Array | None = None) -> Array:
        if self.by_inputs:
            return self._each(lambda own, x, live: jax.lax.psum(own.apply(x, live), AXIS), COLUMNS, WHOLE, x, live)

        def gathered(own: Matrix, x: Array, live: Array | None) -> Array:
            parts = zip(own.apply_parts(x, self._widths, live), self.parts, strict=True)
            return jnp.concatenate([jax.lax.all_gather(y, AXIS, axis=1, tiled=True)[:, :size] for y, size in parts], 1)

        return self._each(gathered, WHOLE, WHOLE, x, live)

    def apply_parts(self, x: Array, sizes: Sequence[int], live: Array | None = None) -> list[Array]:
        """Returns the parts' products, of which each device keeps its own columns."""
        return self._each(lambda own, x, live: own.apply_parts(x, self._widths, live), WHOLE, COLUMNS, x, live)

    def cut(self, outputs: Array, sizes: Sequence[int]) -> list[Array]:
        def own_slices(own: Matrix, vector: Array, _: None) -> list[Array]:
            parts = own.cut(vector, sizes)
            return [part.reshape(self.mesh.size, -1)[jax.lax.axis_index(AXIS)] for part in parts]

        return self._each(own_slices, WHOLE, _STACKED, outputs, None)

    def take(self, rows: Array) -> Array:
        def look_up(own: Matrix, rows: Array, _: None) -> Array:
            if self.by_inputs:
                return jax.lax.all_gather(own.take(rows), AXIS, axis=1, tiled=True)
            starts, firsts = (jnp.array(starts_of(sizes)) for sizes in (self.parts, self._widths))
            part = (rows[:, None] >= starts[None, 1:]).sum(1)
            owner, place = jnp.divmod(rows - starts[part], jnp.array(self._widths)[part])
            values = own.take(firsts[part] + place)
            mine = (owner == jax.lax.axis_index(AXIS))[:, None]
            return jax.lax.psum(jnp.where(mine, values.astype(jnp.float32), 0), AXIS).astype(values.dtype)

        return self._each(look_up, WHOLE, WHOLE, jnp.clip(rows, 0, sum(self.parts) - 1), None)

    def dense(self) -> Array:
        return self.take(jnp.arange(sum(self.parts)))

    def with_rows(self, start: int, values: Any) -> Matrix:
        """Returns the matrix with one whole part replaced."""
        first = start if self.by_inputs else starts_of(self._widths)[starts_of(self.parts).index(start)]
        owned = [jax.tree.map(lambda x, on=device: _shard(x, on), self.shards) for device in self.mesh.devices]
        pieces = _split(values, self.mesh.size, self.by_inputs)
        changed = [own.with_rows(first, piece) for own, piece in zip(owned, pieces, strict=True)]
        return self.replace(shards=_stack(changed, self.mesh))

    @property
    def _widths(self) -> tuple[int, ...]:
        return tuple(-(-size // self.mesh.size) for size in self.parts)

    def _each(self, function: Callable[..., Any], given: Any, returned: Any, x: Array, live: Array | None) -> Any:
        specs = {"in_specs": (_STACKED, given, WHOLE), "out_specs": returned}
        return jax.shard_map(function, mesh=self.mesh, check_vma=False, **specs)(self.shards, x, live)


def make_sharded(parts: Sequence[Any], dtype: np.dtype, backend: Backend, quantized: bool, by_inputs: bool) -> Matrix:
    """Stacks the parts into a matrix over the backend's mesh, if it has one. No device gets more than its slice.

    With `quantized`, the parts must be floats, and are rounded to int8.
    """
    if quantized:
        return quantize(parts, lambda integers: make_sharded(integers, integers[0].dtype, backend, False, by_inputs))
    if (mesh := backend.mesh) is None:
        return make_concatenated(parts, dtype, backend)
    owned = []
    slices = zip(*(_split(part, mesh.size, by_inputs) for part in parts), strict=True)
    for device, own in zip(mesh.devices, slices, strict=True):
        with jax.default_device(device):
            owned.append(make_concatenated(own, dtype, backend.unsharded))
    return ShardedMatrix(_stack(owned, mesh), tuple(map(len, parts)), by_inputs, mesh)


def abstract_matrix(
    parts: Sequence[Any], dtype: np.dtype, backend: Backend, quantized: bool, by_inputs: bool
) -> Matrix:
    """Returns what `make_sharded` makes for a GPU, with a shape and a type in place of each array."""
    sizes, count = tuple(map(len, parts)), backend.shards
    if quantized:
        scales: Any = jax.ShapeDtypeStruct((sum(sizes),), np.float32)
        return QuantizedMatrix(abstract_matrix(parts, np.dtype(np.int8), backend, False, by_inputs), scales)

    def own_slice(part: Any) -> Any:
        if by_inputs and count > 1:
            return repeated_row(_split(part[:1], count, by_inputs)[0], len(part))
        return repeated_row(part, -(-len(part) // count))

    def abstract(run: list[Any]) -> Matrix:
        rows = sum(map(len, run))
        if isinstance(run[0], Blocks):
            own: Matrix = BlockMatrix(
                Tiles.abstract(BlockForm.of(run[0]), rows, run[0].inputs), dtype, backend.unsharded
            )
            if order := run[0].order:
                orders: Any = jax.ShapeDtypeStruct(order.array.shape, np.int32)
                own = PermutedMatrix(own, orders, rows, order.is_slice)
        else:
            array: Any = jax.ShapeDtypeStruct((rows, run[0].shape[1]), dtype)
            own = DenseMatrix(array, backend.on_cpu)
        return jax.tree.map(lambda array: array.update(shape=(count * len(array), *array.shape[1:])), own)

    matrix = join([own_slice(part) for part in parts], abstract)
    return ShardedMatrix(matrix, sizes, by_inputs, backend.mesh) if backend.mesh else matrix


def placed(abstract: Any, whole: Sharding) -> Any:
    """Returns abstract weights or results with their shardings. What is not split lies as `whole` says."""

    def place(value: Any) -> Any:
        sharding = whole
        if isinstance(whole, NamedSharding) and _shards(value) > 1:
            sharding = NamedSharding(whole.mesh, _STACKED if isinstance(value, ShardedMatrix) else COLUMNS)
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), value)

    return jax.tree.map(place, abstract, is_leaf=lambda value: _shards(value) > 1)


def settle(results: Any, mesh: Mesh) -> Any:
    """Pins a program's results, as the next expects them: pools and states by head, and all else whole."""

    def pin(value: Any) -> Any:
        return jax.lax.with_sharding_constraint(value, NamedSharding(mesh, COLUMNS if _is_split(value) else WHOLE))

    return jax.tree.map(pin, results, is_leaf=_is_split)


def bytes_per_device(state: Any) -> int:
    """Returns the bytes that one device holds of weights, or of results that lie as `settle` leaves them.

    The arrays may be abstract.
    """
    values = jax.tree.leaves(state, is_leaf=lambda value: isinstance(value, HostTable) or _shards(value) > 1)
    return sum(bytes_of(value) // _shards(value) for value in values if not isinstance(value, HostTable))


def weight_matrices(weights: Any, outside: Any = ()) -> list[tuple[BlockMatrix | DenseMatrix, tuple[int, int]]]:
    """Returns each matrix that a GPU multiplies by, and the shape of one device's part. The arrays may be abstract.

    Only those count that lie outside any value of the type `outside`.
    """
    found: list[tuple[BlockMatrix | DenseMatrix, tuple[int, int]]] = []
    for value in jax.tree.leaves(
        weights, lambda one: isinstance(one, (BlockMatrix, DenseMatrix, ShardedMatrix, outside))
    ):
        if isinstance(value, ShardedMatrix):
            for matrix, (outputs, inputs) in weight_matrices(value.shards):
                found.append(
                    (matrix, (outputs // value.mesh.size if isinstance(matrix, DenseMatrix) else outputs, inputs))
                )
        elif isinstance(value, BlockMatrix):
            found.append((value, value.tiles.shape))
        elif isinstance(value, DenseMatrix):
            found.append((value, (value.array.shape[0], value.array.shape[1])))
    return found


def _shards(value: Any) -> int:
    if isinstance(value, ShardedMatrix):
        return value.mesh.size
    return value.backend.shards if isinstance(value, KVPool | States) else 1


def _is_split(value: Any) -> bool:
    return isinstance(value, KVPool | States) and value.backend.mesh is not None


def _split(part: Any, count: int, by_inputs: bool) -> list[Any]:
    """Returns each device's slice of a part. Outputs that do not divide evenly are padded with zeros."""
    if by_inputs:
        width = part.shape[1] // count
        if isinstance(part, Blocks):
            return [part.columns(width, [i]) for i in range(count)]
        return [part[:, i * width : (i + 1) * width] for i in range(count)]
    width = -(-len(part) // count)
    if len(part) % count:
        part = with_zero_rows(part, width * count - len(part))
    return [part[i * width : (i + 1) * width] for i in range(count)]


def _stack(owned: Sequence[Matrix], mesh: Mesh) -> Matrix:
    def join(*arrays: Array) -> Array:
        shape = (mesh.size * len(arrays[0]), *arrays[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _STACKED), list(arrays))

    return jax.tree.map(join, *owned)


def _shard(array: Array, device: jax.Device) -> Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)
