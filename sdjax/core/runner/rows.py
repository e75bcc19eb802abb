"""The requests as the engine keeps them between programs.

`Requests` has about twenty small arrays. Each would cost the host time at every launch, and a GPU a kernel whenever
rows are taken or put back. So here they are the columns of one table.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import NO_ROW
from sdjax.spec.requests import Requests
from sdjax.spec.row_format import RowFormat


class Rows(NamedTuple):
    columns: Int[Array, "rows columns"]  # A float is held as its bits.
    tokens: Int[Array, "rows width"]
    table: Int[Array, "rows pages"]
    distributions: Float[Array, "rows nodes vocab"] | None

    @classmethod
    def pack(cls, requests: Requests) -> "Rows":
        columns = [_to_bits(field).reshape(requests.num_rows, -1) for field in jax.tree.leaves(_small(requests))]
        return cls(jnp.concatenate(columns, axis=1), requests.tokens, requests.table, requests.draft.distributions)

    def unpack(self, form: RowFormat) -> Requests:
        """Returns the requests, without their logits processors, which `DeviceState` holds apart."""
        examples, structure = jax.tree.flatten(_small(form.unused(1)))
        fields = []
        start = 0
        for example in examples:
            end = start + math.prod(example.shape)
            bits = self.columns[:, start:end].reshape(len(self.columns), *example.shape[1:])
            fields.append(bits > 0 if example.dtype == bool else bits.view(example.dtype))
            start = end
        small = jax.tree.unflatten(structure, fields)
        draft = small.draft.replace(distributions=self.distributions)
        return small.replace(tokens=self.tokens, table=self.table, draft=draft)

    def take(self, index: Int[Array, " n"], form: RowFormat) -> Requests:
        """Returns some of the rows, unpacked. An index past the end gives a padding row, which is done."""
        requests = jax.tree.map(lambda field: field.at[index].get(mode="clip"), self).unpack(form)
        is_real = index < len(self.columns)
        return requests.replace(row=jnp.where(is_real, requests.row, NO_ROW), done=requests.done | ~is_real)


def _small(requests: Requests) -> Any:
    """Returns the requests with only the fields that become columns."""
    draft = requests.draft.replace(distributions=None)
    return requests.replace(tokens=None, table=None, draft=draft, processors=None, budget=None).with_filters(True)


def _to_bits(field: Array) -> Array:
    is_number = field.dtype in (jnp.float32, jnp.uint32)
    return jax.lax.bitcast_convert_type(field, jnp.int32) if is_number else field.astype(jnp.int32)
