"""How gpt-oss's checkpoints lay out a stack of experts, and the way to the usual layout and back.

Usually a weight is [experts, outputs, inputs], with all of the gate's outputs before the up projection's. Here the
two alternate, in the weight and in its bias, and a weight of floats is [experts, inputs, outputs].
"""

from typing import Any

import numpy as np

from sdjax.ops.quant.block_weights import Blocks


def stored_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape that a tensor of floats has in the checkpoint."""
    return shape[0], *reversed(shape[1:])


def from_stored(name: str, tensor: Any) -> Any:
    """Returns a weight or a bias in the usual layout."""
    if not isinstance(tensor, Blocks):
        tensor = tensor.swapaxes(1, -1)
    if "gate_up" not in name:
        return tensor
    return tensor[:, np.arange(tensor.shape[1]).reshape(-1, 2).T.ravel()]


def to_stored(name: str, tensor: Any) -> Any:
    """Undoes `from_stored`, for floats."""
    if "gate_up" in name:
        tensor = tensor[:, np.arange(tensor.shape[1]).reshape(2, -1).T.ravel()]
    return tensor.swapaxes(1, -1)
