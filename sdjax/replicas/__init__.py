"""Data parallelism: several cores, each in a process of its own, behind one front end."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable

from sdjax.config import Options
from sdjax.core.messages import Core
from sdjax.models import Checkpoint
from sdjax.replicas.actors import actor_starters
from sdjax.replicas.group import ReplicaGroup
from sdjax.replicas.history import History
from sdjax.replicas.keeper import Keeper
from sdjax.replicas.processes import process_starters
from sdjax.replicas.replica import Replica
from sdjax.replicas.router import Router
from sdjax.replicas.worker import Files, Recipe


def start_replicas(options: Options, build: Callable[[Options], Core]) -> Router:
    """Starts the replicas, each of which calls `build` in its own process. Returns the router in front of them."""
    options = _pinned(options)
    level = logging.getLogger("sdjax").getEffectiveLevel()
    recipe = Recipe(functools.partial(build, options), functools.partial(_fingerprints, options), level)
    history = History()
    starters = actor_starters if options.data_parallel_backend == "ray" else process_starters
    with contextlib.ExitStack() as stack:
        starts = stack.enter_context(starters(options.data_parallel_size, options.tensor_parallel_size))
        replicas = []
        for number, start in enumerate(starts):
            keeper = Keeper(number, start, recipe, history, options.data_parallel_timeout)
            stack.callback(keeper.close)
            replicas.append(Replica(number, keeper, options.block_size))
        group = ReplicaGroup(replicas, history)
        infos = group.build(recipe)
        return Router(group, infos, options.block_size, stack.pop_all().close)


def _pinned(options: Options) -> Options:
    """Returns the options with the hub's present commits and this process's token.

    Every replica then reads the same files, whenever and wherever it starts.
    """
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
    """Returns the target's checkpoint, and the drafter's if it has one."""
    target = Checkpoint.of(options)
    speculative = options.speculative_config
    if speculative and speculative.model:
        return target, target.beside(speculative.model, speculative.revision)
    return target, None
