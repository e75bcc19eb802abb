"""Projects a replayed drafter's speed-up on a card, from the step costs of `estimate`."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

from sdjax.bench.estimate import Estimate
from sdjax.bench.projection import Projection
from sdjax.bench.recording import Recording
from sdjax.config import SpeculativeConfig
from sdjax.models import Decoder
from sdjax.models.loading.gguf.names import GgufName
from sdjax.outputs import SpecStats
from sdjax.platform.gpu_specs import GPU_SPECS, GpuSpec

# To count a step's kernels takes a compilation for the card. The steps in docs/gpu.md have 10 to 15 for each layer.
_KERNELS_PER_LAYER = 12


@dataclasses.dataclass(frozen=True)
class ProjectedSteps:
    """What one request's step should take on a card, by its data sheet."""

    card: str
    plain_ms: float
    drafting_ms: float


class ProjectedStats(SpecStats):
    """A replay's statistics, with a projection of what they are worth on a card. None of its times was measured.

    Attributes:
        projected_speedup: The speed of decoding one request at a time, over that with no drafter.
        projected_steps: The `card`, and the `plain_ms` and `drafting_ms` of a step.
    """

    def __init__(self, stats: SpecStats, projected_speedup: float, projected_steps: ProjectedSteps) -> None:
        super().__init__(**dataclasses.asdict(stats))
        self.projected_speedup = projected_speedup
        self.projected_steps = projected_steps

    def __repr__(self) -> str:
        projected = f"{self.projected_speedup:.2f}x on an {self.projected_steps.card}"
        return f"{super().__repr__()}\nProjected, not measured: {projected}"


def card_named(name: str) -> GpuSpec:
    if not isinstance(name, str) or name.lower() not in GPU_SPECS:
        raise ValueError(f"card must be one of {', '.join(GPU_SPECS)}, not {name!r}")
    return GPU_SPECS[name.lower()]


def project(stats: SpecStats, recording: Recording, options: SpeculativeConfig, card: GpuSpec) -> ProjectedStats:
    """Returns the statistics with their speed-up. Each step is taken to pay for a draft of the full size."""
    plain, drafting = (_step_ms(recording, one, card) for one in (None, options))
    # Tokens past a stop are left out, and so is each first token, which comes with the prompt.
    tokens = sum(len(answer.output) - 1 for answer in recording.answers)
    speedup = tokens * plain / (stats.num_steps * drafting) if stats.num_steps else 1.0
    return ProjectedStats(stats, speedup, ProjectedSteps(card.name, plain, drafting))


def _step_ms(recording: Recording, options: SpeculativeConfig | None, card: GpuSpec) -> float:
    target = recording.target
    keys = options and {name: value for name, value in vars(options).items() if value is not None}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(target.config))
        # Only a GGUF file itself says how it is quantised.
        is_gguf = GgufName.parse(target.model) is not None
        settings: dict[str, Any] = {
            "dtype": target.dtype,
            "quantization": target.quantization,
            "kv_cache_dtype": target.kv_cache_dtype,
        }
        model = target.model if is_gguf else folder
        estimate = Estimate.of(model, card, speculative_config=keys, max_num_seqs=1, **settings)
    sizing = estimate.sizing
    if sizing.problem:
        raise ValueError(f"no speed-up can be projected for an {card.name}: {sizing.problem}")

    layers = recording.config.num_layers
    drafter, proposer = sizing.programs.drafter, sizing.programs.proposer
    if proposer and drafter is not None:
        layers += proposer.depth * (drafter.config.num_layers if isinstance(drafter, Decoder) else 1)
    return 1e3 * Projection(card, sizing).seconds(1, estimate.decode_shape(1), _KERNELS_PER_LAYER * layers)
