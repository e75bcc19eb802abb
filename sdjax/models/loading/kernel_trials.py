"""Work at a model's own shapes on which a card can time the tilings of each large kernel."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.models.decoder import Decoder
from sdjax.models.layers.feed_forward import ExpertMLPs
from sdjax.models.loading.kernel_cases import QUANTIZED, BlockShape, LayerShape
from sdjax.ops.attention import FLOAT8, KVPool, paged_attention
from sdjax.ops.backend import Backend
from sdjax.ops.experts import expert_product
from sdjax.ops.linear import DenseMatrix
from sdjax.ops.quant.block_matrix import BlockMatrix
from sdjax.ops.quant.block_tiles import Tiles
from sdjax.ops.sharded import weight_matrices
from sdjax.ops.triton import tilings
from sdjax.ops.triton.tilings import Choice
from sdjax.platform.memory import bytes_of

_TIMED_BYTES = 2**29  # A trial reads about this much, which is more than any card's cache holds,
_MOST_OPERANDS = 16  # from at most this many matrices or pools.
_MOST_SHAPES = 4
_ROWS = (16, 1, 32, 64, 256)  # The most common come first.
_CONTEXT, _PAGE = 8192, 16


class Trial(NamedTuple):
    """One kernel's work, for which one of its tilings is to be chosen."""

    choice: Choice
    run: Callable[..., Any]  # It takes a backend, and then the operands.
    operands: tuple[Any, ...]  # Each array is only a shape and a type. Zeros take as long as any other numbers.
    case: tuple[str, LayerShape | BlockShape]  # This start-up check runs the same tiling.


def trials_for(model: Decoder, caches_in_fp8: bool) -> list[Trial]:
    """Returns a trial for each choice that the model's steps have, with the most telling first. It may be abstract."""
    backend = model.backend
    shapes = [LayerShape.of(layer, model.config, model.dtype, backend) for layer in model.config.layers]
    layers = list(dict.fromkeys(shapes))
    parts = jax.tree.leaves((model.layers, model.head), is_leaf=lambda value: isinstance(value, ExpertMLPs))
    experts = [part for part in parts if isinstance(part, ExpertMLPs)]
    trials: list[Trial] = []
    for rows in _ROWS:
        trials += _products(model, rows, backend)
        trials += (
            [_experts(experts[0], rows, next(one for one in layers if one.expert_size), backend)] if experts else []
        )
        trials += [_attention(dataclasses.replace(one, caches_in_fp8=caches_in_fp8), rows, backend) for one in layers]
    by_name: dict[str, Trial] = {}
    for trial in trials:
        if len(trial.choice.tilings) > 1:
            by_name.setdefault(trial.choice.name, trial)
    return list(by_name.values())


def _products(model: Decoder, rows: int, backend: Backend) -> Iterator[Trial]:
    """Yields a trial for each form of quantised matrix, on the shapes that hold the most weights."""
    assert backend.arch
    weights: Any = collections.defaultdict(collections.Counter)
    for matrix, shape in weight_matrices((model.layers, model.head), outside=ExpertMLPs):
        if isinstance(matrix, BlockMatrix):
            weights[matrix.tiles.form][shape] += math.prod(shape)

    def multiply(backend: Backend, matrices: list[Tiles], inputs: dict[int, Array]) -> list[Array]:
        return [BlockMatrix(tiles, model.dtype, backend).apply(inputs[tiles.shape[1]]) for tiles in matrices]

    for form, by_shape in weights.items():
        shapes = [shape for shape, _ in by_shape.most_common(_MOST_SHAPES)]
        matrices = _repeated([Tiles.abstract(form, *shape) for shape in shapes])
        inputs = {width: jax.ShapeDtypeStruct((rows, width), model.dtype) for _, width in shapes}
        choice = tilings.product_tilings(form, rows, model.dtype, backend.arch)
        yield Trial(
            choice, multiply, (matrices, inputs), (QUANTIZED, BlockShape(form, shapes[0][1], model.dtype, False))
        )


def _experts(module: ExpertMLPs, tokens: int, layer: LayerShape, backend: Backend) -> Trial:
    """Returns the trial of a layer's larger product, for tokens that choose their experts at random."""
    assert backend.arch
    count, choices = module.spec.count, module.spec.chosen
    chosen = np.random.default_rng(0).random((tokens, count)).argsort(1)[:, :choices].astype(np.int32)
    ((matrix, shape),) = weight_matrices(module.gate_up)
    rows = tilings.expert_rows(tokens, choices, count)
    case: tuple[str, LayerShape | BlockShape] = "experts", layer
    if isinstance(matrix, BlockMatrix):
        form = matrix.tiles.form
        weight: Any = Tiles.abstract(form, *shape)
        choice = tilings.product_tilings(form, rows, layer.dtype, backend.arch, "experts")
        case = QUANTIZED, BlockShape(form, shape[1], layer.dtype, has_experts=True)
    else:
        weight = jax.ShapeDtypeStruct(shape, matrix.array.dtype)
        choice = tilings.expert_tilings(rows, weight.dtype)

    def multiply(backend: Backend, weights: list[Any], x: Array) -> list[Array]:
        product = expert_product(jnp.asarray(chosen), count, backend)
        if isinstance(weight, Tiles):
            return [product(BlockMatrix(tiles, layer.dtype, backend), x) for tiles in weights]
        return [product(DenseMatrix(array, backend.on_cpu), x) for array in weights]

    return Trial(
        choice, multiply, (_repeated([weight]), jax.ShapeDtypeStruct((tokens, 1, shape[1]), layer.dtype)), case
    )


def _attention(layer: LayerShape, tokens: int, backend: Backend) -> Trial:
    """Returns the trial of one request with a long context."""
    assert backend.arch
    group, cache = layer.heads // layer.kv_heads, FLOAT8 if layer.caches_in_fp8 else layer.dtype
    tile = tilings.attention_tokens(group, layer.head_size, tokens)
    data = jax.ShapeDtypeStruct((_CONTEXT, layer.kv_heads, 2, layer.head_size), backend.storage_dtype(cache))
    exponents = jax.ShapeDtypeStruct(data.shape[:-1], np.uint8) if layer.caches_in_fp8 else None

    def attend(backend: Backend, pools: list[tuple[Array, Array | None]], q: Array) -> list[Array]:
        runs, table = Runs.of(jnp.array([tokens]), tokens), jnp.arange(_CONTEXT // _PAGE)[None]
        batch = TokenBatch.causal(runs, table, jnp.array([_CONTEXT - tokens]), jnp.zeros(tokens, jnp.int32))
        pool = functools.partial(KVPool, dtype=cache, page_size=_PAGE, backend=backend)
        return [
            paged_attention(q, pool(data, exponents=scales), batch.layout(tile, None), tile) for data, scales in pools
        ]

    choice = tilings.attention_tilings(tile, group, layer.head_size, layer.dtype, cache, backend.arch)
    q = jax.ShapeDtypeStruct((tokens, layer.heads, layer.head_size), layer.dtype)
    return Trial(choice, attend, (_repeated([(data, exponents)]), q), ("attention", layer))


def _repeated(operands: Sequence[Any]) -> list[Any]:
    copies = min(-(-_TIMED_BYTES // bytes_of(operands)), _MOST_OPERANDS // len(operands))
    return [*operands] * copies
