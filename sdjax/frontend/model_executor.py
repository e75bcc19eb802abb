"""The attributes of vLLM's engine through which TRL sends a trainer's weights."""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Self

from sdjax._utils.torch_tensors import from_torch
from sdjax.models.loading.expert_names import stack_name

_Pairs = Iterable[tuple[str, Any]]


class ModelExecutor:
    """Stands for each object in vLLM's `model_executor.driver_worker.model_runner.model`."""

    def __init__(self, update_weights: Callable[[_Pairs], None]) -> None:
        self._update_weights = update_weights

    @property
    def driver_worker(self) -> Self:
        return self

    model_runner = model = driver_worker

    def reload_weights(self, weights_iterator: _Pairs, is_checkpoint_format: bool = True) -> None:
        """Does what `load_weights` does, under the name that newer releases of TRL call."""
        if not is_checkpoint_format:
            raise ValueError("is_checkpoint_format=False is not supported; give Hugging Face's names and layout")
        self.load_weights(weights_iterator)

    def load_weights(self, weights: _Pairs) -> None:
        """Copies each tensor into the target before it asks for the next.

        A sharded trainer gathers a tensor only for that long. An update needs all of a layer's experts at once,
        so those that come one by one are copied to the host first.
        """
        for experts, run in itertools.groupby(weights, lambda pair: _experts_of(pair[0])):
            if experts:
                self._update_weights([(name, copy.copy(from_torch(name, value))) for name, value in run])
            else:
                for pair in run:
                    self._update_weights([pair])


def _experts_of(name: str) -> str | None:
    """Returns the module whose experts this tensor belongs to, if it is a single expert's."""
    stack = stack_name(name)
    return stack and stack.rpartition(".")[0]
