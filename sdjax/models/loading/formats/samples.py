"""Random weights in a checkpoint's format, for dummy weights and for estimates. They come from its config alone."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from sdjax.models.loading.expert_names import pieces_of
from sdjax.models.loading.formats.scheme import WORDS, Module, Reader, Scheme
from sdjax.ops.quant.block_weights import Blocks

_ROWS = 64


def sampler(scheme: Scheme | None, fields: Mapping[str, Any]) -> Callable[[str, tuple[int, ...]], Blocks | None]:
    """Returns a function of a tensor's name and shape, which gives a few rows if that tensor would be quantised."""

    def sample(name: str, shape: tuple[int, ...]) -> Blocks | None:
        name = next(iter(pieces_of(name, shape)), name)
        if scheme is None or len(shape) < 2 or not name.endswith(".weight") or "embed_tokens" in name or "conv" in name:
            return None
        module = name.removesuffix(".weight")
        if "text_config" in fields and module.startswith("model."):
            module = module.replace("model.", "model.language_model.", 1)
        reader = None if scheme.leaves_out(module) else scheme.reader_for(module)
        return _random_rows(reader, shape[-1]) if reader else None

    return sample


@functools.lru_cache(maxsize=64)
def _random_rows(reader: Reader, inputs: int) -> Blocks:
    return reader(_RandomModule("random", _ROWS, inputs))


class _RandomModule(Module):
    def size(self, part: str) -> int:
        return 0

    def input_order(self, part: str, group: int) -> np.ndarray:
        return np.random.default_rng(0).permutation(self.inputs)

    def read(self, part: str, shape: tuple[int, ...], kinds: Sequence[str] = WORDS) -> np.ndarray:
        rng = np.random.default_rng(0)
        if "F8_E4M3" in kinds:
            return (rng.normal(size=shape) * (0.01 if "scale" in part else 10)).astype(jnp.float8_e4m3fn)
        if part == "weight_scale":  # These are MXFP8's exponents.
            return np.full(shape, 118, np.uint8)
        dtype = {"U8": np.uint8, "I8": np.int8}.get(kinds[0], np.int32)
        return rng.integers(0, 2**32, shape).astype(dtype)

    def exponents(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.full(shape, 120, np.uint8)

    def scales(self, part: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.full(shape, 1 if shape == (1,) else 0.002, jnp.bfloat16)
