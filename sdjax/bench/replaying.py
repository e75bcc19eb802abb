"""Scores a drafter on a recording: loads it, refuses it if it needs more than was recorded, and runs its steps."""

import dataclasses
import os
from typing import Any

import jax.numpy as jnp

from sdjax._utils.checks import note_no_effect
from sdjax.bench.recording import Recording
from sdjax.bench.replay_projection import card_named, project
from sdjax.bench.replay_steps import DeviceReplay, replay_on_host
from sdjax.config import Name, SpeculativeConfig
from sdjax.models import Checkpoint
from sdjax.models.loading.loader import load_shared, rounding_for, rounding_like
from sdjax.ops.backend import choose_backend
from sdjax.outputs import SpecStats
from sdjax.platform.devices import default_device
from sdjax.spec import Proposer
from sdjax.spec.proposers.checkpoint import Drafter
from sdjax.spec.proposers.given import unwrapped
from sdjax.spec.proposers.registry import choose_drafter, choose_shortlist

_ROWS_WITHOUT_WEIGHTS = 64
_ROWS_WITH_WEIGHTS = 8


def replay(
    recording: Recording | Name, speculative_config: Any, card: str | None = None, model: Name | None = None
) -> SpecStats:
    """Returns the statistics that an engine with this drafter would have after the recording's requests.

    The target does not run. Every draft is verified whole, as with `adaptive=False`. A drafter that learns from earlier
    requests gets them one after another.

    Args:
        recording: What `record` returned, or its file.
        speculative_config: The drafter, as for `LLM`.
        card: A GPU's name, as for `sdjax estimate`. The result then also has a `projected_speedup`.
        model: The target's checkpoint, if it is no longer where it was recorded. Only a head reads it.

    Raises:
        ValueError: The drafter needs something that the recording lacks, which the message names.

    Example:
        stats = bench.replay(recording, {"method": "ngram", "num_speculative_tokens": 4})
        print(stats.tokens_per_step)
    """
    if isinstance(recording, str | os.PathLike):
        recording = Recording.load(recording)
    if not isinstance(recording, Recording) or not recording.answers:
        raise ValueError(f"recording must be a Recording that has answers, or its file, not {recording!r}")
    gpu = None if card is None else card_named(card)
    options = _parse(speculative_config)
    target = recording.target
    files = Checkpoint(target.model, target.revision) if model is None else Checkpoint(model)
    drafter = _choose(options, recording, files)
    _check_recorded(drafter.proposer, recording)
    if _borrows(drafter.proposer) and target.is_updated and model is None:
        raise ValueError(
            f"{_name(drafter.proposer)} borrows the target's embedding and output projection, which had been updated "
            "when it was recorded; give a checkpoint of those weights as model="
        )

    if options.host_proposer is not None:
        options.host_proposer.reset()
        stats = replay_on_host(recording, options.host_proposer, drafter.proposer, not options.disable_bonus_tokens)
    else:
        stats = _load(drafter, options, recording, files).run()
    return stats if gpu is None else project(stats, recording, options, gpu)


def _parse(speculative_config: Any) -> SpeculativeConfig:
    if speculative_config is None:
        raise ValueError("give a speculative_config; with none, every step yields one token")
    options = SpeculativeConfig.parse(speculative_config)
    if options.drafts_shape_text:
        raise ValueError(
            f"rejection_sample_method={options.rejection_sample_method!r} cannot be replayed, "
            "since the text then depends on the drafter"
        )
    if options.is_auto:
        alone = {"model": str(options.model), "num_speculative_tokens": 4} if options.model else {"method": "suffix"}
        raise ValueError(
            '"auto", under which a drafter\'s bare name also runs, cannot be replayed: its Recycle learns from the '
            f"target's logits, which a recording does not hold. Replay its other drafters one by one, as in {alone}"
        )
    idle = {"adaptive": options.adaptive or None, "disable_by_batch_size": options.disable_by_batch_size}
    note_no_effect(idle, "in a replay")
    return dataclasses.replace(options, adaptive=False, disable_by_batch_size=None)


