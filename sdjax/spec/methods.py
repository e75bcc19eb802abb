"""From a `speculative_config` to a proposer and its weights."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from sdjax.config import Name, SpeculativeConfig
from sdjax.models import Checkpoint, Decoder, DecoderConfig
from sdjax.ops.backend import Backend
from sdjax.spec.fitting import Drafter, Fitting
from sdjax.spec.proposers import dflash, draft_model, eagle, eagle3, medusa, mlp_speculator
from sdjax.spec.proposers.ngram import Ngram
from sdjax.spec.proposing import Proposer
from sdjax.spec.tree import MAX_NODES

# Each module has `recognizes(fitting)` and `prepare(fitting)`. The first that recognizes a checkpoint gets it.
_WITH_CHECKPOINT = {
    "medusa": medusa,
    "mlp_speculator": mlp_speculator,
    "dflash": dflash,
    "eagle3": eagle3,
    "eagle": eagle,
    "draft_model": draft_model,
}


def choose_drafter(options: SpeculativeConfig, target: DecoderConfig, target_name: Name, load_format: str) -> Drafter:
    """Weights are fetched only where config.json does not say enough."""
    limit = options.max_model_len
    if options.method == "ngram":
        shortest = options.prompt_lookup_min or options.prompt_lookup_max or 5
        longest = options.prompt_lookup_max or shortest
        drafter = Drafter(Ngram(options.num_speculative_tokens or 0, shortest, longest, max_length=limit))
    elif options.model is None:
        if not isinstance(options.proposer, Proposer):
            raise ValueError(
                f"speculative_config key 'proposer' must be an sdjax.spec.Proposer, not {options.proposer!r}"
            )
        drafter = Drafter(dataclasses.replace(options.proposer, max_length=limit) if limit else options.proposer)
    else:
        checkpoint = Checkpoint(options.model, options.revision)
        drafter = _from_checkpoint(Fitting(options, checkpoint, checkpoint.fields(), target, load_format), target_name)
    _check(drafter.proposer, options, target)
    return drafter


def load_drafter(target: Decoder, **keys: Any) -> tuple[Proposer, Any]:
    """For stepping by hand: the proposer and the weights that these keys of a `speculative_config` mean."""
    drafter = choose_drafter(SpeculativeConfig.parse(keys), target.config, "model", "auto")
    weights = drafter.load(target.dtype, target.backend)
    return drafter.proposer, drafter.proposer.bind(weights, *target.lent)


def _from_checkpoint(fitting: Fitting, target_name: Name) -> Drafter:
    @contextlib.contextmanager
    def naming_both() -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{fitting.checkpoint} cannot draft for the target {target_name}: {error}") from error

    with naming_both():
        kind = fitting.fields.get("speculators_model_type")
        if kind not in (None, "eagle3", "dflash"):
            raise ValueError(f"speculators_model_type {kind!r} is not supported; only eagle3 and dflash are")
        found, stated = (
            next(name for name, one in _WITH_CHECKPOINT.items() if one.recognizes(fitting)),
            fitting.options.method,
        )
        if stated not in (None, found) and found != "draft_model":
            raise ValueError(f"its checkpoint is for the method {found!r}, not {stated!r}; leave the method out")
        drafter = _WITH_CHECKPOINT[stated or found].prepare(fitting)

    def load(dtype: np.dtype, backend: Backend) -> Any:
        with naming_both():
            return drafter.load(dtype, backend)

    return Drafter(drafter.proposer, load)


def _check(proposer: Proposer, options: SpeculativeConfig, target: DecoderConfig) -> None:
    if not 1 <= proposer.depth <= proposer.nodes <= MAX_NODES:
        raise ValueError(
            f"a proposer needs 1 <= depth <= nodes <= {MAX_NODES}, not {proposer.depth} and {proposer.nodes}"
        )
    if not all(0 <= layer <= target.num_layers for layer in proposer.feature_layers):
        raise ValueError(f"feature_layers={proposer.feature_layers} must lie between 0 and {target.num_layers}")
    if proposer.branches and options.rejection_sample_method == "standard":
        raise ValueError("rejection_sample_method='standard' is for chains, but this drafter makes trees")
    # A window cuts by slot, which within a tree is not the position.
    if proposer.branches and any(window and window <= proposer.depth for window in target.windows):
        raise ValueError(f"trees of depth={proposer.depth} do not fit in the target's sliding window; lower the depth")
