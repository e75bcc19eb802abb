"""Which of an engine's models see images, and how much memory is kept for their towers."""

import dataclasses
from typing import Any, NamedTuple

from sdjax.config import Options
from sdjax.models import Decoder, DecoderConfig
from sdjax.models.towers import VisionSpec, tower_bytes
from sdjax.spec import Proposer

# Under the planner on a CPU, a draft model sees only if its tower adds at most this share to the work on an image.
# A CPU takes longer over an image than over the whole answer, so better drafts could never make up for more.
_MAX_ADDED_WORK = 0.1


class VisionPlan(NamedTuple):
    """The default is an engine that takes no images."""

    spec: VisionSpec | None = None  # This is the target's, with the limits that the options set.
    drafter_sees: bool = False
    weight_bytes: int = 0
    working_bytes: int = 0

    @classmethod
    def of(cls, options: Options, target: Decoder, drafter: Any, proposer: Proposer | None) -> "VisionPlan":
        if target.config.vision is None or not options.max_images:
            return cls()
        drafter_sees = _drafter_sees(options, target, drafter, proposer)
        configs = [_limited(model.config, options) for model in ([target, drafter] if drafter_sees else [target])]
        weights, working = zip(*(tower_bytes(config, target.dtype) for config in configs), strict=True)
        return cls(configs[0].vision, drafter_sees, sum(weights), max(working))


def _limited(config: DecoderConfig, options: Options) -> DecoderConfig:
    assert config.vision
    return dataclasses.replace(config, vision=config.vision.with_processor_kwargs(options.mm_processor_kwargs))


def _drafter_sees(options: Options, target: Decoder, drafter: Any, proposer: Proposer | None) -> bool:
    speculative = options.speculative_config
    if not (speculative and speculative.model and proposer and proposer.draft_model):
        return False
    if not proposer.draft_model.sees_images:
        return False
    if not (speculative.planned and target.backend.on_cpu):
        return True
    config = target.config
    assert config.vision
    in_layer = config.hidden_size * (3 * config.intermediate_size + 2 * config.heads * config.head_size)
    work = config.vision.weights_per_token + config.num_layers * in_layer
    return drafter.config.vision.weights_per_token <= _MAX_ADDED_WORK * work
