"""Compares each kernel with XLA's reference, on the device and at a model's own shapes, before the model uses it."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import NO_SLOT, KVCache
from sdjax.models.config import DecoderConfig
from sdjax.models.named import NamedWeights
from sdjax.models.specs import AttentionSpec, DeltaNetSpec, LayerSpec
from sdjax.ops.attention import KVPool, paged_attention, tile_tokens
from sdjax.ops.backend import Backend
from sdjax.ops.experts import NO_EXPERT, Stacking, apply_experts
from sdjax.ops.heads import Heads
from sdjax.ops.linear import make_matrix
from sdjax.ops.norm import Residual
from sdjax.ops.recurrence import DeltaInputs, States, advance, score_nodes

logger = logging.getLogger(__name__)

_Model = TypeVar("_Model", bound=NamedWeights)
_PAGE, _PAGES = 16, 12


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

    @classmethod
    def of(cls, layer: LayerSpec, config: DecoderConfig, dtype: np.dtype, backend: Backend) -> "LayerShape":
        """A recurrent layer is checked together with the model's first attention."""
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
            expert_size=layer.experts.size // backend.shards if layer.experts else 0,
            recurrence=layer.mixer if isinstance(layer.mixer, DeltaNetSpec) else None,
        )

    def uses(self, kernel: str) -> bool:
        return bool({"experts": self.expert_size, "recurrence": self.recurrence}.get(kernel, True))


def with_checked_kernels(model: _Model) -> _Model:
    """The model, which from now on uses the reference if a Triton kernel failed."""
    backend = model.backend
    config = getattr(model, "config", None)  # A drafter may have no decoder layers.
    if backend.kernels == "triton" and isinstance(config, DecoderConfig):
        shapes = {LayerShape.of(layer, config, model.dtype, backend) for layer in config.layers}
        if not all(_all_pass(shape, backend.unsharded) for shape in shapes):
            model.backend = backend.reference
    return model


@functools.cache
def _all_pass(shape: LayerShape, backend: Backend) -> bool:
    for name in KERNEL_CASES:
        if not shape.uses(name):
            continue
        try:
            check_kernel(name, shape, backend)
        except Exception as error:  # Triton, XLA and the driver each fail in ways of their own.
            reason = " ".join(str(error).split())[:300]
            if not _device_works():
                raise RuntimeError(
                    f'the {name} kernel has left the GPU unusable; start again with kernels="reference": {reason}'
                ) from error
            logger.warning("The %s kernel failed its check, so XLA's slower reference runs: %s", name, reason)
            return False
    return True


def _device_works() -> bool:
    """After a bad address, CUDA refuses all further work of the process."""
    try:
        return bool(jnp.ones(()) + 1 == 2)
    except jax.errors.JaxRuntimeError:
        return False


def check_kernel(name: str, shape: LayerShape, backend: Backend) -> float:
    """The largest difference from the reference, as a share of the largest value. It raises if that is too much."""
    case = KERNEL_CASES[name]
    results = (case(_Inputs(shape, each)) for each in (backend, backend.reference))
    errors = []
    for got, expected in zip(*map(jax.tree.leaves, results), strict=True):
        got, expected = np.asarray(got, np.float32), np.asarray(expected, np.float32)
        errors.append(np.abs(got - expected).max() / np.abs(expected).max())
    error, allowed = float(np.max(errors)), max(1e-4, 4 * float(jnp.finfo(shape.dtype).eps))
    if not error <= allowed:
        raise ArithmeticError(f"it differs from the reference by {error:.2g}, and rounding explains {allowed:.2g}")
    return error


class _Inputs:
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
        values = self.wide(self.table.size * _PAGE, shape.kv_heads, 2, shape.head_size).astype(shape.dtype)
        data: Any = values.view(self.backend.storage_dtype(shape.dtype))
        return KVPool(data, shape.dtype, _PAGE, self.backend)


def _add_and_norm(inputs: _Inputs) -> Any:
    size = inputs.shape.hidden_size
    x, update = jnp.asarray(inputs.activations(3, size)), jnp.asarray(inputs.wide(4, 3, size))
    norm = jax.jit(functools.partial(Residual.total_and_norm, eps=1e-6))
    return norm(Residual(x, update, inputs.backend), inputs.activations(size))


