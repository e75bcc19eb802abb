"""Small runs of each kernel on random inputs, which any backend can make."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.cache.batch import NO_ROW, Runs, TokenBatch
from sdjax.cache.paged import NO_SLOT, KVCache
from sdjax.models.config import DecoderConfig
from sdjax.models.specs import AttentionSpec, DeltaNetSpec, LayerSpec
from sdjax.ops.attention import FLOAT8, KVPool, paged_attention, tile_tokens
from sdjax.ops.backend import Backend
from sdjax.ops.convolution import Neighbours, PendingInputs, Projected, RawInputs, convolve_batch
from sdjax.ops.experts import NO_EXPERT, Stacking, apply_experts
from sdjax.ops.heads import Heads
from sdjax.ops.norm import Residual
from sdjax.ops.quant.block_forms import BlockForm
from sdjax.ops.quant.block_matrix import make_concatenated
from sdjax.ops.recurrence import DeltaInputs, States, advance, score_nodes
from sdjax.ops.tokenwise import Activation, SwigluClamp

QUANTIZED = "quantised product"
_PAGE, _PAGES = 16, 12
# Between them, these take each height of tile that a kernel has.
_PRODUCT_ROWS = (3, 13, 27, 50, 70)
_EXPERT_TOKENS = (3, 13, 27, 70)
# A case runs once. To choose among tilings of the reference's products would take a card far longer than it saves.
_jit = functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})


@dataclasses.dataclass(frozen=True)
class LayerShape:
    """All that the kernels depend on, for one device's part of a layer."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool
    qk_norm: bool
    dtype: np.dtype
    query_scale: float = 1.0
    value_norm: bool = False
    expert_size: int = 0
    recurrence: DeltaNetSpec | None = None
    caches_in_fp8: bool = False
    sinks: bool = False
    expert_bias: bool = False
    expert_clamp: SwigluClamp | None = None

    @classmethod
    def of(cls, layer: LayerSpec, config: DecoderConfig, dtype: np.dtype, backend: Backend) -> "LayerShape":
        """Returns the shape of a layer. A recurrent one is checked together with the model's first attention."""
        mixer = layer.mixer if isinstance(layer.mixer, AttentionSpec) else config.attention_specs[0]
        return cls(
            hidden_size=config.hidden_size,
            heads=mixer.heads // backend.shards,
            kv_heads=backend.held_heads(mixer.kv_heads) // backend.shards,
            head_size=mixer.head_size,
            qkv_bias=mixer.qkv_bias,
            qk_norm=mixer.qk_norm is not None,
            dtype=dtype,
            query_scale=mixer.query_scale,
            value_norm=mixer.value_norm,
            sinks=mixer.sinks,
            expert_size=layer.experts.size // backend.shards if layer.experts else 0,
            expert_bias=bool(layer.experts and layer.experts.bias),
            expert_clamp=layer.experts.clamp if layer.experts else None,
            recurrence=layer.mixer if isinstance(layer.mixer, DeltaNetSpec) else None,
        )

    def __str__(self) -> str:
        cache = " with an fp8 cache" if self.caches_in_fp8 else ""
        sinks = " and their sinks" if self.sinks else ""
        return f"{self.heads} heads of {self.head_size}{sinks} in {self.dtype}{cache}"

    def uses(self, kernel: str) -> bool:
        if self.caches_in_fp8:
            return kernel in ("rope and cache write", "attention", "path move")
        needs = {"experts": self.expert_size, "convolution": self.recurrence, "recurrence": self.recurrence}
        return bool(needs.get(kernel, True))


class BlockShape(NamedTuple):
    """All that the kernels for quantised weights depend on."""

    form: BlockForm
    inputs: int
    dtype: np.dtype
    has_experts: bool


class Inputs:
    """Random arguments, which are the same for every backend."""

    def __init__(self, shape: LayerShape, backend: Backend) -> None:
        self.shape, self.backend, self._rng = shape, backend, np.random.default_rng(0)
        self.dtype = backend.activation_dtype(shape.dtype)
        self.table = self._rng.permutation(2 * _PAGES).reshape(2, _PAGES).astype(np.int32)

    def wide(self, *shape: int) -> np.ndarray:
        return self._rng.standard_normal(shape, np.float32)

    def activations(self, *shape: int) -> np.ndarray:
        return self.wide(*shape).astype(self.dtype)

    def pool(self) -> KVPool:
        shape = self.shape
        dtype = FLOAT8 if shape.caches_in_fp8 else shape.dtype
        values = self.wide(self.table.size * _PAGE, shape.kv_heads, 2, shape.head_size).astype(dtype)
        data: Any = values.view(self.backend.storage_dtype(dtype))
        exponents: Any = self._rng.integers(125, 128, data.shape[:-1], np.uint8) if shape.caches_in_fp8 else None
        return KVPool(data, dtype, _PAGE, self.backend, exponents=exponents)


