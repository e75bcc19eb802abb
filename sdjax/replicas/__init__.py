"""Data parallelism: several cores, each in a process of its own, behind one front end."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable

from sdjax.config import Options
from sdjax.core.messages import Core, LocalCore
from sdjax.models import Checkpoint
from sdjax.replicas.actors import actor_starters
from sdjax.replicas.history import History
from sdjax.replicas.keeper import Keeper
from sdjax.replicas.processes import process_starters
from sdjax.replicas.router import Router
from sdjax.replicas.worker import Files, Recipe


def start_replicas(options: Options, build: Callable[[Options], LocalCore]) -> Core:
    """Each replica's process calls `build`."""
    options = _pinned(options)
    level = logging.getLogger("sdjax").getEffectiveLevel()
    recipe = Recipe(functools.partial(build, options), functools.partial(_fingerprints, options), level)
    history = History()
    starters = actor_starters if options.data_parallel_backend == "ray" else process_starters
    with contextlib.ExitStack() as stack:
        keepers = []
        for number, start in enumerate(
            stack.enter_context(starters(options.data_parallel_size, options.tensor_parallel_size))
        ):
            keepers.append(Keeper(number, start, recipe, history, options.data_parallel_timeout))
            stack.callback(keepers[-1].close)
        return Router(keepers, recipe, history, options.block_size, stack.pop_all().close)


def _pinned(options: Options) -> Options:
    """Whenever and wherever a replica starts, it reads the hub's present commits with this process's token."""
    import huggingface_hub

    target, drafter = _checkpoints(options)
    speculative = options.speculative_config
    if speculative and drafter:
        speculative = dataclasses.replace(speculative, revision=drafter.commit() or speculative.revision)
    token = huggingface_hub.get_token() if options.hf_token in (None, True) else options.hf_token
    revision = target.commit() or options.revision
    return dataclasses.replace(options, revision=revision, speculative_config=speculative, hf_token=token)


def _fingerprints(options: Options) -> Files:
    return tuple(checkpoint.fingerprint() for checkpoint in _checkpoints(options) if checkpoint)


def _checkpoints(options: Options) -> tuple[Checkpoint, Checkpoint | None]:
    """Returns the target's, and the drafter's if it has one."""
    target, speculative = Checkpoint.of(options), options.speculative_config
    if speculative and speculative.model:
        return target, target.beside(speculative.model, speculative.revision)
    return target, None
