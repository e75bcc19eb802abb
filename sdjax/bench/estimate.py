"""Estimates whether a model fits a card, and what a step costs there, with no GPU and no weights."""

import dataclasses
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, SingleDeviceSharding

from sdjax.bench.aot import AotEngine
from sdjax.bench.shapes import folder_for
from sdjax.config import Options
from sdjax.core.build import EngineConfig
from sdjax.core.runner.sizing import Sizing, size_engine
from sdjax.core.runner.stages import Shape
from sdjax.models import Checkpoint
from sdjax.models.loading.checkpoint import with_stated_target
from sdjax.models.loading.tensors import SHAPES_ONLY, check_load_format
from sdjax.models.traffic import weights_read
from sdjax.ops.backend import AXIS, WHOLE, Backend, aot_backend
from sdjax.ops.quant.block_weights import Blocks
from sdjax.ops.sharded import bytes_per_device
from sdjax.platform.gpu_specs import GpuSpec, aot_devices
from sdjax.platform.memory import room_on_idle_card

CONTEXT = 512  # A step is projected for requests of this many tokens.
_REQUESTS = (1, 8, 64)
_SECONDS_PER_KERNEL = 2e-6  # A bare model's steps on an H100 took this much longer than their floor.


class StepEstimate(NamedTuple):
    requests: int
    tokens: int
    launches: int
    kernels: int
    temp_bytes: int
    projected_ms: float


@dataclasses.dataclass(frozen=True)
class Estimate:
    """An engine's sizes on a card, and its steps as the compiler makes them."""

    card: GpuSpec
    sizing: Sizing
    engine: AotEngine | None  # It is there only if steps are to be compiled.

    @classmethod
    def of(cls, model: str, card: GpuSpec, compiles: bool = False, **keywords: Any) -> "Estimate":
        """Sizes an engine for a card.

        Args:
            model: A folder, a hub id or the name of a built-in shape. A drafter's model may be one too.
            card: The GPU to size for.
            compiles: Whether steps are to be compiled, which needs the cuda extra.
            **keywords: Those of `LLM`.
        """
        options = Options.parse({"model": model, **keywords})
        count = options.tensor_parallel_size
        devices = aot_devices(card, count) if compiles else None
        mesh: Any = None
        if count > 1:
            types = (AxisType.Auto,)
            mesh = Mesh(np.array(devices), (AXIS,), types) if devices else AbstractMesh((count,), (AXIS,), types)
        backend = aot_backend(options.kernels, card.arch, mesh, compiles)
        sizing = _size(options, card, backend)
        if devices is None or sizing.problem:
            return cls(card, sizing, None)
        placement = NamedSharding(mesh, WHOLE) if mesh else SingleDeviceSharding(devices[0])
        return cls(card, sizing, AotEngine(sizing, placement))

    def summary(self) -> dict[str, Any]:
        """Returns the sizes as `sdjax estimate` reports them. Bytes are those of each device."""
        sizing, limits = self.sizing, self.sizing.limits
        return {
            "card": self.card.name,
            "fits": sizing.problem is None,
            "problem": sizing.problem,
            "weight_bytes": sizing.weight_bytes,
            "reserved_bytes": sizing.step_bytes,
            "kv_cache_bytes": sizing.pool_bytes,
            "kv_cache_tokens": sizing.cache_tokens,
            "window_tokens": limits.window_pages * limits.page_size if limits.window else None,
            "request_bytes": sizing.request_bytes(limits.max_model_len),
            "max_model_len": limits.max_model_len,
            "max_num_seqs": limits.rows,
            "max_num_batched_tokens": limits.tokens,
            "programs": sizing.buckets.num_programs,
        }

    def decode_steps(self) -> list[StepEstimate]:
        """Compiles and projects decode steps of 1, 8 and 64 requests."""
        counts = sorted({min(requests, self.sizing.limits.rows) for requests in _REQUESTS})
        return [self._step(requests, self.decode_shape(requests)) for requests in counts]

    def largest_step(self) -> StepEstimate:
        return self._step(self.sizing.limits.rows, self.sizing.buckets.largest_shape)

    def decode_shape(self, requests: int) -> Shape:
        """Returns the shape of a decode step with whole drafts, as far as they fit.

        The planner is taken to choose its smallest program.
        """
        buckets, limits = self.sizing.buckets, self.sizing.limits
        whole = min(requests * (1 + limits.drafter.nodes), limits.max_decode_tokens)
        tokens = whole if limits.drafter.planned_depth is None else requests
        shape = buckets.fused_shape_for(requests, tokens, limits.drafter.nodes > 0, False, limits.drafter.planned_depth)
        assert shape
        return shape

    def _step(self, requests: int, shape: Shape) -> StepEstimate:
        assert self.engine
        step = self.engine.compile(shape)
        kernels = step.kernels
        seconds = self._floor_seconds(requests, shape.tokens) + _SECONDS_PER_KERNEL * kernels
        return StepEstimate(
            requests, shape.tokens, len(step.programs), kernels, step.temp_bytes, round(1e3 * seconds, 2)
        )

    def _floor_seconds(self, requests: int, tokens: int) -> float:
        """Returns the least time that a step can take.

        The target takes the longer of reading and arithmetic. A drafter reads its weights once for each level.
        """
        programs, card = self.sizing.programs, self.card
        target = programs.target
        draft_model = programs.proposer and programs.proposer.draft_model
        cached = requests * self.sizing.request_bytes(CONTEXT)
        read = weights_read(target, tokens, bytes_per_device) + cached
        values = weights_read(target, 1, _count_values) // target.backend.shards
        seconds = max(read / card.bytes_per_second, 2 * values * tokens / card.flops)
        if draft_model and programs.drafter is not None:
            passes = draft_model.depth if draft_model.scratch or draft_model.reads_cache else 1
            seconds += passes * bytes_per_device(programs.drafter) / card.bytes_per_second
        return seconds


def _count_values(weights: Any) -> int:
    leaves = jax.tree.leaves(weights, is_leaf=lambda value: isinstance(value, Blocks))
    return sum(math.prod(leaf.shape) for leaf in leaves)


def _size(options: Options, card: GpuSpec, backend: Backend) -> Sizing:
    with tempfile.TemporaryDirectory() as scratch:
        options = with_stated_target(dataclasses.replace(options, model=folder_for(str(options.model), Path(scratch))))
        speculative = options.speculative_config
        if speculative and speculative.model:
            speculative = dataclasses.replace(speculative, model=folder_for(str(speculative.model), Path(scratch)))
        checkpoint = Checkpoint.of(options)
        check_load_format(options.load_format, checkpoint)
        options = dataclasses.replace(options, load_format=SHAPES_ONLY, speculative_config=speculative)
        engine_config = EngineConfig.of(options, checkpoint, checkpoint.config(), backend)
        drafter = engine_config.load_drafter()
        target = engine_config.load_target(drafter=drafter)
    room = room_on_idle_card(card.memory_bytes, options.gpu_memory_utilization)
    return size_engine(options, target, drafter, engine_config.proposer, room.less(bytes_per_device((target, drafter))))
