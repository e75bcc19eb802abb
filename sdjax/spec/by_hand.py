"""Sets requests up for stepping by hand, with no engine."""

import secrets
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sdjax._utils.checks import check_prompt, note_no_effect
from sdjax.cache.paged import KVCache, Paging
from sdjax.models import Decoder, DecoderConfig
from sdjax.sampling_params import SamplingParams
from sdjax.spec.proposer import Proposer, check_settings
from sdjax.spec.requests import Requests
from sdjax.spec.row_format import STOP_IDS, RowFormat


def start(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams,
    proposer: Proposer | None = None,
    weights: Any = None,
    page_size: int = 16,
) -> tuple[KVCache, Requests, Any]:
    """Sets prompts up for stepping by hand.

        cache, requests, state = start(model, [[1, 2, 3]], SamplingParams(max_tokens=8), Ngram(4))

    Args:
        model: The target, from `load_model`.
        prompts: Each prompt's token ids.
        params: A request ends at their `max_tokens` or one of their `stop_token_ids`; put the EOS id there.
        proposer: What drafts, or None for plain decoding.
        weights: The proposer's, as `load_drafter` returns them.
        page_size: The tokens in a page of the KV cache.

    Returns:
        An empty KV cache, the requests with all the pages that they can need, and the proposer's state.
    """
    if proposer:
        check_settings(proposer, model.config)
    requests = first_rows(model.config, prompts, params, proposer, page_size)
    paging = Paging(requests.num_rows, requests.table.size, page_size)
    return model.make_cache(paging), requests, proposer.init(weights, paging) if proposer else ()


def first_rows(
    config: DecoderConfig,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams,
    proposer: Proposer | None,
    page_size: int,
) -> Requests:
    """Checks the prompts and parameters, and returns the requests of `start`."""
    context, vocab_size = config.max_length, config.vocab_size
    params = params.checked(vocab_size)
    prompts = [check_prompt(prompt, vocab_size, context) for prompt in prompts]
    stop_ids = params.stop_token_ids or ()
    if not prompts or len(stop_ids) > STOP_IDS:
        raise ValueError(f"start takes at least one prompt and at most {STOP_IDS} stop_token_ids")
    on_host = params.n > 1 or params.stop or params.bad_words or params.structured_outputs or params.trace
    if on_host or (params.logprobs, params.prompt_logprobs, params.thinking_token_budget) != (None, None, None):
        raise ValueError(
            "n, stop, bad_words, structured_outputs, thinking_token_budget, logprobs and trace are the engine's work; "
            "use LLM for them"
        )
    unused = {"prediction": params.prediction, "truncate_prompt_tokens": params.truncate_prompt_tokens}
    note_no_effect(unused, "outside the engine")
    if proposer and not params.speculate:
        note_no_effect({"speculate": False}, "outside the engine")
    limits = [params.length_limit(len(prompt), context) for prompt in prompts]
    longest = min(context, max(limits) + (proposer.depth if proposer else 0))
    form = RowFormat(longest, page_size, vocab_size, proposer, suppressed=config.suppressed_tokens)

    def row(prompt: Sequence[int], limit: int) -> Requests:
        seed = secrets.randbits(64) if params.seed is None else params.seed
        processors = form.processors(prompt, len(prompt), params, stop_ids, ())
        return form.row(prompt, len(prompt), limit, params, (seed, 0), stop_ids).replace(processors=processors)

    rows, width = len(prompts), form.table_width
    requests = jax.tree.map(lambda *fields: np.concatenate(fields), *map(row, prompts, limits)).replace(
        row=np.arange(rows, dtype=np.int32),
        table=np.arange(rows * width, dtype=np.int32).reshape(rows, width),
        capacity=np.full(rows, width * page_size, np.int32),
    )
    return jax.device_put(requests)
