"""Tracks which parts of an engine are on the device, through sleep, waking and changes of weights."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import jax

from sdjax.core.messages import PARTS, MemoryUse
from sdjax.core.runner.model_runner import ModelRunner
from sdjax.core.runner.weights import Weights, as_pairs
from sdjax.errors import EngineAsleepError, EngineNotReadyError
from sdjax.platform import memory
from sdjax.platform.claims import Claim

logger = logging.getLogger(__name__)

_Pairs = list[tuple[str, Any]]  # These are tensors with their names.


class SleepManager:
    """Moves a runner's weights and state off the device and back, and changes the weights."""

    def __init__(self, runner: ModelRunner, claim: Claim | None) -> None:
        self.asleep: set[str] = set()  # These are among PARTS.
        self._runner = runner
        self._claim = claim  # On CPU, other engines leave its pool this memory.
        self._devices = runner.compiler.placement.device_set

    @property
    def _towers(self) -> list[Weights]:
        """The vision towers that have been loaded."""
        return [encoder.weights for encoder in self._runner.encoders if encoder.weights]

    @property
    def _models(self) -> list[Weights]:
        return [self._runner.target, self._runner.drafter, *self._towers]

    def check_ready(self) -> None:
        """Raises `EngineNotReadyError` if a part is asleep, or tensors are missing."""
        if self.asleep:
            raise EngineAsleepError(tuple(sorted(self.asleep)))
        for weights in self._models:
            if weights.missing:
                flag = ", draft=True" if weights is self._runner.drafter else ""
                raise EngineNotReadyError(
                    f"{len(weights.missing)} tensors, such as {min(weights.missing)}, are missing after sleep(level=2) "
                    f"or an interrupted update; call update_weights(...{flag}) or collective_rpc('reload_weights')"
                )

    def check_weights_awake(self) -> None:
        if "weights" in self.asleep:
            raise EngineNotReadyError("the weights are asleep; call wake_up(tags=['weights']) first")

    def sleep(self, level: int) -> None:
        """Frees the device. Level 1 keeps the weights on the host, and level 2 drops them."""
        self.asleep = set(PARTS)
        freed = self._runner.state_bytes + sum(weights.nbytes for weights in self._models if weights.arrays)
        # A drafter or a tower that has been tuned may exist nowhere else, and a trainer need not bring it back.
        tuned = [weights for weights in (self._runner.drafter, *self._towers) if weights.is_updated]
        self.free(kept_on_host=self._models if level == 1 else tuned)
        in_use = sum(array.nbytes for array in jax.live_arrays() if array.sharding.memory_kind == "device")
        in_use -= sum(weights.mapped_bytes for weights in self._models if level == 1)
        logger.info("Sleep freed %.2f GB; %.2f GB of JAX arrays are still in use", freed / 1e9, in_use / 1e9)

    def free(self, kept_on_host: Collection[Weights] = ()) -> None:
        self._runner.free()
        for weights in self._models:
            if weights in kept_on_host:
                weights.offload()
            else:
                weights.drop()
        memory.release(*self._devices)

    def close(self) -> None:
        self.free()
        if self._claim:
            self._claim.release()

    def wake_up(self, parts: Collection[str]) -> None:
        if "weights" in parts and "weights" in self.asleep:
            for weights in self._models:
                weights.restore()
            self.asleep.remove("weights")
        if "kv_cache" in parts and "kv_cache" in self.asleep:
            self._runner.free()  # An earlier try may have run out of memory.
            self._runner.wait()
            self.asleep.remove("kv_cache")

    def check_weights(self, weights: Any, draft: bool) -> Mapping[str, Any]:
        """Returns the tensors as `update_weights` takes them, or raises."""
        pairs = as_pairs(weights)
        tensors: dict[str, Any] = {}
        for model, own in self._routes(pairs, draft):
            tensors |= model.checked(own)
        if tensors:
            self.check_weights_awake()
        return tensors

    def update_weights(self, tensors: Mapping[str, Any], draft: bool) -> None:
        for model, own in self._routes(list(tensors.items()), draft):
            if own:
                model.update(dict(own))

    def reload_weights(self) -> None:
        self.asleep.add("weights")  # They stay so if a checkpoint cannot be read.
        for weights in self._models:
            weights.reload()
        self.asleep.remove("weights")

    def memory_use(self) -> MemoryUse:
        return MemoryUse(self._runner.state_bytes, max(map(memory.peak_bytes, self._devices)))

    def _routes(self, pairs: _Pairs, draft: bool) -> list[tuple[Weights, _Pairs]]:
        """Returns each model with its share of the tensors.

        A vision tower is loaded to take its tensors, since later images must meet the new ones.
        """
        routes = []
        encoders = self._runner.encoders
        for encoder in encoders[1:] if draft else encoders[:1]:
            if own := [pair for pair in pairs if encoder.owns(pair[0])]:
                self.check_weights_awake()
                routes.append((encoder.loaded(), own))
                pairs = [pair for pair in pairs if not encoder.owns(pair[0])]
        return routes + self._text_routes(pairs, draft)

    def _text_routes(self, pairs: _Pairs, draft: bool) -> list[tuple[Weights, _Pairs]]:
        """A drafter that lives in the target's checkpoint also gets its tensors from the target's updates."""
        target, drafter = self._runner.target, self._runner.drafter
        prefix = getattr(drafter.abstract, "prefix_in_target", None)
        if draft or prefix is None:
            return [(drafter if draft else target, pairs)]
        of_head = [pair for pair in pairs if pair[0].startswith(prefix)]
        return [(target, [pair for pair in pairs if not pair[0].startswith(prefix)]), (drafter, of_head)]
