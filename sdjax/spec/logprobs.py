"""Logprobs of what a step has just committed: prompt tokens and new ones alike, a fixed number of them at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sdjax.cache.batch import Runs
from sdjax.ops.linear import Matrix
from sdjax.ops.unembedding import for_rows
from sdjax.platform.control import map_rows, only_if
from sdjax.sampling import Context, process
from sdjax.sampling.masks import Masks
from sdjax.spec.batch import Accepted
from sdjax.spec.requests import Requests


class Logprobs(NamedTuple):
    """A chosen token's log-probability and rank, and beside it the likeliest tokens or the named ones."""

    token: Int[Array, " n"]
    chosen: Float[Array, " n"]
    rank: Int[Array, " n"]  # from 1
    top_ids: Int[Array, "n top"]
    top: Float[Array, "n top"]
    top_ranks: Int[Array, "n top"]


class CommittedLogprobs(NamedTuple):
    row: Int[Array, " size"]  # -1 is padding, which comes last
    position: Int[Array, " size"]
    values: Logprobs


def committed_logprobs(
    head: Matrix,
    hidden: Float[Array, "tokens hidden"],
    requests: Requests,
    accepted: Accepted,
    for_prompt: Bool[Array, " rows"],
    for_output: Bool[Array, " rows"],
    named_ids: Int[Array, "rows named"],
    skip: Int[Array, ""],
    size: int,
    top: int,
    processed: bool,
    masks: Masks | None = None,
) -> CommittedLogprobs:
    """Returns the logprobs of `size` committed positions after the first `skip`, each with its `top` likeliest tokens.

    A row's `named_ids`, which are padded with -1, take the place of the likeliest at its new positions.

    `hidden` is the step's, and `requests` are as `commit` left them. The output projection runs again, on these rows
    only. That bounds the memory by `size`, and keeps all of this out of the programs that other requests run.
    """
    step = accepted.step
    in_prompt = jnp.where(for_prompt, jnp.clip(requests.prompt_length - 1 - step.start, 0, step.known), 0)
    new = jnp.where(for_output & step.samples, requests.length - step.start - step.known, 0)
    runs = Runs.of(in_prompt + new, size, skip)
    row = runs.row
    depth = runs.index - in_prompt[row]  # It is negative in the prompt.
    position = step.start[row] + jnp.where(depth < 0, runs.index + 1, step.known[row] + depth)
    head = for_rows(head, row)
    logits = head.apply(hidden.at[accepted.batch_index(row, position - 1)].get(mode="clip"), runs.total)
    if processed and masks:
        masked = masks.apply(logits, row, accepted.path.at[row, jnp.maximum(depth, 0)].get(mode="clip"))
        logits = jnp.where(depth[:, None] >= 0, masked, logits)

    def describe(logits: Array, token: Array, is_new: Array, named: Array, context: Context) -> Logprobs:
        if processed:
            logits = jnp.where(is_new[:, None], process(logits, context, requests.processors), logits)
        total = jax.nn.logsumexp(logits, axis=1, keepdims=True)
        chosen = jnp.take_along_axis(logits, token[:, None], 1, mode="clip")
        best, best_ids = jax.lax.top_k(logits, top) if top else (logits[:, :0], token[:, None][:, :0])
        best_ranks = jnp.broadcast_to(jnp.arange(1, top + 1), best_ids.shape)
        likeliest: tuple[Array, ...] = best_ids, best, best_ranks
        ids, values, ranks = only_if((named >= 0).any(), lambda kept: _with_named(kept, named, logits), likeliest)
        return Logprobs(token, (chosen - total)[:, 0], 1 + (logits > chosen).sum(1), ids, values - total, ranks)

    tokens = requests.tokens.at[row, position].get(mode="clip")
    context = requests.context(row, position, row[:, None])
    is_new = depth >= 0
    named = jnp.where(is_new[:, None], named_ids.at[row].get(mode="clip"), -1)
    values = map_rows(describe, runs.total, logits, tokens, is_new, named, context)
    return CommittedLogprobs(jnp.where(runs.live, row, -1), position, values)


def _with_named(
    likeliest: tuple[Array, ...], named: Int[Array, "n named"], logits: Float[Array, "n vocab"]
) -> tuple[Array, ...]:
    """Returns the ids, logits and ranks of the likeliest tokens, with those of each named token in its column."""
    values = jnp.take_along_axis(logits, jnp.maximum(named, 0), 1)
    ranks = 1 + (logits[:, None, :] > values[:, :, None]).sum(2)
    width = named.shape[1]
    pairs = zip(likeliest, (named, values, ranks), strict=True)
    return tuple(old.at[:, :width].set(jnp.where(named >= 0, new, old[:, :width])) for old, new in pairs)
