"""A smaller language model with the target's tokenizer drafts, one level at a time."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import NO_ROW, TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.models import Decoder
from sdjax.models.loading.loader import load_decoder
from sdjax.ops.backend import Backend
from sdjax.spec.draft import Draft
from sdjax.spec.proposer import News, per_request_state
from sdjax.spec.proposers.checkpoint import Drafter, DrafterCheckpoint
from sdjax.spec.proposers.expansion import AutoregressiveProposer, Expansion, Level, Reads
from sdjax.spec.requests import Requests


class State(struct.PyTreeNode):
    cache: KVCache
    absorbed: Int[Array, " rows"]  # how many of the request's tokens the cache holds
    guessed: Int[Array, "rows depth"]  # the tokens of a guessed path that it holds after those, then -1
    hidden: Float[Array, "rows hidden"]  # the final hidden state of the last absorbed token


@dataclasses.dataclass(frozen=True)
class DraftModel(AutoregressiveProposer):
    """Drafts with a language model, as in `DraftModel(depth=4)`. Its weights are a `Decoder`.

    Attributes:
        is_recurrent: The model has recurrent layers. Their states take in no guesses, and share no prefixes.
        sees_images: The model has a vision tower that takes the target's tiles.
    """

    is_recurrent: bool = False
    sees_images: bool = False

    @property
    def shares_prefixes(self) -> bool:
        return not self.is_recurrent

    @property
    def scratch(self) -> int:
        return self.expanded_nodes

    @per_request_state
    def init(self, weights: Decoder, paging: Paging) -> State:
        if weights.config.is_recurrent != self.is_recurrent:
            raise ValueError(f"this draft model needs DraftModel(..., is_recurrent={weights.config.is_recurrent})")
        return State(
            weights.make_cache(dataclasses.replace(paging, nodes=paging.rows * self.scratch, adds_levels=True)),
            jnp.zeros(paging.rows, jnp.int32),
            jnp.full((paging.rows, self.depth), -1, jnp.int32),
            jnp.zeros((paging.rows, weights.config.hidden_size), weights.activation_dtype),
        )

    def reset(self, state: State, row: Array, cached: Array) -> State:
        return state.replace(absorbed=state.absorbed.at[row].set(cached), guessed=state.guessed.at[row].set(-1))

    def absorb(self, weights: Decoder, state: State, requests: Requests, news: News) -> State:
        row = requests.row
        start, guessed = requests.rows_of((state.absorbed, state.guessed))
        # Right guesses are in the cache already. The last token always goes through: its hidden state starts a draft.
        positions = start[:, None] + jnp.arange(self.depth)[None, :]
        right = (guessed == requests.tokens_at(positions)) & (positions < requests.length[:, None] - 1)
        start += jnp.argmin(right, axis=1)
        runs = news.unabsorbed(requests, start)

        tokens = requests.tokens.at[runs.row, start[runs.row] + runs.index].get(mode="clip")
        batch = self._after_images(TokenBatch.causal(runs, requests.table, start, tokens, row), requests)
        hidden, _, cache = weights.extend(state.cache, news.images.into(batch) if news.images else batch)
        row = jnp.where(runs.counts > 0, row, NO_ROW)
        return State(
            cache,
            state.absorbed.at[row].set(start + runs.counts, mode="drop"),
            state.guessed.at[row].set(-1, mode="drop"),
            state.hidden.at[row].set(hidden[runs.first + runs.counts - 1], mode="drop"),
        )

    def reads(self, weights: Decoder, requests: int) -> Reads:
        return Reads((weights.layers, weights.head))

    def propose(self, weights: Decoder, state: State, requests: Requests) -> tuple[Draft, State]:
        def logits(hidden: Array, depth: Array, live: Array) -> Array:
            return weights.logits(hidden, live)

        # With one node to a level, what it expands lies in the cache as it would after being accepted.
        keeps_guesses = self.width_for(requests.num_rows) == 1 and not self.is_recurrent

        def advance(carry: tuple[KVCache, Array], parent: Array, level: Level) -> tuple[tuple[KVCache, Array], Array]:
            cache, guessed = carry
            hidden, _, cache = weights.extend(cache, self._after_images(level.batch, requests))
            if keeps_guesses:
                guessed = guessed.at[:, level.depth - 1].set(level.batch.tokens)
            return (cache, guessed), hidden

        absorbed, root = requests.rows_of((state.absorbed, state.hidden))
        no_guesses = jnp.full((requests.num_rows, self.depth), -1, jnp.int32)
        expansion = Expansion(root, logits, advance, (state.cache, no_guesses))
        draft, (cache, guessed) = self.grow(requests, expansion, ready=absorbed == requests.length)
        if keeps_guesses:
            row = jnp.where(draft.count > 0, requests.row, NO_ROW)
            state = state.replace(guessed=state.guessed.at[row].set(guessed, mode="drop"))
        return draft, state.replace(cache=cache)

    def _after_images(self, batch: TokenBatch, requests: Requests) -> TokenBatch:
        """Returns the batch with the positions that its rope gives the text after a prompt's images."""
        return batch.shifted(requests.rope_shift) if self.sees_images else batch


def recognizes(checkpoint: DrafterCheckpoint) -> bool:
    return True


def prepare(checkpoint: DrafterCheckpoint) -> Drafter:
    config = checkpoint.files.config()
    if (length := checkpoint.options.max_model_len or 0) > config.max_length:
        raise ValueError(f"the speculative max_model_len={length} exceeds its context of {config.max_length}")

    def load(dtype: np.dtype, backend: Backend) -> Decoder:
        rounding = checkpoint.options.rounding
        return load_decoder(checkpoint.files, config, dtype, backend, checkpoint.load_format, rounding)

    settings = checkpoint.proposer_settings(context=config.max_length)
    theirs = checkpoint.target.vision
    sees_images = bool(config.vision and theirs and config.vision.takes_tiles_of(theirs))
    return Drafter(DraftModel(**settings, is_recurrent=config.is_recurrent, sees_images=sees_images), load)
