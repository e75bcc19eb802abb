"""Times the CPU's products for SmolLM2-1.7B's layers, by the tokens in a step and the kind of weights."""

import argparse
import collections
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

from sdjax.ops.backend import Backend, choose_backend
from sdjax.ops.linear import Matrix, make_matrix
from sdjax.ops.quant.block_forms import COMMON_FORMS
from sdjax.ops.quant.block_matrix import make_concatenated

_SHAPES = ((6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192))  # These are a layer's outputs and inputs.
_LAYERS = 24
_TIMED_LAYERS = 6  # Their weights are far larger than any cache.
_TOKENS = (1, 4, 8, 16, 32, 128)
_TURNS = 7


def _layers(kind: str, backend: Backend) -> list[Matrix]:
    dtype = jnp.dtype("bfloat16")
    if kind == "bfloat16":
        weights = [np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype) for shape in _SHAPES]
        return [make_matrix([weight], dtype, backend) for weight in weights * _TIMED_LAYERS]
    blocks = [COMMON_FORMS[kind].random(*shape) for shape in _SHAPES]
    return [make_concatenated([weight], dtype, backend) for weight in blocks * _TIMED_LAYERS]


@jax.jit
def _multiply(matrices: list[Matrix], x: jax.Array) -> jax.Array:
    """Each product takes a value from the one before it, so that they run in turn."""
    for matrix, (_, inputs) in zip(matrices, _SHAPES * _TIMED_LAYERS, strict=True):
        x = x.at[0, 0].set(jnp.tanh(matrix.apply(x[:, :inputs])[0, 0]))
    return x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", default="auto")
    backend = choose_backend(parser.parse_args().kernels)
    layers = {kind: _layers(kind, backend) for kind in ("bfloat16", "FP8", "Q4_K")}
    inputs = {tokens: jax.random.normal(jax.random.key(0), (tokens, 8192)) for tokens in _TOKENS}
    milliseconds = collections.defaultdict(list)
    for _ in range(1 + _TURNS):
        for kind, matrices in layers.items():
            for tokens, x in inputs.items():
                start = time.perf_counter()
                _multiply(matrices, x).block_until_ready()
                milliseconds[kind, tokens].append(1e3 * (time.perf_counter() - start) * _LAYERS / _TIMED_LAYERS)
    rows = [[kind, *(statistics.median(milliseconds[kind, tokens][1:]) for tokens in _TOKENS)] for kind in layers]
    print(tabulate(rows, ["Tokens in the step", *map(str, _TOKENS)], "github", ".0f"))


if __name__ == "__main__":
    main()
