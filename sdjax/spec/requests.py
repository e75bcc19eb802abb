"""The running requests as the device holds them: one fixed row each."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from sdjax.sampling import Sampling
from sdjax.spec.tree import Draft

NO_ROW = 2**30  # past the end of any array, so a write to it is dropped


class Requests(struct.PyTreeNode):
    """computed < length always holds: the last token has not been through the target, and is its draft's root."""

    row: Int[Array, " rows"]  # each request's place in a proposer's state, which `take` preserves
    tokens: Int[Array, "rows width"]  # the prompt, then the output; max_model_len + 1 wide
    length: Int[Array, " rows"]  # how many tokens there are
    computed: Int[Array, " rows"]  # how many of them are in the target's cache
    limit: Int[Array, " rows"]  # the length at which the request ends
    stop_ids: Int[Array, "rows ids"]  # padded with -1
    done: Bool[Array, " rows"]  # a stop or the limit was reached, or the row is unused; steps leave it alone
    speculate: Bool[Array, " rows"]
    sampling: Sampling
    table: Int[Array, "rows pages"]  # the request's pages, in the target's pool and the drafter's alike
    capacity: Int[Array, " rows"]  # how many slots those pages have
    draft: Draft  # what the next step verifies

    @property
    def num_rows(self) -> int:
        return len(self.row)

    def tokens_at(self, positions: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
        return jnp.take_along_axis(self.tokens, positions, axis=1, mode="clip")

    def take(self, index: Int[Array, " n"]) -> "Requests":
        """Some of the rows. An index past the end gives a padding row, which is done."""
        taken, real = jax.tree.map(lambda field: field.at[index].get(mode="clip"), self), index < self.num_rows
        return taken.replace(row=jnp.where(real, taken.row, NO_ROW), done=taken.done | ~real)

    def put(self, index: Int[Array, " n"], rows: "Requests") -> "Requests":
        return jax.tree.map(lambda field, new: field.at[index].set(new, mode="drop"), self, rows)

    def with_filters(self, filtered: bool) -> "Requests":
        return self.replace(sampling=self.sampling.replace(filtered=filtered))


def within_budget(wanted: Int[Array, " rows"], budget: int | Array) -> Int[Array, " rows"]:
    """Serves the rows in order until the budget is spent."""
    return jnp.clip(budget - (jnp.cumsum(wanted) - wanted), 0, wanted)
