"""Estimates whether a model fits a card, and what a step costs there, with no GPU and no weights."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, SingleDeviceSharding

from sdjax.bench.aot import AotEngine
from sdjax.bench.projection import Projection
from sdjax.bench.shapes import folder_for
from sdjax.config import Options
from sdjax.core.build import EngineConfig
from sdjax.core.runner.sizing import Sizing
from sdjax.core.runner.stages import Shape
from sdjax.models import Checkpoint
from sdjax.models.loading.checkpoint import with_stated_target
from sdjax.models.loading.published import with_published_drafter
from sdjax.models.loading.tensors import SHAPES_ONLY, check_load_format
from sdjax.ops.backend import AXIS, WHOLE, Backend, aot_backend
from sdjax.ops.host_table import host_bytes
from sdjax.ops.sharded import bytes_per_device
from sdjax.platform.gpu_specs import GpuSpec, aot_devices
from sdjax.platform.memory import room_on_idle_card

_REQUESTS = (1, 8, 64)


class StepEstimate(NamedTuple):
    requests: int
    tokens: int
    launches: int
    kernels: int
    temp_bytes: int
    projected_ms: float


class DraftEstimate(NamedTuple):
    tokens: int
    projected_ms: float
    plain_steps: float  # A step has to yield more tokens than this, or its drafts do not pay.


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
            "host_bytes": host_bytes(sizing.programs.target),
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
        return [self.step(requests, self.decode_shape(requests)) for requests in counts]

    def largest_step(self) -> StepEstimate:
        return self.step(self.sizing.limits.rows, self.sizing.buckets.largest_shape)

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

    def draft_steps(self) -> list[DraftEstimate]:
        """Compiles and projects one request's step at each size that it can have with drafts."""
        assert self.engine
        buckets, drafter = self.sizing.buckets, self.sizing.limits.drafter
        whole = min(1 + drafter.nodes, self.sizing.limits.max_decode_tokens)
        sizes = [whole] if drafter.planned_depth is None else range(2, 1 + whole)
        shapes = {buckets.fused_shape_for(1, tokens, True, False, drafter.planned_depth) for tokens in sizes}
        programs = self.sizing.programs.without_drafter()
        plain_sizing = self.sizing._replace(programs=programs, buckets=buckets.for_other(programs.limits))
        plain = Estimate(self.card, plain_sizing, AotEngine(plain_sizing, self.engine.placement))
        plain_ms = plain.step(1, plain.decode_shape(1)).projected_ms
        steps = sorted(self.step(1, shape) for shape in shapes if shape)
        return [DraftEstimate(one.tokens, one.projected_ms, round(one.projected_ms / plain_ms, 2)) for one in steps]

    def step(self, requests: int, shape: Shape) -> StepEstimate:
        """Compiles and projects a step of this shape."""
        assert self.engine
        step = self.engine.compile(shape)
        kernels = step.kernels
        seconds = Projection(self.card, self.sizing).seconds(requests, shape, kernels)
        return StepEstimate(
            requests, shape.tokens, len(step.programs), kernels, step.temp_bytes, round(1e3 * seconds, 2)
        )


def _size(options: Options, card: GpuSpec, backend: Backend) -> Sizing:
    with tempfile.TemporaryDirectory() as scratch:
        options = with_stated_target(dataclasses.replace(options, model=folder_for(str(options.model), Path(scratch))))
        options = with_published_drafter(options)
        speculative = options.speculative_config
        if speculative and speculative.model:
            speculative = dataclasses.replace(speculative, model=folder_for(str(speculative.model), Path(scratch)))
        checkpoint = Checkpoint.of(options)
        check_load_format(options.load_format, checkpoint)
        options = dataclasses.replace(options, load_format=SHAPES_ONLY, speculative_config=speculative)
        engine_config = EngineConfig.of(options, checkpoint, checkpoint.config(), backend)
        drafter = engine_config.load_drafter()
        room = room_on_idle_card(card.memory_bytes, options.gpu_memory_utilization)
        return engine_config.fitted(drafter, room.less(bytes_per_device(drafter)))[1]
