"""Tunes an engine's drafter on the text that the engine has just written."""

import functools
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdjax._utils.checks import check_float, check_int, check_prompt
from sdjax.async_llm import AsyncLLM
from sdjax.core.messages import Adapter
from sdjax.frontend.llm_engine import LLMEngine
from sdjax.llm import LLM
from sdjax.models import Decoder
from sdjax.models.adapters import bank_of
from sdjax.outputs import RequestOutput
from sdjax.spec.proposers.eagle3 import Eagle3Layers
from sdjax.spec.proposers.mtp import MTPLayers
from sdjax.train.corpus import Sequences
from sdjax.train.learning import Frozen, Learner, columns_for, optimizer_state, usual_sizes
from sdjax.train.students.base import Params
from sdjax.train.students.live import WRONG_DRAFTER, LiveDrafter
from sdjax.train.teacher import Conversation, read_states

logger = logging.getLogger(__name__)

_LENGTH = 512  # Texts are laid end to end, in sequences of this many tokens.
_PROMPT_TOKENS = 256  # The drafter sees this much of a prompt's end.
_HELD_OUT_TOKENS = 2**14
_WARMUP_STEPS = 5


class RefreshResult(NamedTuple):
    """The acceptance before and after: the share of a greedy chain's three tokens, on outputs that were held out."""

    before: float
    after: float


class _Rollout(NamedTuple):
    tokens: np.ndarray
    answer: int  # The output starts here.
    adapter: Adapter | None


class _Settings(NamedTuple):
    steps: int
    learning_rate: float
    batch_size: int | None
    seed: int
    max_lora_rank: int


def refresh(
    llm: LLM | AsyncLLM | LLMEngine,
    outputs: Iterable[RequestOutput],
    steps: int = 50,
    *,
    learning_rate: float = 0.005,
    batch_size: int | None = None,
    seed: int = 0,
) -> RefreshResult:
    """Teaches the live drafter, EAGLE-3 or an MTP head, what the target now makes of these outputs.

    The outputs of a tenth of the prompts are held out. If the drafter gets no better on those, it stays as it was.

        outputs = llm.generate(prompts, params)
        before, after = refresh(llm, outputs)

    Args:
        llm: The engine whose drafter is tuned.
        outputs: What its `generate` or `chat` returned, for at least two prompts.
        steps: The optimiser's steps.
        learning_rate: The peak rate of the Muon optimiser.
        batch_size: Sequences in a step. By default there are 2 on a CPU and 16 on a GPU.
        seed: Chooses what is held out, and the order of the rest.
    """
    engine = llm.llm_engine if isinstance(llm, LLM | AsyncLLM) else llm
    if not isinstance(engine, LLMEngine):
        raise ValueError(f"refresh takes an LLM, an AsyncLLM or an LLMEngine, not {type(llm).__name__}")
    # This is checked before `lend_models`, which empties the caches.
    if engine.info.drafter_class not in (Eagle3Layers.__name__, MTPLayers.__name__):
        raise ValueError(WRONG_DRAFTER)
    settings = _Settings(
        check_int("steps", steps, 1),
        check_float("learning_rate", learning_rate, 0, open_below=True),
        None if batch_size is None else check_int("batch_size", batch_size, 1, 2**12),
        check_int("seed", seed, 0, 2**32 - 1),
        engine.options.lora_rank,
    )
    held_out, learned = _rollouts(engine, outputs, np.random.default_rng(seed))
    result, tensors = engine.lend_models(functools.partial(_tune, held_out, learned, settings))
    if tensors:
        engine.update_weights(tensors, draft=True)
    else:
        logger.warning("The drafter stays as it was, since it got no better; try more outputs or a lower learning_rate")
    return result


