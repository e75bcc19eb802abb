"""Makes a `Recording` with an engine."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from sdjax._utils.checks import check_int
from sdjax.bench.recording import SAMPLING_FIELDS, Answer, RecordedTarget, Recording, overrun_after
from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.cache.pages import pages_for
from sdjax.chat.turns import Wishes
from sdjax.config import Name
from sdjax.frontend.llm_engine import LLMEngine
from sdjax.frontend.model_files import ModelFiles
from sdjax.frontend.outputs import Inbox, RequestState
from sdjax.llm import LLM
from sdjax.models import Decoder
from sdjax.ops.attention import FLOAT8
from sdjax.sampling_params import RequestOutputKind, SamplingParams
from sdjax.spec.proposer import LAST_OUTPUT
from sdjax.text.image_reader import Attachments

# With these the engine changes each draft on the host, by more than a recording holds.
_REVISE_DRAFTS = ("structured_outputs", "bad_words", "thinking_token_budget", "prediction")
_READ_AT_ONCE = 256


def record(
    llm: LLM,
    prompts: Any,
    params: SamplingParams | Sequence[SamplingParams] | None = None,
    path: Name | None = None,
    feature_layers: Sequence[int] = (),
) -> Recording:
    """Answers the prompts, and keeps all that `replay` needs to score a drafter on them.

    The target writes on for 63 tokens past each answer's end, since the last step's draft reaches there.

    Args:
        llm: The target's engine. It may have a drafter, which changes nothing but the time that this takes.
        prompts: A list of prompts as for `LLM.generate`, or of conversations as for `LLM.chat`.
        params: One for all prompts, or one for each. None takes the model's generation config.
        path: A file to save the recording in.
        feature_layers: The layers whose hidden states to keep, for a head that reads them. `replay` names the ones
            that a head lacks.

    Example:
        recording = bench.record(llm, ["The future of AI is"], SamplingParams(max_tokens=64), "answers.safetensors")
    """
    if not isinstance(llm, LLM):
        raise ValueError(f"llm must be an sdjax.LLM, not {type(llm).__name__}")
    engine = llm.llm_engine
    speculative = engine.options.speculative_config
    if speculative and speculative.drafts_shape_text:
        raise ValueError(
            f"under rejection_sample_method={speculative.rejection_sample_method!r} the text depends on the drafter, "
            "so no other drafter could be scored on it; record with the default rule, or with no drafter"
        )
    if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
        raise ValueError(f"path must name a file in a folder that exists, not {os.fspath(path)!r}")
    files = ModelFiles.read(dataclasses.replace(engine.options, skip_tokenizer_init=True))
    if not isinstance(feature_layers, list | tuple | range):
        raise ValueError(f"feature_layers must be a list of the target's layers, not {feature_layers!r}")
    last = files.config.num_layers
    layers = tuple(dict.fromkeys(check_int("each of feature_layers", one, LAST_OUTPUT, last) for one in feature_layers))
    requests = _prepare(engine, prompts, params)
    if layers and any(request.prompt.images for request in requests):
        raise ValueError("feature_layers cannot be recorded for prompts with images")

    weight_version = engine.weight_version
    _run(engine, requests)
    answers = _with_overruns(engine, requests)
    texts = [answer.tokens[: answer.length] for answer in answers] if layers else []
    dtype, features = engine.lend_models(functools.partial(_read_target, texts, layers, engine.options.caches_in_fp8))
    if layers:
        answers = [dataclasses.replace(answer, features=own) for answer, own in zip(answers, features, strict=True)]
    if engine.weight_version != weight_version:
        raise RuntimeError("the target's weights were changed while it was being recorded")

    recording = Recording(_describe(engine, files, dtype), answers, layers)
    if path is not None:
        recording.save(path)
    return recording


def _prepare(engine: LLMEngine, prompts: Any, params: Any) -> list[RequestState]:
    """Checks and tokenizes every request, before any of them runs."""
    prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if not prompts:
        raise ValueError("give at least one prompt")
    each = params if isinstance(params, list | tuple) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise ValueError(f"there are {len(prompts)} prompts but {len(each)} params; give one, or one per prompt")
    inbox = Inbox()
    requests = []
    for prompt, own in zip(prompts, each, strict=True):
        for name in _REVISE_DRAFTS:
            if getattr(own, name, None) not in (None, [], ""):
                raise ValueError(f"a request with {name} cannot be replayed, since the engine revises its drafts")
        resolved = engine.resolve(own, None)
        if isinstance(prompt, list | tuple):
            limit = resolved.params.truncate_prompt_tokens
            turn = engine.inputs.chats.turn(prompt, {"add_generation_prompt": True}, Wishes())
            prompt = resolved.tokenization.read_rendered(
                engine.inputs.reader, turn.text, limit, Attachments(turn.images)
            )
        requests.append(engine.prepare("recorded", prompt, resolved, inbox, RequestOutputKind.FINAL_ONLY))
    return requests


def _run(engine: LLMEngine, requests: list[RequestState]) -> None:
    """Runs requests that share an inbox to their ends."""
    try:
        engine.submit(requests)
        for request in requests:
            while not request.finished:
                engine.collect(request.inbox)
            request.raise_if_failed()
            for choice in request.choices:
                if choice.finish and choice.finish.reason == "abort":
                    raise RuntimeError(f"a request was aborted: {choice.finish.error or 'another caller ended it'}")
    finally:
        engine.abort(requests)


def _with_overruns(engine: LLMEngine, finished: list[RequestState]) -> list[Answer]:
    """Resumes each choice with its stops lifted, and returns it as an answer."""
    inbox = Inbox()
    pairs = []
    for request in finished:
        for choice in request.choices:
            given = choice.sequence
            length = len(given.prompt) + len(choice.tokens)
            params = dataclasses.replace(given.params, n=1, stop=None, trace=False, speculate=False)
            params.logprobs = params.prompt_logprobs = params.logprob_token_ids = None
            resumed = engine.prepare("overrun", request.prompt, params, inbox, RequestOutputKind.FINAL_ONLY)
            (further,) = resumed.choices
            further.tokens = list(choice.tokens)
            further.sequence = further.resumed()._replace(
                limit=length + overrun_after(length, engine.info.max_model_len),
                seed=given.seed,
                choice=given.choice,
                stop_ids=frozenset(),
            )
            pairs.append((choice, further, resumed if further.sequence.limit > length else None))
    _run(engine, [resumed for _, _, resumed in pairs if resumed])

    answers = []
    for choice, further, _ in pairs:
        given = choice.sequence
        parts = given.prompt, choice.tokens, further.tokens[len(choice.tokens) :]
        prompt, output, overrun = (np.array(part, np.int32) for part in parts)
        params = SamplingParams(**{name: getattr(given.params, name) for name in SAMPLING_FIELDS}, seed=given.seed)
        answers.append(Answer(prompt, output, overrun, params, given.choice, bool(given.images)))
    return answers


def _describe(engine: LLMEngine, files: ModelFiles, dtype: Any) -> RecordedTarget:
    options = engine.options
    is_local = os.path.exists(options.model)
    return RecordedTarget(
        model=os.path.abspath(options.model) if is_local else os.fspath(options.model),
        revision=options.revision,
        config=files.checkpoint.fields(),
        dtype=dtype,
        quantization=options.quantization,
        load_format=options.load_format,
        kv_cache_dtype=options.kv_cache_dtype,
        max_model_len=engine.info.max_model_len,
        eos_ids=sorted(engine.inputs.chats.eos_ids),
        suppressed_tokens=list(files.config.suppressed_tokens),
        is_updated=engine.weight_version > 0,
    )


def _read_target(
    texts: list[np.ndarray], layers: tuple[int, ...], caches_in_fp8: bool, target: Decoder, *drafting: Any
) -> tuple[str, list[np.ndarray]]:
    """Returns the target's type, and the inputs of its `layers` for each text. It runs where the weights are."""
    features = []
    if texts:
        pages = pages_for(max(map(len, texts)), Paging.page_size)
        cache = target.make_cache(Paging(1, pages, nodes=0, kv_dtype=FLOAT8 if caches_in_fp8 else None))
        table = np.arange(pages, dtype=np.int32)[None]
    for tokens in texts:
        parts = []
        for start in range(0, len(tokens), _READ_AT_ONCE):
            chunk = tokens[start : start + _READ_AT_ONCE]
            padded = np.pad(chunk, (0, _READ_AT_ONCE - len(chunk)))
            span = np.array([[start], [len(chunk)]], np.int32)
            cache, states = _read_chunk(target, cache, table, padded, span, layers)
            parts.append(np.asarray(states)[: len(chunk)])
        features.append(np.concatenate(parts))
    return target.dtype.name, features


@functools.partial(jax.jit, donate_argnums=1, static_argnums=5)
def _read_chunk(
    target: Decoder, cache: KVCache, table: Array, tokens: Array, span: Array, layers: tuple[int, ...]
) -> tuple[KVCache, Array]:
    start, count = span
    batch = TokenBatch.causal(Runs.of(count, len(tokens)), table, start, tokens)
    _, features, cache = target.extend(cache, batch, layers)
    return cache, features
