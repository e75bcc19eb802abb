"""The requests as the engine keeps them between programs.

`Requests` has about twenty small arrays. Each would cost the host time at every launch, and a GPU a kernel whenever
rows are taken or put back. So here they are the columns of one table.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import NO_ROW, put_rows
from sdjax.sampling import LogitsProcessors
from sdjax.spec.requests import Requests
from sdjax.spec.row_format import RowFormat


class Rows(NamedTuple):
    columns: Int[Array, "rows columns"]  # A float is held as its bits.
    tokens: Int[Array, "rows width"]
    table: Int[Array, "rows pages"]
    distributions: Float[Array, "rows nodes vocab"] | None
    processors: LogitsProcessors | None  # A step in which no request has rules is not given them.

    @classmethod
    def pack(cls, requests: Requests) -> "Rows":
        columns = [_to_bits(field).reshape(requests.num_rows, -1) for field in jax.tree.leaves(_small(requests))]
        large = requests.tokens, requests.table, requests.draft.distributions, requests.processors
        return cls(jnp.concatenate(columns, axis=1), *large)

    def unpack(self, form: RowFormat) -> Requests:
        examples, structure = jax.tree.flatten(_small(form.unused(1)))
        fields, start = [], 0
        for example in examples:
            end = start + math.prod(example.shape)
            bits = self.columns[:, start:end].reshape(len(self.columns), *example.shape[1:])
            fields.append(bits > 0 if example.dtype == bool else bits.view(example.dtype))
            start = end
        small = jax.tree.unflatten(structure, fields)
        draft = small.draft.replace(distributions=self.distributions)
        return small.replace(tokens=self.tokens, table=self.table, draft=draft, processors=self.processors)

    def take(self, index: Int[Array, " n"], form: RowFormat) -> Requests:
        """As `Requests.take`."""
        taken = jax.tree.map(lambda field: field.at[index].get(mode="clip"), self._replace(processors=None))
        requests, real = taken._replace(processors=self.processors).unpack(form), index < len(self.columns)
        return requests.replace(row=jnp.where(real, requests.row, NO_ROW), done=requests.done | ~real)

    def put(self, index: Int[Array, " n"], requests: Requests) -> "Rows":
        """As `Requests.put`."""
        new = Rows.pack(requests)
        return put_rows(self._replace(processors=None), index, new._replace(processors=None))._replace(
            processors=new.processors or self.processors
        )


def _small(requests: Requests) -> Any:
    draft = requests.draft.replace(distributions=None)
    return requests.replace(tokens=None, table=None, draft=draft, processors=None, budget=None).with_filters(True)


def _to_bits(field: Array) -> Array:
    is_number = field.dtype in (jnp.float32, jnp.uint32)
    return jax.lax.bitcast_convert_type(field, jnp.int32) if is_number else field.astype(jnp.int32)
