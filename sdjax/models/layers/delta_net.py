"""The Gated DeltaNet sublayer, which is recurrent. `ops/recurrence.py` has its rule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from sdjax.cache.batch import TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.cache.recurrent import Pending, Places, RawInputs, RecurrentState, convolve
from sdjax.models.layers.weights import Linear, RMSNorm, Vector, WeightSource
from sdjax.models.specs import DeltaNetSpec
from sdjax.ops.backend import Backend
from sdjax.ops.layout import MASK_BITS
from sdjax.ops.recurrence import DeltaInputs, States, scan_sequences


class DeltaNet(nnx.Module):
    """A `Mixer`. Its state is a `RecurrentState`."""

    name = "linear_attn"

    def __init__(self, spec: DeltaNetSpec, hidden_size: int, eps: float, source: WeightSource) -> None:
        self.spec = spec
        heads = spec.value_heads
        width = heads * spec.value_size
        parts = {"in_proj_qkv": spec.channels, "in_proj_z": width, "in_proj_b": heads, "in_proj_a": heads}
        self.in_proj = Linear(source, hidden_size, parts)
        self.conv1d = Vector(source, "conv1d.weight", spec.channels, 1, spec.taps)
        self.log_rate = Vector(source, "A_log", heads, wide=True)
        self.step_bias = Vector(source, "dt_bias", heads, wide=True)
        self.norm = RMSNorm(source, "norm", spec.value_size, eps)
        self.out_proj = Linear(source, width, {"out_proj": hidden_size}, by_inputs=True)

    @staticmethod
    def traced_as(spec: DeltaNetSpec) -> DeltaNetSpec:
        return spec

    @staticmethod
    def empty_state(spec: DeltaNetSpec, dtype: np.dtype, backend: Backend, paging: Paging) -> RecurrentState:
        rows = paging.rows + paging.saved_states
        nodes = max(1, paging.rows * MASK_BITS if paging.nodes is None else paging.nodes)
        narrow = backend.activation_dtype(dtype)
        wide = functools.partial(jnp.zeros, dtype=jnp.float32)
        keys = (nodes, spec.key_heads, spec.key_size)
        heads = (nodes, spec.value_heads)
        finished = None
        if paging.adds_levels:
            inputs = DeltaInputs(wide(keys), wide(keys), wide((*heads, spec.value_size)), wide(heads), wide(heads))
            finished = inputs, jnp.zeros((nodes, 2), jnp.int32)
        raw = RawInputs(jnp.zeros((nodes, spec.channels), narrow), wide(heads), wide(heads))
        return RecurrentState(
            States(wide((rows, spec.value_heads, spec.key_size, spec.value_size)), backend),
            jnp.zeros((rows * (spec.taps - 1), spec.channels), narrow),
            Pending(raw, jnp.zeros((spec.channels, spec.taps), narrow), finished),
        )

    @staticmethod
    def paged_view(spec: DeltaNetSpec, cache: KVCache, state: RecurrentState, batch: TokenBatch) -> Places:
        return Places.of(batch, spec.taps - 1)

    @staticmethod
    def whole_view(spec: DeltaNetSpec, positions: Array) -> Array:
        return positions

    def __call__(
        self, x: Array, view: Places | Array, state: RecurrentState | None, live: Array | None, backend: Backend
    ) -> tuple[Array, RecurrentState | None]:
        cuts = np.cumsum([size for _, size in self.in_proj.parts])[:-1]
        channels, gate, b, a = jnp.split(self.in_proj.in_float32(x, live), cuts, axis=1)
        g = -jnp.exp(self.log_rate())[None, :] * jax.nn.softplus(a + self.step_bias()[None, :])
        dtype = x.dtype if state is None else state.raw.dtype
        raw = RawInputs(channels.astype(dtype), g, jax.nn.sigmoid(b))
        taps = self.conv1d()[:, 0].astype(dtype)
        if isinstance(view, Places):
            assert state is not None
            out, state = state.extend(view, raw, taps)
        else:
            out = self._over_whole_rows(raw, taps, view)
        gated = self.norm(out).reshape(len(x), -1) * jax.nn.silu(gate)
        return self.out_proj.update(gated.astype(x.dtype), live, backend), state

    def _over_whole_rows(self, raw: RawInputs, taps: Array, positions: Array) -> Array:
        position = positions.reshape(-1, 1)
        before = [jnp.where(position >= age, jnp.roll(raw.channels, age, 0), 0) for age in range(1, self.spec.taps)]
        inputs = convolve(raw, jnp.stack(before, 1), taps, self.spec.key_size, self.spec.value_size)
        return scan_sequences(inputs, positions == 0)
