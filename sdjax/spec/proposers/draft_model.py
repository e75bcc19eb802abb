"""A smaller language model with the target's tokenizer drafts a chain, one token at a time."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models import Decoder
from sdjax.sampling import rejection, sample
from sdjax.spec.proposing import News, Proposer
from sdjax.spec.requests import NO_ROW, Requests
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
    independent: bool = False  # draws with noise of its own, for the standard rejection sampler; needs vocab_size

    @property
    def scratch(self) -> int:
        return self.depth - 1  # the last draft token is never fed back

    @property
    def distribution_size(self) -> int | None:
        return self.vocab_size if self.independent else None

    def init(self, weights: Decoder, paging: Paging) -> State:
        return State(
            weights.make_cache(paging),
            jnp.zeros(paging.rows, jnp.int32),
            jnp.full((paging.rows, self.depth), -1, jnp.int32),
            jnp.zeros((paging.rows, weights.config.hidden_size), weights.activation_dtype),
        )

    def reset(self, state: State, row: Array, cached: Array) -> State:
        return state.replace(absorbed=state.absorbed.at[row].set(cached), guessed=state.guessed.at[row].set(-1))

    def absorb(self, weights: Decoder, state: State, requests: Requests, news: News) -> State:
        row = requests.row
        start, guessed = (field.at[row].get(mode="clip") for field in (state.absorbed, state.guessed))
        # Right guesses are in the cache already. The last token always goes through: its hidden state starts a draft.
        positions = start[:, None] + jnp.arange(self.depth)[None, :]
        right = (guessed == requests.tokens_at(positions)) & (positions < requests.length[:, None] - 1)
        start += jnp.argmin(right, axis=1)
        goal = jnp.minimum(jnp.where(news.accepted.step.samples, requests.length, requests.computed), requests.capacity)
        runs = Runs.of(jnp.clip(goal - start, 0, news.allowance), len(news.features))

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
        # A request that is still catching up gets no draft.
        ready = ~requests.done & (state.absorbed.at[requests.row].get(mode="clip") == requests.length)
        rows, live = requests.num_rows, (~requests.done).sum()
        runs = Runs.of(ready.astype(jnp.int32), rows)

        def add_token(draft: Draft, hidden: Array, depth: Array | int) -> Draft:
            logits = weights.logits(hidden, live)[:, : self.vocab_size]
            context = requests.context(jnp.arange(rows), requests.length + depth, draft.tokens)
            if draft.distributions is None:
                token, prob = sample(logits, context, requests.rules, live)
            else:
                token, prob, q = rejection.propose(logits, context, requests.rules, live)
                draft = draft.replace(distributions=draft.distributions.at[:, depth, : q.shape[1]].set(q))
            probs = draft.probs.at[:, depth].set(jnp.nan_to_num(prob))
            return draft.replace(tokens=draft.tokens.at[:, depth].set(token), probs=probs)

        def grow(depth: Array, carry: tuple[KVCache, Draft]) -> tuple[KVCache, Draft]:
            cache, draft = carry
            batch = TokenBatch.causal(runs, requests.table, requests.length + depth, draft.tokens[runs.row, depth])
            hidden, _, cache = weights.extend(cache, batch)
            return cache, add_token(draft, hidden[runs.first], depth + 1)

        empty = jax.tree.map(jnp.zeros_like, requests.draft)
        first = add_token(empty, state.hidden.at[requests.row].get(mode="clip"), 0)
        cache, draft = jax.lax.fori_loop(0, self.depth - 1, grow, (state.cache, first))
        row, fed_back = jnp.where(ready, requests.row, NO_ROW), draft.tokens.at[:, -1].set(-1)
        state = state.replace(cache=cache, guessed=state.guessed.at[row].set(fed_back, mode="drop"))
        return draft.replace(count=jnp.where(ready, self.depth, 0)), state
