"""The running requests as the device holds them: one fixed row each."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import NO_ROW, put_rows
from sdjax.cache.paged import KVCache
from sdjax.sampling import Context, LogitsProcessors, Sampling
from sdjax.sampling.processors import MAX_BAD_WORD_TOKENS, History
from sdjax.spec.draft import Draft


class DraftBudget(struct.PyTreeNode):
    """How much the planner lets the draft model draft. It is there only while drafting."""

    use_draft_model: Bool[Array, " all_rows"]  # whom it drafts for, by `row`
    p_min: Float[Array, ""]  # a path that is less likely than this does not pay for another level
    p_cut: Float[Array, ""]  # a node that is less likely than this is seldom verified
    depth: int = struct.field(pytree_node=False)  # the most levels; 0 leaves only the model-free drafters


class Requests(struct.PyTreeNode):
    """A table of requests, in which each array has a row for each. `start` makes one.

    computed < length always holds: the last token has not been through the target, and is its draft's root.
    """

    row: Int[Array, " rows"]  # each request's index in `processors` and in a proposer's state; `take` preserves it
    scope: Int[Array, " rows"]  # Requests may learn from each other's text only if theirs are equal.
    tokens: Int[Array, "rows width"]  # the prompt, then the output; max_model_len + 1 wide
    length: Int[Array, " rows"]  # how many tokens there are
    prompt_length: Int[Array, " rows"]
    computed: Int[Array, " rows"]  # how many of them are in the target's cache
    limit: Int[Array, " rows"]  # the length at which the request ends
    stop_ids: Int[Array, "rows ids"]  # padded with -1
    done: Bool[Array, " rows"]  # a stop or the limit was reached, or the row is unused; steps leave it alone
    sampling: Sampling
    table: Int[Array, "rows pages"]  # the request's pages, in the target's pool and the drafter's alike
    capacity: Int[Array, " rows"]  # how many slots those pages have
    draft: Draft  # what the next step verifies
    processors: LogitsProcessors  # too large to copy, so `take` shares them whole
    budget: DraftBudget | None = None
    cache: KVCache | None = None  # The target's is here while a proposer that `reads_cache` drafts.
    adapter: Int[Array, " rows"] | None = None  # In an engine with LoRA, this is each request's slot, or -1.
    rope_shift: Int[Array, " rows"] | None = None  # A multimodal rope adds this to positions after the last image.

    @property
    def num_rows(self) -> int:
        return len(self.row)

    @property
    def last_token(self) -> Int[Array, " rows"]:
        return self.tokens_at(self.length[:, None] - 1)[:, 0]

    def rows_of(self, state: Any) -> Any:
        """Returns these requests' rows of an array that is indexed by `row`, or of each array in a pytree."""
        return _take_rows(state, self.row)

    def tokens_at(self, positions: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
        """Returns each request's tokens at its own positions. Those past its length mean nothing."""
        return jnp.take_along_axis(self.tokens, positions, axis=1, mode="clip")

    def context(self, row: Int[Array, " n"], position: Int[Array, " n"], path: Int[Array, "n depth"]) -> Context:
        """Returns what is needed to sample each row's token at `position`, with `path` after the committed tokens.

        The position may also be that of a token which the last step committed.
        """
        length = self.length[row, None]
        path = jnp.pad(path, ((0, 0), (0, 1)))

        def text(at: Array) -> Array:
            committed = self.tokens.at[row[:, None], at].get(mode="clip")
            return jnp.where(at < length, committed, jnp.take_along_axis(path, at - length, 1, mode="clip"))

        behind = position[:, None] + jnp.arange(1 - MAX_BAD_WORD_TOKENS, 0)[None, :]
        recent = jnp.where(behind >= self.prompt_length[row, None], text(behind), -1)
        ahead = position[:, None] - length
        offset = jnp.arange(self.draft.tokens.shape[1] + 1)[None, :]
        change = jnp.where(offset < jnp.abs(ahead), jnp.sign(ahead), 0)
        history = History(recent, text(length + jnp.minimum(ahead, 0) + offset), change)
        return Context(self.sampling.take(row), self.row[row], position, history)

    def take(self, index: Int[Array, " n"]) -> "Requests":
        """Returns some of the rows. An index past the end gives a padding row, which is done."""
        whole = {"processors": self.processors, "budget": self.budget, "cache": self.cache}
        taken = _take_rows(self.replace(**dict.fromkeys(whole)), index)
        real = index < self.num_rows
        return taken.replace(row=jnp.where(real, taken.row, NO_ROW), done=taken.done | ~real, **whole)

    def put(self, index: Int[Array, " n"], rows: "Requests") -> "Requests":
        """Writes back rows that `take` gave. An index past the end is dropped."""
        written = put_rows(self.replace(processors=None), index, rows.replace(processors=None))
        return written.replace(processors=rows.processors or self.processors)

    def with_filters(self, filtered: bool) -> "Requests":
        return self.replace(sampling=self.sampling.replace(filtered=filtered))


def within_budget(wanted: Int[Array, " rows"], budget: int | Array) -> Int[Array, " rows"]:
    """Returns what each row gets, if the rows are served in order until the budget is spent."""
    return jnp.clip(budget - (jnp.cumsum(wanted) - wanted), 0, wanted)


def _take_rows(tree: Any, index: Array) -> Any:
    return jax.tree.map(lambda field: field.at[index].get(mode="clip"), tree)