def _rotate_and_write(inputs: _Inputs) -> Any:
    shape, slots = inputs.shape, np.array([70, 3, NO_SLOT], np.int32)
    widths = [count * shape.head_size for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
    angle = inputs.wide(len(slots), 1, shape.head_size // 2)
    parts: Any = tuple(inputs.wide(2, len(slots), width) for width in widths)
    biases: Any = tuple(inputs.activations(width) for width in widths if shape.qkv_bias)
    norms: Any = tuple(inputs.activations(shape.head_size) for _ in range(2 * shape.qk_norm))
    angles = jnp.asarray(np.stack([np.cos(angle), np.sin(angle)]))
    heads = Heads(parts, biases, norms, angles, 1e-6, inputs.dtype, shape.query_scale, shape.value_norm)
    q, pool = jax.jit(KVPool.write)(inputs.pool(), slots, heads)
    return q, np.asarray(pool.data).view(shape.dtype)


def _attention(inputs: _Inputs) -> Any:
    """Small and large tiles, each with its keys split between cores and not: those are the kernel's four forms."""
    shape, backend = inputs.shape, inputs.backend

    @functools.partial(jax.jit, static_argnames="split")
    def attend(q: Array, pool: KVPool, counts: Array, split: bool) -> Array:
        if backend.chip:
            chip = dataclasses.replace(backend.chip, cores=4 * shape.heads * len(q) if split else 0)
            pool = pool.replace(backend=dataclasses.replace(backend, chip=chip))
        runs = Runs.of(counts, len(q))
        batch = TokenBatch.causal(runs, jnp.asarray(inputs.table), jnp.array([150, 37]), jnp.zeros(len(q), jnp.int32))
        # The second row's tokens are siblings in a tree: each sees the first of them, and itself.
        own = jnp.where(runs.index[:, None] // 32 == jnp.arange(2)[None, :], 1 << runs.index[:, None] % 32, 0)
        bits = own.at[:, 0].set(own[:, 0] | 1)
        in_tree = runs.row == 1
        batch = batch.replace(base=jnp.where(in_tree, 37, batch.base), bits=jnp.where(in_tree[:, None], bits, 0))
        tile = tile_tokens(backend, shape.heads // shape.kv_heads, shape.head_size, len(q))
        return paged_attention(q, pool, batch.layout(tile, window=120), tile)

    pool, results = inputs.pool(), []
    # The tree is large enough for both words of a mask.
    for counts, padding in (([1, 0], 0), ([5, 34], 1)):
        q = inputs.activations(sum(counts) + padding, shape.heads, shape.head_size)
        forms = [attend(q, pool, np.array(counts, np.int32), split and bool(backend.chip)) for split in (False, True)]
        results.append([np.asarray(form)[: sum(counts)] for form in forms])
    return results


def _keep_paths(inputs: _Inputs) -> Any:
    cache = KVCache((inputs.pool(), inputs.pool()))
    root, path, depth = (np.array(values, np.int32) for values in ([14, 40], [[0, 2, 3, 5], [0, 1, 4, 0]], [3, 2]))
    cache = jax.jit(functools.partial(KVCache.keep_paths, most=8))(cache, inputs.table, root, path, depth)
    pools: Any = cache.layers
    return [np.asarray(pool.data).view(pool.dtype) for pool in pools]


def _experts(inputs: _Inputs) -> Any:
    """The smallest tiles and the largest, each with an expert that nobody chooses, and with a token of padding."""
    shape = inputs.shape
    stacking = Stacking(4, shape.expert_size, shape.hidden_size, 1)
    matrices = [
        make_matrix([inputs.wide(*size) * size[1] ** -0.5], shape.dtype, inputs.backend)
        for size in (stacking.gate_up_shape, stacking.down_shape)
    ]
    apply = jax.jit(functools.partial(apply_experts, stacking=stacking, activation="silu", backend=inputs.backend))
    results = []
    for tokens in (3, 70):
        chosen = np.stack([np.full(tokens, 3), np.arange(tokens) % 2], axis=1).astype(np.int32)
        chosen[-1] = NO_EXPERT
        x = inputs.activations(tokens, shape.hidden_size)
        results.append(np.asarray(apply(*matrices, x, chosen, inputs.wide(tokens, 2)))[:-1])
    return results


def _recurrence(inputs: _Inputs) -> Any:
    """One state goes on and one starts anew. The first then has a tree, which needs both words of its bits."""
    spec = inputs.shape.recurrence
    assert spec
    tokens, group = 40, spec.value_heads // spec.key_heads
    q, k = inputs.wide(2, tokens, 1, spec.key_size) * spec.key_size**-0.5
    g, beta = np.abs(inputs.wide(2, tokens, group)) / 4
    v: Any = inputs.wide(tokens, group, spec.value_size)
    given = DeltaInputs(q, k, v, -g, beta)
    states = States(jnp.asarray(inputs.wide(3, group, spec.key_size, spec.value_size)), inputs.backend)
    spans = np.array([[2, 0, 3, 0], [1, 3, 0, 0], [0, 3, 2, 1]], np.int32)
    out, states = jax.jit(advance)(states, given, spans)
    paths = [1]
    for node in range(1, tokens - 1):
        paths.append(paths[node // 2] | 1 << node)
    bits = np.array([0, *paths], np.uint64).view(np.int32).reshape(tokens, 2)
    score = jax.jit(score_nodes, static_argnames="width")
    scored = score(states, given, bits, np.array([[2, 1, tokens - 1, 0]], np.int32), width=tokens)
    return np.asarray(out)[:5], states.data, np.asarray(scored)[1:]


KERNEL_CASES: dict[str, Callable[[_Inputs], Any]] = {
    "add and norm": _add_and_norm,
    "rope and cache write": _rotate_and_write,
    "attention": _attention,
    "path move": _keep_paths,
    "experts": _experts,
    "recurrence": _recurrence,
}