def _choose(options: SpeculativeConfig, recording: Recording, files: Checkpoint) -> Drafter:
    """Returns the drafter that an engine on this machine would choose."""
    config, target = recording.config, recording.target
    on_cpu = default_device().platform == "cpu"
    rounding = None
    if not on_cpu and (options.model is not None or options.method == "mtp"):
        rounding = rounding_like(files, config, target.quantization, choose_backend("auto"))
    load_format = "dummy" if target.load_format == "dummy" else "auto"
    return choose_drafter(options, config, files, load_format, on_cpu, rounding)


def _check_recorded(proposer: Proposer, recording: Recording) -> None:
    """Raises ValueError if the proposer declares that it needs something which the recording lacks."""
    name = _name(proposer)
    if proposer.reads_cache:
        raise ValueError(f"{name} attends to the target's KV cache, which a recording does not hold")
    if not set(proposer.feature_layers) <= set(recording.feature_layers):
        raise ValueError(
            f"{name} reads the target's hidden states, and the recording has feature_layers="
            f"{recording.feature_layers}; record with feature_layers={proposer.feature_layers}"
        )
    sees_images = any(source.sees_images for source in proposer.source_proposers)
    if sees_images and any(answer.has_images for answer in recording.answers):
        raise ValueError(f"{name} looks at the prompts' images, which a recording does not hold")
    if proposer.distribution_size:
        raise ValueError(f"{name} drafts for the standard rejection sampler, so the text would depend on it")


def _load(drafter: Drafter, options: SpeculativeConfig, recording: Recording, files: Checkpoint) -> DeviceReplay:
    """Loads the drafter's weights, and those that it borrows of the target's."""
    proposer, target = drafter.proposer, recording.target
    backend = choose_backend("auto")
    dtype = jnp.dtype(target.dtype)
    weights = drafter.load(dtype, backend)
    shortlist = choose_shortlist(options, recording.config, drafter, weights, shards=1)
    shared: Any = (None, None)
    if _borrows(proposer):
        try:
            _check_same_sizes(files, recording)
            rounding = rounding_for(target.quantization, files)
            shared = load_shared(files, dtype, backend, target.load_format, rounding, shortlist)
        except (ValueError, OSError) as error:
            raise ValueError(
                f"{_name(proposer)} borrows the target's embedding and output projection, which cannot be read from "
                f"{files}: {error}. Give the target's checkpoint as model="
            ) from error

    # What a proposer learns depends on the order of the steps, and a shortlist on how many requests share it.
    learns = proposer.observes or not proposer.keeps_scopes_apart
    most = _ROWS_WITHOUT_WEIGHTS if weights is None else _ROWS_WITH_WEIGHTS
    rows = 1 if learns or shortlist else min(most, len(recording.answers))
    steps = DeviceReplay(
        recording,
        proposer,
        proposer.bind(unwrapped(weights), *shared),
        rows,
        backend.activation_dtype(dtype),
        bonus=not options.disable_bonus_tokens,
        shares=options.share_between_requests is not False,
    )
    if steps.reads_logits():
        raise ValueError(f"{_name(proposer)} learns from the target's logits, which a recording does not hold")
    return steps


def _check_same_sizes(files: Checkpoint, recording: Recording) -> None:
    found = files.config()
    for name in ("vocab_size", "hidden_size"):
        if getattr(found, name) != getattr(recording.config, name):
            raise ValueError(f"its {name} is {getattr(found, name)}, not {getattr(recording.config, name)}")


def _borrows(proposer: Proposer) -> bool:
    return any(type(source).bind is not Proposer.bind for source in proposer.source_proposers)


def _name(proposer: Proposer) -> str:
    return " with ".join(type(source).__name__ for source in proposer.source_proposers)
