"""Quantised weights as a GPU holds them: in tiles of 64 outputs, each of which a kernel reads from end to end.

Every array of `Blocks` becomes [tiles, units, 64, items]. So the next units of all 64 outputs lie side by side.

- A unit of codes has an item for each input of a run (see `BlockForm.run`), and the items' further bits hold the runs
  that follow. An item has 16 bits, like the float that it becomes, so it is loaded by the thread that needs it.
- A unit of factors is one int32, with as many as fit. A GPU copies ahead of their use only four bytes or more.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sdjax.ops.quant.block_forms import BlockForm
from sdjax.ops.quant.block_weights import FACTORS, Blocks, repeated_row

TILE = 64
_ITEM_BITS = 16


class Tiles(struct.PyTreeNode):
    """A weight of [outputs, inputs]. The last tile, and each row's last unit, are filled up with zeros."""

    arrays: dict[str, Any]  # These are named as in `Blocks`.
    form: BlockForm = struct.field(pytree_node=False)
    shape: tuple[int, int] = struct.field(pytree_node=False)

    @staticmethod
    @jax.jit
    def of(blocks: Blocks) -> "Tiles":
        """Lays a weight out, on the device that has it."""

        def in_tiles(rows: Array) -> Array:
            padded = jnp.pad(rows, ((0, -len(rows) % TILE), (0, 0), (0, 0)))
            return padded.reshape(-1, TILE, *rows.shape[1:]).swapaxes(1, 2)

        return Tiles(jax.tree.map(in_tiles, _in_units(blocks)), BlockForm.of(blocks), (len(blocks), blocks.inputs))

    @staticmethod
    @functools.cache
    def abstract(form: BlockForm, outputs: int, inputs: int) -> "Tiles":
        """Returns tiles with a shape and a type in place of each array."""
        return jax.eval_shape(Tiles.of, repeated_row(form.random(1, inputs), outputs))

    def decoded(self) -> Array:
        """Returns the whole weight in float32."""
        units = jax.tree.map(lambda array: array.swapaxes(1, 2).reshape(len(array) * TILE, -1), self.arrays)
        return self._decode(units)[: self.shape[0]]

    def take(self, rows: Array) -> Array:
        """Returns some of the weight's rows in float32."""
        tile, place = jnp.divmod(jnp.clip(rows, 0, self.shape[0] - 1), TILE)
        return self._decode(jax.tree.map(lambda array: array[tile, :, place].reshape(len(rows), -1), self.arrays))

    def with_rows(self, start: Array, blocks: Blocks) -> "Tiles":
        """Returns the weight with these rows from `start` on."""
        tile, place = jnp.divmod(start + jnp.arange(len(blocks)), TILE)
        arrays = jax.tree.map(lambda old, rows: old.at[tile, :, place].set(rows), self.arrays, _in_units(blocks))
        return self.replace(arrays=arrays)

    def _decode(self, rows: dict[str, Array]) -> Array:
        """Takes each array as [rows, the items of all its units]."""
        form, inputs = self.form, self.shape[1]
        planes = [_fields(rows[name], bits, form.run)[:, :inputs] for name, bits in form.planes.items()]
        codes = planes[0] if len(planes) == 1 else planes[0] | planes[1] << 4
        fields = dataclasses.asdict(form)
        for name in rows.keys() & FACTORS:
            factors = jax.lax.bitcast_convert_type(rows[name], jnp.dtype(fields[name])).reshape(len(codes), -1)
            fields[name] = factors[:, : -(-inputs // form.span_of(name))]
        return Blocks(inputs=inputs, codes=None, **fields).decode(codes)


def _in_units(blocks: Blocks) -> dict[str, Array]:
    """Returns each array of the weight as [rows, units, items]."""
    form = BlockForm.of(blocks)
    units = {}
    for name, bits in form.planes.items():
        count = _ITEM_BITS // bits
        codes = _fields(getattr(blocks, name), bits, 4 * bits)[:, : blocks.inputs]
        runs = _split_rows(codes, count, form.run).astype(np.uint16)
        units[name] = functools.reduce(jnp.bitwise_or, (runs[:, :, index] << bits * index for index in range(count)))
    for name in FACTORS:
        if (factors := getattr(blocks, name)) is not None:
            words = _split_rows(factors, 4 // factors.dtype.itemsize)
            units[name] = jax.lax.bitcast_convert_type(words, np.int32).reshape(len(words), -1, 1)
    return units


def _fields(items: Array, bits: int, run: int) -> Array:
    """Returns the codes of rows whose items each hold several, which are `run` inputs apart."""
    shifts = np.arange(0, 8 * items.dtype.itemsize, bits, dtype=items.dtype)[None, None, :, None]
    codes = items.reshape(len(items), -1, 1, run) >> shifts & 2**bits - 1
    return codes.reshape(len(items), -1).astype(np.uint8)


def _split_rows(rows: Array, *unit: int) -> Array:
    """Cuts each row into units of this shape, and fills up the last with zeros."""
    missing = -rows.shape[1] % math.prod(unit)
    return jnp.pad(rows, ((0, 0), (0, missing))).reshape(len(rows), -1, *unit)