def _rollouts(engine: LLMEngine, outputs: Any, rng: np.random.Generator) -> tuple[list[_Rollout], list[_Rollout]]:
    """Returns those that are held out and those to learn from, each in a random order."""
    given = list(outputs) if isinstance(outputs, Iterable) else [outputs]
    reader = engine.inputs.reader
    resolve_adapter = engine.adapters.resolver()
    by_prompt: dict[tuple[int, ...], list[_Rollout]] = {}
    for result in given:
        if not isinstance(result, RequestOutput):
            raise ValueError(f"outputs must be those of generate or chat, not {type(result).__name__}")
        lora = resolve_adapter(result.lora_request)
        prompt = tuple(result.prompt_token_ids)
        if reader.images.are_among(prompt):
            raise ValueError("refresh cannot learn from a prompt with an image, since an output does not keep that")
        for output in result.outputs:
            if len(output.token_ids) > 1:
                tokens = check_prompt([*prompt, *output.token_ids], reader.vocab_size, reader.max_model_len + 1)
                rollout = _Rollout(np.array(tokens, np.int32), len(prompt), lora.adapter if lora else None)
                by_prompt.setdefault(prompt, []).append(rollout)
    if len(by_prompt) < 2:
        raise ValueError("refresh needs outputs of several tokens for at least two prompts, since one is held out")
    groups = _shuffled(list(by_prompt.values()), rng)
    count = max(1, len(groups) // 10)
    held_out, learned = (_shuffled(list(itertools.chain(*part)), rng) for part in (groups[:count], groups[count:]))
    return held_out, learned


def _shuffled(items: list[Any], rng: np.random.Generator) -> list[Any]:
    return [items[index] for index in rng.permutation(len(items))]


def _tune(
    held_out: list[_Rollout], learned: list[_Rollout], settings: _Settings, target: Decoder, drafter: Any, proposer: Any
) -> tuple[RefreshResult, dict[str, np.ndarray]]:
    """Trains a copy of the drafter. Returns the result, and the new tensors unless they got no better.

    It runs beside the weights, which may be in a replica's process.
    """
    live = LiveDrafter.of(target, drafter, proposer)
    learner = Learner(live, tuple(sorted({*live.feature_layers, target.config.num_layers})))
    batch_size = settings.batch_size or (2 if target.backend.on_cpu else 16)
    longest = max(len(rollout.tokens) for rollout in (*held_out, *learned))
    read = functools.partial(_sequences, target, learner.layers, longest, settings.max_lora_rank)
    tests = read(held_out, _HELD_OUT_TOKENS)
    training = read(learned, settings.steps * batch_size * _LENGTH)

    counts = np.bincount(training.tokens.reshape(-1), minlength=target.config.vocab_size)
    sample = training.take(np.resize(np.flatnonzero(training.learned.any(1)), 8))
    sizes = usual_sizes(np.asarray(learner.states_of(sample, live.feature_layers))[sample.learned])
    params, frozen = live.split(target, drafter, counts, sizes)
    loss_before, before = _evaluate(learner, params, frozen, tests, counts)

    rng = np.random.default_rng(settings.seed)
    passes = (rng.permutation(len(training.tokens)) for _ in itertools.count())
    order = itertools.chain.from_iterable(passes)
    params = jax.tree.map(jnp.asarray, params)
    state = optimizer_state(params)
    for step in range(settings.steps):
        batch = training.take(np.fromiter(order, np.int64, batch_size))
        rate = settings.learning_rate * min((step + 1) / _WARMUP_STEPS, 1 - step / settings.steps)
        key = np.array([settings.seed, step], np.uint32)
        columns = columns_for(batch, np.asarray(frozen.vocabulary), counts, rng)
        params, state, loss = learner.update(params, state, frozen, batch, np.float32(rate), key, columns)
        loss.block_until_ready()

    loss_after, after = _evaluate(learner, jax.device_get(params), frozen, tests, counts)
    if loss_after < loss_before:
        return RefreshResult(before, after), live.tensors(params, frozen)
    return RefreshResult(before, before), {}


def _sequences(
    target: Decoder, layers: tuple[int, ...], longest: int, rank: int, rollouts: Sequence[_Rollout], enough: int
) -> Sequences:
    """Returns the rollouts with the target's states, each under its own adapter, until there are `enough` tokens."""
    parts = []
    for rollout in rollouts:
        adapter = bank_of(target, rollout.adapter.factors, rank) if rollout.adapter else ()
        states = read_states(target, rollout.tokens, layers, adapter, longest)
        start = max(0, rollout.answer - _PROMPT_TOKENS)
        shown = Conversation(rollout.tokens[start:], states[start:].copy(), 0, rollout.answer - start)
        parts.append(Sequences.flat(shown, shown.answer))
        enough -= len(shown.tokens)
        if enough <= 0:
            break
    return Sequences.cut(parts, _LENGTH, pad=True)[0]


def _evaluate(
    learner: Learner, params: Params, frozen: Frozen, tests: Sequences, counts: np.ndarray
) -> tuple[float, float]:
    """Returns the held-out loss, which is the steadier of the two, and the acceptance."""
    losses, hits = [], []
    for index in range(len(tests.tokens)):
        one = tests.take(np.array([index]))
        columns = columns_for(one, np.asarray(frozen.vocabulary), counts, np.random.default_rng(index))
        losses.append(float(learner.loss(params, frozen, one, np.array([0, index], np.uint32), columns)))
        hits.append(np.asarray(learner.hits(params, frozen, one)))
    chains, *right = np.sum(hits, axis=0)
    return sum(losses), float(np.mean(right) / max(1, chains))