def _contents(pool: KVPool) -> np.ndarray:
    """Returns a pool's values in its own type, which tells how much rounding to allow.

    So float8 is scaled, and rounded to float8 again.
    """
    if pool.exponents is None:
        return np.asarray(pool.data).view(pool.dtype)
    values = np.asarray(pool.data).view(FLOAT8).astype(np.float32)
    return np.ldexp(values, np.asarray(pool.exponents, np.int32)[..., None] - 127).astype(FLOAT8)


def _add_and_norm(inputs: Inputs) -> Any:
    size = inputs.shape.hidden_size
    x, update = jnp.asarray(inputs.activations(3, size)), jnp.asarray(inputs.wide(4, 3, size))
    norm = _jit(functools.partial(Residual.total_and_norm, eps=1e-6, offset=0.5))
    return norm(Residual(x, update, inputs.backend), inputs.activations(size))


def _rotate_and_write(inputs: Inputs) -> Any:
    shape, slots = inputs.shape, np.array([70, 3, NO_SLOT], np.int32)
    widths = [count * shape.head_size for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
    angle = inputs.wide(len(slots), 1, shape.head_size // 2)
    parts: Any = tuple(inputs.wide(2, len(slots), width) for width in widths)
    biases: Any = tuple(inputs.activations(width) for width in widths if shape.qkv_bias)
    norms: Any = tuple(inputs.activations(shape.head_size) for _ in range(2 * shape.qk_norm))
    angles = jnp.asarray(np.stack([np.cos(angle), np.sin(angle)]))
    heads = Heads(parts, biases, norms, angles, 1e-6, inputs.dtype, shape.query_scale, shape.value_norm)
    q, pool = _jit(KVPool.write)(inputs.pool(), slots, heads)
    return q, _contents(pool)


def _attention(inputs: Inputs) -> Any:
    """Runs the small tiles and the large, each with a sequence that is split between cores and one that is not."""
    shape, backend = inputs.shape, inputs.backend
    sinks: Any = 4 + 2 * inputs.wide(shape.heads) if shape.sinks else None  # These weigh about as much as all the keys.

    @_jit
    def attend(q: Array, pool: KVPool, counts: Array) -> Array:
        runs = Runs.of(counts, len(q))
        batch = TokenBatch.causal(runs, jnp.asarray(inputs.table), jnp.array([150, 37]), jnp.zeros(len(q), jnp.int32))
        # The second row's tokens are siblings in a tree: each sees the first of them, and itself.
        own = jnp.where(runs.index[:, None] // 32 == jnp.arange(2)[None, :], 1 << runs.index[:, None] % 32, 0)
        bits = own.at[:, 0].set(own[:, 0] | 1)
        in_tree = runs.row == 1
        batch = batch.replace(base=jnp.where(in_tree, 37, batch.base), bits=jnp.where(in_tree[:, None], bits, 0))
        tile = tile_tokens(backend, shape.heads // shape.kv_heads, shape.head_size, len(q))
        return paged_attention(q, pool, batch.layout(tile, window=120), tile, sinks)

    pool, results = inputs.pool(), []
    # The tree is large enough for both words of a mask.
    for counts, padding in (([1, 0], 0), ([0, 1], 0), ([5, 34], 1)):
        q = inputs.activations(sum(counts) + padding, shape.heads, shape.head_size)
        results.append(np.asarray(attend(q, pool, np.array(counts, np.int32)))[: sum(counts)])
    return results


def _keep_paths(inputs: Inputs) -> Any:
    cache = KVCache((inputs.pool(), inputs.pool()))
    root, path, depth = (np.array(values, np.int32) for values in ([14, 40], [[0, 2, 3, 5], [0, 1, 4, 0]], [3, 2]))
    cache = _jit(functools.partial(KVCache.keep_paths, most=8))(cache, inputs.table, root, path, depth)
    pools: Any = cache.layers
    return list(map(_contents, pools))


def _experts(inputs: Inputs) -> Any:
    shape = inputs.shape
    stacking = Stacking(4, shape.expert_size, shape.hidden_size, 1)
    weights = [inputs.wide(*size) * size[1] ** -0.5 for size in (stacking.gate_up_shape, stacking.down_shape)]
    biases = tuple(inputs.activations(len(weight)) if shape.expert_bias else None for weight in weights)
    clamp = shape.expert_clamp and shape.expert_clamp._replace(limit=1.0)  # Random inputs seldom reach a model's own.
    return _through_experts(weights, stacking, shape.dtype, inputs.backend, clamp or "silu", biases)


def _through_experts(
    weights: list[Any],
    stacking: Stacking,
    dtype: np.dtype,
    backend: Backend,
    activation: Activation | SwigluClamp = "silu",
    biases: Any = (None, None),
) -> Any:
    """Runs tiles of every height, each with an expert that nobody chooses and a token of padding."""
    matrices = [make_concatenated([weight], dtype, backend) for weight in weights]
    apply = _jit(functools.partial(apply_experts, stacking=stacking, activation=activation, backend=backend))
    rng, results = np.random.default_rng(1), []
    for tokens in _EXPERT_TOKENS:
        chosen = np.stack([np.full(tokens, 3), np.arange(tokens) % 2], axis=1).astype(np.int32)
        chosen[-1] = NO_EXPERT
        x = rng.normal(size=(tokens, stacking.hidden_size)).astype(backend.activation_dtype(dtype))
        results.append(np.asarray(apply(*matrices, x, chosen, rng.random((tokens, 2), np.float32), biases=biases))[:-1])
    return results


def _quantized_products(shape: BlockShape, backend: Backend) -> Any:
    """Multiplies by tiles of every height."""
    rng = np.random.default_rng(0)
    matrix = make_concatenated([shape.form.random(136, shape.inputs)], shape.dtype, backend)
    multiply, dtype = _jit(type(matrix).apply), backend.activation_dtype(shape.dtype)
    results = [multiply(matrix, rng.normal(size=(rows, shape.inputs)).astype(dtype)) for rows in _PRODUCT_ROWS]
    if shape.has_experts:
        stacking = Stacking(4, 96, 128, 1)
        weights = [shape.form.random(*size) for size in (stacking.gate_up_shape, stacking.down_shape)]
        results += _through_experts(weights, stacking, shape.dtype, backend)
    return results


def _convolution(inputs: Inputs) -> Any:
    """Takes a committed token and a chain of nodes after it. Then it takes two of those nodes again, as accepted."""
    spec = inputs.shape.recurrence
    assert spec
    spec = dataclasses.replace(spec, key_heads=1, value_heads=spec.value_heads // spec.key_heads)
    tokens, slots, heads, before = 5, 7, spec.value_heads, spec.taps - 1
    token = np.arange(tokens, dtype=np.int32)
    earlier = token[:, None] - 1 - np.arange(before, dtype=np.int32)[None, :]
    in_history = np.where(earlier < 0, slots + earlier, NO_ROW)
    as_nodes = np.where(earlier > 0, earlier + 1, NO_ROW), np.where(token > 0, token + 1, NO_ROW)
    first: Any = np.where(earlier == 0, 0, NO_ROW), in_history, *as_nodes
    second: Any = np.where(earlier >= 0, earlier, NO_ROW), in_history, None, None

    history, old_taps, taps = (
        inputs.activations(*shape) for shape in [(slots, spec.channels)] + 2 * [(spec.channels, spec.taps)]
    )
    old: Any = inputs.activations(slots, spec.channels), *inputs.wide(2, slots, heads)
    new: Any = 3 * inputs.wide(2, tokens, spec.channels + 2 * heads + 8), *inputs.wide(2, heads), taps
    sizes: Any = {"key_size": spec.key_size, "value_size": spec.value_size, "backend": inputs.backend}
    convolve = _jit(functools.partial(convolve_batch, **sizes))
    scored = convolve(
        Projected(*new), history, PendingInputs(RawInputs(*old), jnp.asarray(old_taps)), Neighbours(*first)
    )
    accepted = np.array([2, 4, NO_ROW, NO_ROW, NO_ROW], np.int32)
    return scored, convolve(accepted, history, scored[2], Neighbours(*second))


def _recurrence(inputs: Inputs) -> Any:
    """Advances one state by a few tokens, and starts another with a prompt. The first then scores trees.

    The larger tree needs both words of its bits.
    """
    spec = inputs.shape.recurrence
    assert spec
    tokens, group = 128, spec.value_heads // spec.key_heads
    q, k = inputs.wide(2, tokens, 1, spec.key_size) * spec.key_size**-0.5
    g, beta = np.abs(inputs.wide(2, tokens, group)) / 4
    v: Any = inputs.wide(tokens, group, spec.value_size)
    given = DeltaInputs(q, k, v, -g, beta)
    states = States(jnp.asarray(inputs.wide(3, group, spec.key_size, spec.value_size)), inputs.backend)
    spans = np.array([[2, 0, 3, 0], [1, 3, 0, 0], [0, 3, 37, 1]], np.int32)
    out, states = _jit(advance, static_argnums=3)(states, given, spans, inputs.dtype)
    results = [np.asarray(out)[:40], states.data]

    paths = [1]
    for node in range(1, tokens - 1):
        paths.append((paths[node // 2] | 1 << node) % 2**64)
    bits = np.array([0, *paths], np.uint64).view(np.int32).reshape(tokens, 2)
    score = _jit(score_nodes, static_argnames="width")
    for nodes in (15, 31, 39):
        scored = score(states, given, bits, np.array([[2, 1, nodes, 0]], np.int32), width=nodes)
        results.append(np.asarray(scored)[1 : 1 + nodes])
    return results


KERNEL_CASES: dict[str, Callable[[Inputs], Any]] = {
    "add and norm": _add_and_norm,
    "rope and cache write": _rotate_and_write,
    "attention": _attention,
    "path move": _keep_paths,
    "experts": _experts,
    "convolution": _convolution,
    "recurrence": _recurrence,
}


def run_case(name: str, shape: LayerShape | BlockShape, backend: Backend) -> Any:
    """Returns the arrays that the case of this name gives on this backend."""
    if isinstance(shape, BlockShape):
        return _quantized_products(shape, backend)
    return KERNEL_CASES[name](Inputs(shape, backend))
