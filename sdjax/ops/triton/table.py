"""The operations that have a Triton kernel. Triton itself is imported only when one of them is first traced."""

import functools
import importlib
from typing import Any

from sdjax.ops.dispatch import KernelTable

# Each operation is the function of its name in this file of the package.
_FILES = {
    "add_and_norm": "norm",
    "rotate_and_write": "rotary",
    "attention": "attention",
    "tile_tokens": "attention",
    "keep_paths": "paths",
    "block_product": "block_linear",
    "expert_product": "experts",
    "convolve_batch": "convolution",
    "advance_spans": "recurrence",
    "score_spans": "recurrence",
}


def _call(operation: str, *args: Any, **keywords: Any) -> Any:
    module = importlib.import_module(f"sdjax.ops.triton.{_FILES[operation]}")
    return getattr(module, operation)(*args, **keywords)


TRITON = KernelTable("triton", {operation: functools.partial(_call, operation) for operation in _FILES})
