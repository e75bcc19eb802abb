"""Turns prompts and sampling parameters into rows of `Requests`, on the host."""

import dataclasses
import hashlib
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from sdjax.cache.allocator import pages_for
from sdjax.cache.paged import KVCache, Paging
from sdjax.models import Decoder
from sdjax.params import SamplingParams
from sdjax.sampling import Sampling
from sdjax.spec.proposing import Proposer
from sdjax.spec.requests import Requests
from sdjax.spec.tree import Draft

_STOP_IDS = 8  # the device stops early at these; the engine checks all of a request's on the host


@dataclasses.dataclass(frozen=True)
class RowFormat:
    max_model_len: int
    page_size: int
    proposer: Proposer | None

    @property
    def nodes(self) -> int:
        return self.proposer.nodes if self.proposer else 0

    @property
    def table_width(self) -> int:
        scratch = max(self.nodes, self.proposer.scratch) if self.proposer else 0
        return pages_for(self.max_model_len + scratch, self.page_size)

    def unused(self, rows: int) -> Requests:
        def ints(*shape: int, fill: int = 0) -> Any:
            return np.full((rows, *shape), fill, np.int32)

        parents = ints(self.nodes) if self.proposer and self.proposer.branches else None
        row: Any = np.arange(rows, dtype=np.int32)
        return Requests(
            row=row,
            tokens=ints(self.max_model_len + 1),
            length=ints(fill=1),
            computed=ints(),
            limit=ints(),
            stop_ids=ints(_STOP_IDS, fill=-1),
            done=ints() == 0,
            speculate=ints() == 0,
            sampling=Sampling(
                ints(2).astype(np.uint32), ints().astype(np.float32), ints(), ints(fill=1).astype(np.float32)
            ),
            table=ints(self.table_width),
            capacity=ints(),
            draft=Draft(ints(self.nodes), ints(self.nodes).astype(np.float32), ints(), parents),
        )

    def row(
        self, row: int, tokens: Sequence[int], limit: int, params: SamplingParams, seed: int, stop_ids: Iterable[int]
    ) -> Requests:
        """One request that has no pages yet."""
        new: Any = self.unused(1)
        new.row[0], new.length[0], new.limit[0] = row, len(tokens), limit
        new.done[0], new.speculate[0] = False, params.speculate
        new.tokens[0, : len(tokens)] = tokens
        stops = sorted(stop_ids)[:_STOP_IDS]
        new.stop_ids[0, : len(stops)] = stops
        # Hashed, so that neighbouring seeds have unrelated keys.
        new.sampling.key[0] = np.frombuffer(hashlib.blake2s(b"%d" % seed, digest_size=8).digest(), "<u4")
        if not params.is_greedy:
            new.sampling.temperature[0], new.sampling.top_p[0] = params.temperature, params.top_p
            new.sampling.top_k[0] = min(params.top_k, 2**31 - 1)
        return new


def length_limit(prompt_length: int, max_tokens: int | None, max_model_len: int) -> int:
    """A prompt that fills the context still yields one token."""
    return prompt_length + max(1, min(max_model_len - prompt_length, max_tokens or max_model_len))


def check_prompt(tokens: Any, vocab_size: int, max_model_len: int) -> list[int]:
    """JAX would clamp a bad id silently."""
    if isinstance(tokens, str | bytes | dict) or not hasattr(tokens, "__len__"):
        raise ValueError(f"prompt_token_ids must be a list of integers, not {type(tokens).__name__}")
    if not len(tokens):
        raise ValueError("the prompt is empty; give at least one token")
    if len(tokens) > max_model_len:
        raise ValueError(f"the prompt has {len(tokens)} tokens, more than max_model_len={max_model_len}; shorten it")
    ids = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < vocab_size:
            raise ValueError(
                f"token id {token!r} is outside the vocabulary; ids are integers from 0 to {vocab_size - 1}"
            )
    return [int(token) for token in ids]


def start(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams,
    proposer: Proposer | None = None,
    weights: Any = None,
    page_size: int = 16,
) -> tuple[KVCache, Requests, Any]:
    """For stepping by hand: an empty cache, the requests with all the pages they can need, and the proposer's state.

    A request ends at `params.max_tokens` or one of `params.stop_token_ids`; put the EOS id there.
    """
    params, context = params.clone(), model.config.max_length
    prompts = [check_prompt(prompt, model.config.vocab_size, context) for prompt in prompts]
    if not prompts or len(params.stop_token_ids or ()) > _STOP_IDS:
        raise ValueError(f"start takes at least one prompt and at most {_STOP_IDS} stop_token_ids")
    limits = [length_limit(len(prompt), params.max_tokens, context) for prompt in prompts]
    form = RowFormat(min(context, max(limits) + (proposer.depth if proposer else 0)), page_size, proposer)
    rows = [
        form.row(
            i,
            prompt,
            limit,
            params,
            secrets.randbits(64) if params.seed is None else params.seed,
            params.stop_token_ids or (),
        )
        for i, (prompt, limit) in enumerate(zip(prompts, limits, strict=True))
    ]
    paging = Paging(len(rows), len(rows) * form.table_width, page_size)
    requests = jax.tree.map(lambda *fields: np.concatenate(fields), *rows).replace(
        table=np.arange(paging.num_pages, dtype=np.int32).reshape(len(rows), -1),
        capacity=np.full(len(rows), form.table_width * page_size, np.int32),
    )
    return model.make_cache(paging), jax.device_put(requests), proposer.init(weights, paging) if proposer else ()
