"""The running requests as the device holds them: one fixed row each."""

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
    """The planner's word to a drafter that costs time. It is there only while drafting."""

    use_draft_model: Bool[Array, " all_rows"]  # whom it drafts for, by `row`
    p_min: Float[Array, ""]  # a path that is less likely than this does not pay for another level
    depth: int = struct.field(pytree_node=False)  # the most levels; 0 leaves only the lookups


class Requests(struct.PyTreeNode):
    """computed < length always holds: the last token has not been through the target, and is its draft's root."""

    row: Int[Array, " rows"]  # each request's place in the rules and in a proposer's state, which `take` preserves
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

    @property
    def num_rows(self) -> int:
        return len(self.row)

    def tokens_at(self, positions: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
        return jnp.take_along_axis(self.tokens, positions, axis=1, mode="clip")

    def context(self, row: Int[Array, " n"], position: Int[Array, " n"], path: Int[Array, "n depth"]) -> Context:
        """For sampling each row's token at `position`, with the draft tokens of `path` after the committed ones.

        The position may also be that of a token which the last step committed.
        """
        length, path = self.length[row, None], jnp.pad(path, ((0, 0), (0, 1)))

        def text(at: Array) -> Array:
            committed = self.tokens.at[row[:, None], at].get(mode="clip")
            return jnp.where(at < length, committed, jnp.take_along_axis(path, at - length, 1, mode="clip"))

        behind = position[:, None] + jnp.arange(1 - MAX_BAD_WORD_TOKENS, 0)[None, :]
        recent = jnp.where(behind >= self.prompt_length[row, None], text(behind), -1)
        ahead, offset = position[:, None] - length, jnp.arange(self.draft.tokens.shape[1] + 1)[None, :]
        change = jnp.where(offset < jnp.abs(ahead), jnp.sign(ahead), 0)
        history = History(recent, text(length + jnp.minimum(ahead, 0) + offset), change)
        return Context(self.sampling.take(row), self.row[row], position, history)

    def take(self, index: Int[Array, " n"]) -> "Requests":
        """Some of the rows. An index past the end gives a padding row, which is done."""
        whole = {"processors": self.processors, "budget": self.budget, "cache": self.cache}
        taken = jax.tree.map(lambda field: field.at[index].get(mode="clip"), self.replace(**dict.fromkeys(whole)))
        real = index < self.num_rows
        return taken.replace(row=jnp.where(real, taken.row, NO_ROW), done=taken.done | ~real, **whole)

    def put(self, index: Int[Array, " n"], rows: "Requests") -> "Requests":
        return put_rows(self.replace(processors=None), index, rows.replace(processors=None)).replace(
            processors=rows.processors or self.processors
        )

    def with_filters(self, filtered: bool) -> "Requests":
        return self.replace(sampling=self.sampling.replace(filtered=filtered))


def within_budget(wanted: Int[Array, " rows"], budget: int | Array) -> Int[Array, " rows"]:
    """Serves the rows in order until the budget is spent."""
    return jnp.clip(budget - (jnp.cumsum(wanted) - wanted), 0, wanted)
