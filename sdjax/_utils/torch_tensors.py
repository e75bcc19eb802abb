"""Takes torch's tensors without importing torch. Only a caller who has imported it can have any."""

import sys
from typing import Any

import ml_dtypes


def from_torch(name: str, value: Any) -> Any:
    """Returns a torch tensor as a NumPy array of the same type, which may share its memory, and all else as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    try:
        tensor = value.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{name} cannot be read from torch: {error}") from error
