"""Has a card choose its kernels' tilings by timing them, the first time that it meets a model's shapes.

The choices are kept beside the compiled programs, whose keys include them. So a model keeps its tilings, its programs
and its rounding from one start to the next.
"""

import dataclasses
import functools
import json
import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sdjax.core.compilation import program_keys
from sdjax.core.compilation.program_store import ProgramStore
from sdjax.models import Decoder
from sdjax.models.loading.kernel_check import check_kernel
from sdjax.models.loading.kernel_trials import Trial, trials_for
from sdjax.ops.backend import GPU_KERNELS, Backend
from sdjax.ops.sharded import bytes_per_device
from sdjax.platform.devices import default_device

logger = logging.getLogger(__name__)

_SECONDS = 45  # No trial is begun if it would end after this. The rest of a minute is for checking the winners.
_LEAST_MODEL_BYTES = 2**28  # A smaller model's kernels take no longer than their launches.
_LEAST_GAIN = 1.03  # A tiling has to be this much faster than the default, or noise would choose.
_ROUNDS, _QUEUED = 3, 4


class Winner(NamedTuple):
    """The tiling that a kernel is to run with."""

    name: str
    tiling: tuple[int, ...]
    speedup: float  # This is over the default.

    @property
    def is_default(self) -> bool:
        return self.speedup == 1


def tuned_backend(model: Decoder, caches_in_fp8: bool, store: ProgramStore) -> Backend:
    """Returns the backend of an abstract model, with the tilings that its card has chosen."""
    winners = choose_tilings(model, caches_in_fp8, store)
    return _with_tilings(model.backend, [winner for winner in winners if not winner.is_default])


def choose_tilings(model: Decoder, caches_in_fp8: bool, store: ProgramStore) -> list[Winner]:
    """Returns the stored winners, or else times the trials and stores theirs.

    Nothing is timed unless it can be stored, since each start might then round in another way.
    """
    backend = model.backend.unsharded
    if backend.kernels != GPU_KERNELS or bytes_per_device(model) < _LEAST_MODEL_BYTES:
        return []
    trials = trials_for(model, caches_in_fp8)
    work = [(trial.choice, jax.tree.leaves(trial.operands)) for trial in trials]
    key = program_keys.engine_key(("tilings", backend, work), backend.placement())
    if key is None or not (key in store or store.takes_files()):
        return []
    if (stored := store.get(key)) is None:
        logger.info("Timing the tilings of %d kernels on this card, which takes up to a minute once", len(trials))
        own = json.dumps(_run_trials(trials, backend)).encode()
        stored = store.get(key) or own  # Replicas time at once. All take the first result, so that they share programs.
        store.put(key, stored)
    return [Winner(name, tuple(tiling), speedup) for name, tiling, speedup in json.loads(stored)]


def _run_trials(trials: Sequence[Trial], backend: Backend) -> list[Winner]:
    started, winners = time.monotonic(), []
    for trial in trials:
        winners.append(_fastest(trial, backend))
        spent = time.monotonic() - started
        if spent + spent / len(winners) > _SECONDS:
            break
    tuned = _with_tilings(backend, winners)
    is_sound = functools.cache(functools.partial(_is_sound, backend=tuned))
    pairs = zip(winners, trials, strict=False)
    return [winner for winner, trial in pairs if winner.is_default or is_sound(*trial.case)]


def _fastest(trial: Trial, backend: Backend) -> Winner:
    name, tilings = trial.choice
    default = Winner(name, tilings[0], 1)
    candidates = [_with_tilings(backend, [default._replace(tiling=tiling)]) for tiling in tilings]
    with ThreadPoolExecutor(len(candidates)) as threads:
        programs = list(threads.map(functools.partial(_compile, trial, default_device()), candidates))
    try:
        rounds = _time_in_turns(programs, _zeros(trial.operands))
    except jax.errors.JaxRuntimeError as error:  # Other programs may leave the card no room for the operands.
        logger.warning("The tilings of the %s could not be timed, so the default stays: %s", name, error)
        return default

    seconds = [min(own) for own in zip(*rounds, strict=True)]
    best = seconds.index(min(seconds))
    if seconds[best] * _LEAST_GAIN >= seconds[0]:
        return default
    return Winner(name, tilings[best], round(seconds[0] / seconds[best], 2))


def _compile(trial: Trial, device: Any, backend: Backend) -> Any:
    """Returns the trial's program for this default device, or None if the card cannot have this tiling."""
    try:
        with jax.default_device(device):
            return jax.jit(functools.partial(trial.run, backend)).lower(*trial.operands).compile()
    except Exception as error:  # Triton and XLA each fail in ways of their own.
        logger.debug("%s cannot be compiled: %s", backend.tilings, error)
        return None


def _time_in_turns(programs: Sequence[Any], operands: tuple[Any, ...]) -> list[list[float]]:
    return [[_seconds(program, operands) if program else math.inf for program in programs] for _ in range(_ROUNDS)]


def _zeros(operands: Any) -> Any:
    return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), operands)


def _seconds(program: Any, operands: tuple[Any, ...]) -> float:
    """Times some calls that are queued back to back, so that launching them does not count."""
    jax.block_until_ready(program(*operands))
    started = time.perf_counter()
    for _ in range(_QUEUED):
        results = program(*operands)
    jax.block_until_ready(results)
    return time.perf_counter() - started


def _is_sound(name: str, shape: Any, backend: Backend) -> bool:
    """A winner that fails its check gives way to the default. Otherwise the whole kernel would fall back."""
    try:
        check_kernel(name, shape, backend)
    except Exception as error:
        logger.warning("The fastest tiling of the %s kernel failed its check, so the default stays: %s", name, error)
        return False
    return True


def _with_tilings(backend: Backend, winners: Sequence[Winner]) -> Backend:
    return dataclasses.replace(backend, tilings=tuple((winner.name, tuple(winner.tiling)) for winner in winners))
