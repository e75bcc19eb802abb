"""Turns prompts and sampling parameters into rows of `Requests`, on the host."""

import dataclasses
import hashlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from sdjax.cache.pages import pages_for
from sdjax.ops.dispatch import NO_KERNELS, Backend
from sdjax.sampling import LogitsProcessors, Sampling
from sdjax.sampling.processors import ANY, MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS
from sdjax.sampling_params import SamplingParams
from sdjax.spec.draft import Draft
from sdjax.spec.proposer import Proposer
from sdjax.spec.requests import Requests

STOP_IDS = 8  # The device stops early at this many of a request's stop ids. The host checks all of them.


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """The shapes of an engine's rows. The arrays that it makes are NumPy's, or with xp=jnp JAX's."""

    max_model_len: int
    page_size: int
    vocab_size: int
    proposer: Proposer | None
    has_adapters: bool = False
    suppressed: tuple[int, ...] = ()
    shifts_rope: bool = False
    backend: Backend = NO_KERNELS

    @property
    def table_width(self) -> int:
        return table_width(self.max_model_len, self.page_size, self.proposer)

    def unused(self, rows: int, xp: Any = np) -> Requests:
        """Returns rows with no requests in them, and no `processors`."""

        def full(*shape: int, value: Any = 0, dtype: Any = np.int32) -> Any:
            return xp.full((rows, *shape), value, dtype)

        proposer = self.proposer
        nodes, size = (proposer.nodes, proposer.distribution_size) if proposer else (0, None)
        return Requests(
            row=xp.arange(rows, dtype=np.int32),
            scope=full(),
            tokens=full(self.max_model_len + 1),
            length=full(value=1),
            prompt_length=full(),
            computed=full(),
            limit=full(),
            stop_ids=full(STOP_IDS, value=-1),
            done=full(value=True, dtype=bool),
            sampling=Sampling(
                key=full(2, dtype=np.uint32),
                temperature=full(dtype=np.float32),
                top_k=full(),
                top_p=full(value=1, dtype=np.float32),
                min_p=full(dtype=np.float32),
                has_logits_processors=full(dtype=bool),
                suppressed=self.suppressed,
                backend=self.backend,
            ),
            table=full(self.table_width),
            capacity=full(),
            draft=Draft(
                tokens=full(nodes),
                probs=full(nodes, dtype=np.float32),
                count=full(),
                parents=full(nodes) if proposer and proposer.branches else None,
                distributions=full(nodes, size, dtype=np.float32) if size else None,
                has_fresh_noise=bool(proposer and proposer.has_fresh_noise),
            ),
            processors=None,  # type: ignore[arg-type]
            adapter=full(value=-1) if self.has_adapters else None,
            rope_shift=full() if self.shifts_rope else None,
        )

    def no_processors(self, rows: int, xp: Any = np) -> LogitsProcessors:
        """Returns logits processors that change nothing."""
        table = (rows, self.vocab_size)
        return LogitsProcessors(
            bias=xp.zeros(table, np.float32),
            stops=xp.zeros(table, bool),
            in_prompt=xp.zeros(table, bool),
            counts=xp.zeros(table, np.int32),
            penalties=xp.ones((rows, 3), np.float32),
            min_length=xp.zeros(rows, np.int32),
            bad_words=xp.full((rows, MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS), ANY, np.int32),
        )

    def row(
        self,
        tokens: Sequence[int],
        prompt_length: int,
        limit: int,
        params: SamplingParams,
        seed: tuple[int, int],
        stop_ids: Collection[int],
    ) -> Requests:
        """Returns one request's row, with no pages yet. `seed` is the request's seed and the choice's index."""
        new: Any = self.unused(1)
        new.length[0] = len(tokens)
        new.prompt_length[0] = prompt_length
        new.limit[0] = limit
        new.done[0] = False
        new.tokens[0, : len(tokens)] = tokens
        stops = sorted(stop_ids)[:STOP_IDS]
        new.stop_ids[0, : len(stops)] = stops
        sampling = new.sampling
        # Hashed, so that neighbouring seeds have unrelated keys.
        sampling.key[0] = np.frombuffer(hashlib.blake2s(b"%d %d" % seed, digest_size=8).digest(), "<u4")
        sampling.has_logits_processors[0] = params.has_logits_processors
        if not params.is_greedy:
            sampling.temperature[0] = params.temperature
            sampling.top_p[0] = params.top_p
            sampling.min_p[0] = params.min_p
            sampling.top_k[0] = min(params.top_k, self.vocab_size)
        return new

    def processors(
        self,
        tokens: Sequence[int],
        prompt_length: int,
        params: SamplingParams,
        stop_ids: Collection[int],
        bad_words: Sequence[Sequence[int]],
        end_ids: Collection[int] = (),
    ) -> LogitsProcessors:
        """Returns one request's logits processors. `tokens` are its prompt and its output so far.

        `stop_ids` are masked until min_tokens, and `end_ids` are allowed beside allowed_token_ids.
        """
        new: Any = self.no_processors(1)
        if params.allowed_token_ids:
            new.bias[0] = -np.inf
            new.bias[0, list(params.allowed_token_ids)] = 0
            new.bias[0, [token for token in end_ids if token < self.vocab_size]] = 0
        if params.logit_bias:
            new.bias[0, list(params.logit_bias)] += list(params.logit_bias.values())
        new.stops[0, [token for token in stop_ids if token < self.vocab_size]] = True
        new.in_prompt[0, list(tokens[:prompt_length])] = True
        np.add.at(new.counts[0], list(tokens[prompt_length:]), 1)
        new.penalties[0] = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        new.min_length[0] = prompt_length + params.min_tokens
        for place, word in zip(new.bad_words[0], bad_words, strict=False):
            place[-len(word) :] = word
        return new


def table_width(max_model_len: int, page_size: int, proposer: Proposer | None) -> int:
    """Returns the most pages that a request can hold."""
    return pages_for(max_model_len + (max(proposer.nodes, proposer.scratch) if proposer else 0), page_size)
