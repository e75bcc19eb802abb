"""Hands a step's logprobs to the requests that asked for them."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from sdjax.core.scheduling.sequence import Request
from sdjax.outputs import Logprob
from sdjax.spec.logprobs import LogprobBlock
from sdjax.text.detokenizer import Vocabulary


def record_logprobs(
    blocks: Sequence[LogprobBlock], by_row: Mapping[int, Request], vocabulary: Vocabulary | None
) -> None:
    """Entries are placed by position, so a recomputed one replaces its forerunner. A stop may leave some too many."""
    for block in blocks:
        columns = (np.asarray(column).tolist() for column in jax.tree.leaves(block))
        for row, position, token, logprob, rank, top_ids, top in zip(*columns, strict=True):
            request = by_row.get(row)
            if request is None or token < 0:  # At a dead end no token was sampled.
                continue
            index, params = position - request.prompt_length, request.params
            count = params.prompt_logprobs if index < 0 else params.logprobs
            entry = {token: Logprob(logprob, rank)}
            for place in range(min(count or 0, len(top))):
                entry[top_ids[place]] = Logprob(top[place], place + 1)
            if vocabulary and params.detokenize:
                for token_id, value in entry.items():
                    value.decoded_token = vocabulary.spell(token_id)
            if index < 0 and request.prompt_logprobs is not None:
                request.prompt_logprobs[position : position + 1] = [entry]
            elif request.logprobs is not None:
                request.logprobs[index:] = [entry]
