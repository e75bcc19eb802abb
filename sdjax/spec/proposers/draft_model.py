"""A smaller language model with the target's tokenizer drafts a chain, one token at a time."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models import Decoder
from sdjax.sampling import sample
from sdjax.spec.accepting import Accepted
from sdjax.spec.proposing import Proposer
from sdjax.spec.requests import NO_ROW, Requests, within_budget
from sdjax.spec.tree import Draft


class State(struct.PyTreeNode):
    cache: KVCache
    absorbed: Int[Array, " rows"]  # how many of the request's tokens the cache holds
    guessed: Int[Array, "rows depth"]  # the draft tokens that it holds after those, then -1
    hidden: Float[Array, "rows hidden"]  # the final hidden state of the last absorbed token


@dataclasses.dataclass(frozen=True)
class DraftModel(Proposer):
    """Its weights are a `Decoder`."""

    vocab_size: int | None = None  # the target's, where the two vocabularies are padded differently

    @property
    def scratch(self) -> int:
        return self.depth - 1  # the last draft token is never fed back

    def init(self, weights: Decoder, paging: Paging) -> State:
        return State(
            weights.make_cache(paging),
            jnp.zeros(paging.rows, jnp.int32),
            jnp.full((paging.rows, self.depth), -1, jnp.int32),
            jnp.zeros((paging.rows, weights.config.hidden_size), weights.activation_dtype),
        )

    def reset(self, state: State, row: Array) -> State:
        return state.replace(absorbed=state.absorbed.at[row].set(0), guessed=state.guessed.at[row].set(-1))

    def absorb(self, weights: Decoder, state: State, requests: Requests, accepted: Accepted, features: Array) -> State:
        step, size, row = accepted.step, len(features), requests.row
        start, guessed = (field.at[row].get(mode="clip") for field in (state.absorbed, state.guessed))
        # Right guesses are in the cache already. The last token always goes through: its hidden state starts a draft.
        positions = start[:, None] + jnp.arange(self.depth)[None, :]
        right = (guessed == requests.tokens_at(positions)) & (positions < requests.length[:, None] - 1)
        start += jnp.argmin(right, axis=1)
        goal = jnp.minimum(jnp.where(step.samples, requests.length, requests.computed), requests.capacity)
        behind = jnp.where(requests.done | (step.known == 0), 0, goal - start)
        # Each request has its own part of the batch. The rest goes to those still behind, who draft once level.
        own = jnp.minimum(behind, step.known + step.nodes)
        runs = Runs.of(own + within_budget(behind - own, size - own.sum()), size)

        tokens = requests.tokens.at[runs.row, start[runs.row] + runs.index].get(mode="clip")
        hidden, _, cache = weights.extend(state.cache, TokenBatch.causal(runs, requests.table, start, tokens))
        row = jnp.where(runs.counts > 0, row, NO_ROW)
        return State(
            cache,
            state.absorbed.at[row].set(start + runs.counts, mode="drop"),
            state.guessed.at[row].set(-1, mode="drop"),
            state.hidden.at[row].set(hidden[runs.first + runs.counts - 1], mode="drop"),
        )

    def propose(self, weights: Decoder, state: State, requests: Requests) -> tuple[Draft, State]:
        ready = ~requests.done & (state.absorbed.at[requests.row].get(mode="clip") == requests.length)
        runs = Runs.of(ready.astype(jnp.int32), requests.num_rows)

        def pick(hidden: Array, position: Array) -> tuple[Array, Array]:
            live = (~requests.done).sum()
            return sample(weights.logits(hidden, live)[:, : self.vocab_size], requests.sampling, position, live)

        def grow(carry: tuple[KVCache, Array], depth: Array) -> tuple[tuple[KVCache, Array], tuple[Array, Array]]:
            cache, token = carry
            position = requests.length + depth
            hidden, _, cache = weights.extend(cache, TokenBatch.causal(runs, requests.table, position, token[runs.row]))
            token, prob = pick(hidden[runs.first], position + 1)
            return (cache, token), (token, prob)

        token, prob = pick(state.hidden.at[requests.row].get(mode="clip"), requests.length)
        (cache, _), (tokens, probs) = jax.lax.scan(grow, (state.cache, token), jnp.arange(self.depth - 1))
        tokens, probs = jnp.column_stack([token, tokens.T]), jnp.nan_to_num(jnp.column_stack([prob, probs.T]))
        guessed = state.guessed.at[jnp.where(ready, requests.row, NO_ROW)].set(tokens.at[:, -1].set(-1), mode="drop")
        return Draft(tokens, probs, jnp.where(ready, self.depth, 0)), state.replace(cache=cache, guessed=guessed)
