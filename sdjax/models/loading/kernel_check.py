"""Compares each kernel with XLA's reference, on the device and at a model's own shapes, before the model uses it."""

import dataclasses
import functools
import logging
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.models.config import DecoderConfig
from sdjax.models.loading.kernel_cases import KERNEL_CASES, QUANTIZED, BlockShape, LayerShape, run_case
from sdjax.models.named import NamedWeights
from sdjax.models.vision_spec import VisionSpec
from sdjax.ops.attention import FLOAT8
from sdjax.ops.backend import Backend
from sdjax.ops.quant.block_matrix import block_matrices, with_backend

logger = logging.getLogger(__name__)

_Model = TypeVar("_Model", bound=NamedWeights)

# If a case fails, these operations run their reference. Those that have to agree with each other go together.
# The cases run in this order, each without what has failed before it, so a fault is charged to the first that meets it.
OPERATIONS_OF = {
    "add and norm": ("add_and_norm",),
    "rope and cache write": ("rotate_and_write",),
    "attention": ("attention", "tile_tokens"),
    "path move": ("keep_paths",),
    "experts": ("expert_product", "gated", "clamped_swiglu", "weighted_sum"),
    "convolution": ("convolve_batch",),
    "recurrence": ("advance_spans", "score_spans"),
    QUANTIZED: ("make_block_matrix", "block_product", "expert_product"),
}


def with_checked_kernels(model: _Model, caches_in_fp8: bool = False) -> _Model:
    """Checks the kernels that a model uses, and returns it with the reference in place of each that has failed."""
    backend = model.backend
    if not backend.table.is_checked:
        return model
    shapes = _shapes_by_case(model, caches_in_fp8)
    for name, operations in OPERATIONS_OF.items():
        on_one_device = backend.unsharded
        has_kernels = any(map(on_one_device.has_kernel, operations))
        if has_kernels and not all(_passes(name, shape, on_one_device) for shape in shapes[name]):
            backend = backend.without(operations)
    if backend == model.backend:
        return model
    model.backend = backend
    return with_backend(model, backend.unsharded)


def _shapes_by_case(model: NamedWeights, caches_in_fp8: bool) -> dict[str, list[Any]]:
    """Returns, for each case, the shapes at which the model uses its kernels."""
    config = getattr(model, "config", None)  # A drafter may have no decoder layers.
    layers = set()
    if isinstance(config, DecoderConfig):
        layers = {LayerShape.of(layer, config, model.dtype, model.backend) for layer in config.layers}
    layers = {dataclasses.replace(layer, caches_in_fp8=caches_in_fp8) for layer in layers}
    shapes: dict[str, list[Any]] = {name: [layer for layer in layers if layer.uses(name)] for name in KERNEL_CASES}
    if isinstance(tower := getattr(model, "spec", None), VisionSpec) and tower.num_layers:
        sizes = tower.hidden_size, tower.heads, tower.kv_heads, tower.head_size
        shapes["attention"].append(LayerShape(*sizes, qkv_bias=False, qk_norm=False, dtype=model.dtype))

    widths = {matrix.tiles.form: matrix.tiles.shape[1] for matrix in block_matrices(model)}
    has_experts = any(layer.expert_size for layer in layers)
    shapes[QUANTIZED] = [BlockShape(form, inputs, model.dtype, has_experts) for form, inputs in widths.items()]
    return shapes


@functools.cache
def _passes(name: str, shape: LayerShape | BlockShape, backend: Backend) -> bool:
    try:
        check_kernel(name, shape, backend)
    except Exception as error:  # Triton, XLA and the driver each fail in ways of their own.
        reason = " ".join(str(error).split())[:300]
        if not _device_works():
            raise RuntimeError(
                f'the {name} kernel has left the GPU unusable; start again with kernels="reference": {reason}'
            ) from error
        logger.warning("The %s kernel failed its check, so XLA's slower reference replaces it: %s", name, reason)
        return False
    return True


def _device_works() -> bool:
    """Returns whether the device still computes. After a bad address, CUDA refuses all further work."""
    try:
        return bool(jnp.ones(()) + 1 == 2)
    except jax.errors.JaxRuntimeError:
        return False


def check_kernel(name: str, shape: LayerShape | BlockShape, backend: Backend) -> float:
    """Returns the largest difference from the reference, as a share of the largest value.

    It raises if that is too much.
    """
    results = [run_case(name, shape, each) for each in (backend, backend.reference)]
    errors = []
    for got, expected in zip(*map(jax.tree.leaves, results), strict=True):
        rounding = float(jnp.finfo(FLOAT8).eps) if got.dtype == FLOAT8 else 4 * float(jnp.finfo(shape.dtype).eps)
        got, expected = np.asarray(got, np.float32), np.asarray(expected, np.float32)
        error = float(np.abs(got - expected).max() / np.abs(expected).max())
        allowed = max(1e-4, rounding)
        if not error <= allowed:
            raise ArithmeticError(f"it differs from the reference by {error:.2g}, and rounding explains {allowed:.2g}")
        errors.append(error)
    return max(errors)
