"""Builds a tower from a checkpoint, and says from its config how much memory it needs."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from sdjax.models.config import DecoderConfig
from sdjax.models.layers.weights import WeightSource
from sdjax.models.loading.checkpoint import PICKLES, Checkpoint
from sdjax.models.loading.kernel_check import with_checked_kernels
from sdjax.models.loading.tensors import SHAPES_ONLY, open_tensors, unstored_floats
from sdjax.models.towers.tower import Tower
from sdjax.models.vision_spec import CHANNELS, VisionSpec
from sdjax.ops.backend import Backend

_ANY_GPU = Backend("gpu", "reference")


class TowerBytes(NamedTuple):
    weights: int
    working: int  # This is the most that the largest tile needs beside the weights, while it is encoded.


def load_tower(checkpoint: Checkpoint, dtype: np.dtype, backend: Backend, load_format: str = "auto") -> Tower:
    """Reads a checkpoint's tower onto the default device. It is never split over a mesh.

    Its matrices stay as they are stored, quantised or not. "dummy" makes them random, and `SHAPES_ONLY` abstract.
    """
    spec = checkpoint.config().vision
    if spec is None:
        raise ValueError(f"{checkpoint} has no vision tower that sdjax supports")
    if load_format == SHAPES_ONLY:
        return _abstract_tower(spec, dtype, backend)
    if load_format == "dummy":
        tensors = unstored_floats(load_format)
    else:
        other_files = () if load_format == "safetensors" else PICKLES
        tensors = open_tensors(checkpoint, load_format, spec.tower.rename, other_files)
    tower = spec.tower(spec, WeightSource(tensors.read, np.dtype(dtype), backend.unsharded))
    tensors.check_all_read()
    return with_checked_kernels(tower)


def tower_bytes(config: DecoderConfig, dtype: np.dtype) -> TowerBytes:
    """Returns the memory that a model's tower needs with weights of this type. It is zero if the model has none."""
    spec = config.vision
    if spec is None:
        return TowerBytes(0, 0)
    # The layers are alike, and to build them all would slow every start.
    bare, with_one = (_weight_bytes(dataclasses.replace(spec, num_layers=count), dtype) for count in (0, 1))
    return TowerBytes(bare + spec.num_layers * (with_one - bare), _working_bytes(spec))


def _abstract_tower(spec: VisionSpec, dtype: np.dtype, backend: Backend) -> Tower:
    read = unstored_floats(SHAPES_ONLY).read
    source = WeightSource(read, np.dtype(dtype), backend.unsharded, load_format=SHAPES_ONLY)
    return spec.tower(spec, source)


def _weight_bytes(spec: VisionSpec, dtype: np.dtype) -> int:
    arrays = jax.tree.leaves(_abstract_tower(spec, dtype, _ANY_GPU))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def _working_bytes(spec: VisionSpec) -> int:
    """Counts the arrays that are live in an MLP, which is the peak, and the tile and its embeddings, as float32."""
    in_mlp = spec.tower.INNER_ARRAYS * spec.intermediate_size + 3 * spec.heads * spec.head_size
    per_patch = in_mlp + 2 * CHANNELS * spec.patch_size**2
    per_token = spec.patches_per_token * per_patch + 2 * (spec.hidden_size + spec.output_size)
    return 4 * spec.max_tile_tokens * per_token
