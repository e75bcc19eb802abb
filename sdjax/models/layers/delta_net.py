"""The Gated DeltaNet sublayer, which is recurrent. `ops/recurrence.py` has its rule."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jaxtyping import Array, Float, Int

from sdjax.cache.batch import NO_ROW, TokenBatch, put_rows, take_rows
from sdjax.cache.paged import KVCache, Paging
from sdjax.cache.recurrent import Places, RecurrentState
from sdjax.models.layers.weights import Linear, RMSNorm, Vector, WeightSource
from sdjax.models.specs import DeltaNetSpec
from sdjax.ops.backend import Backend
from sdjax.ops.recurrence import DeltaInputs, States, advance, scan_sequences, score_nodes
from sdjax.platform.control import after


class RawInputs(NamedTuple):
    """What a layer's first product gives for each token."""

    channels: Float[Array, "n channels"]  # The convolution makes the queries, keys and values from these.
    g: Float[Array, "n heads"]
    beta: Float[Array, "n heads"]


class Pending(NamedTuple):
    """The draft nodes that have been scored since the last commit."""

    raw: RawInputs
    taps: Float[Array, "channels taps"]  # These are the convolution's weights, which `commit` is not given.
    # A drafter adds its nodes level by level, so it also keeps their finished inputs and their bits.
    finished: tuple[DeltaInputs, Int[Array, "nodes 2"]] | None


class DeltaState(struct.PyTreeNode, RecurrentState):
    """The state of one layer: the rule's matrices, the convolution's last inputs, and the pending nodes."""

    states: States
    raw: Float[Array, "slots channels"]  # This is the history of `Places`: the convolution's last inputs.
    pending: Pending

    @property
    def history(self) -> int:
        return len(self.raw) // len(self.states.data)

    def extend(
        self, places: Places, raw: RawInputs, taps: Float[Array, "channels taps"]
    ) -> tuple[Float[Array, "size heads value"], "DeltaState"]:
        """Returns each token's output, and the state with the committed tokens taken in and the nodes pending."""
        nodes, pending = places.nodes, self.pending
        before = take_rows(raw.channels, places.in_batch) + take_rows(self.raw, places.in_history)
        if nodes:
            pending = Pending(put_rows(pending.raw, nodes.own, raw), taps, pending.finished)
            before += take_rows(pending.raw.channels, nodes.before)
        inputs = convolve(raw, before, taps, *self.states.data.shape[2:])

        out, states = advance(self.states, inputs, places.spans)
        if nodes:
            if pending.finished is None:
                scored = score_nodes(states, inputs, nodes.bits, nodes.spans_in_batch, nodes.width)
            else:
                finished = put_rows(pending.finished, nodes.own, (inputs, nodes.bits))
                pending = pending._replace(finished=finished)
                all_scored = score_nodes(states, finished[0], finished[1], nodes.pending_spans, nodes.width)
                scored = take_rows(all_scored, nodes.own)
            out = jnp.where(nodes.own[:, None, None] == NO_ROW, out, scored)
        # Unless the write waits for what was read of the history, XLA copies all of it first.
        history = put_rows(self.raw, after(out, places.to_history), raw.channels)
        return out, DeltaState(states, history, pending)

    def replay(self, places: Places, accepted: Int[Array, " size"]) -> "DeltaState":
        """Takes in these pending nodes as committed tokens."""
        raw = RawInputs(*(take_rows(field, accepted) for field in self.pending.raw))
        return self.extend(places, raw, self.pending.taps)[1]

    def copy_row(self, source: Int[Array, ""], destination: Int[Array, ""]) -> "DeltaState":
        def copied(array: Array, size: int) -> Array:
            row = jax.lax.dynamic_slice_in_dim(array, source * size, size)
            return jax.lax.dynamic_update_slice_in_dim(array, row, destination * size, 0)

        return self.replace(
            states=self.states.replace(data=copied(self.states.data, 1)), raw=copied(self.raw, self.history)
        )


def convolve(
    raw: RawInputs, before: Float[Array, "size history channels"], taps: Array, key_size: int, value_size: int
) -> DeltaInputs:
    """Returns the rule's inputs, by the causal convolution over each token and those `before` it.

    The last tap meets the token itself. Queries and keys then get a length of 1, and queries their scale.
    """
    size, heads = raw.g.shape
    by_age = taps[:, ::-1].astype(jnp.float32)
    recent = [raw.channels, *before.swapaxes(0, 1)]
    mixed = jax.nn.silu(sum(by_age[None, :, age] * tokens for age, tokens in enumerate(recent)))
    both = mixed[:, : -heads * value_size].reshape(size, 2, -1, key_size)
    both *= jax.lax.rsqrt((both * both).sum(-1, keepdims=True) + 1e-6)
    v = mixed[:, -heads * value_size :].reshape(size, heads, value_size)
    return DeltaInputs(both[:, 0] * key_size**-0.5, both[:, 1], v, raw.g, raw.beta)


class DeltaNet(nnx.Module):
    """A `Mixer`. Its state is a `DeltaState`."""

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
    def empty_state(spec: DeltaNetSpec, dtype: np.dtype, backend: Backend, paging: Paging) -> DeltaState:
        rows, nodes = paging.state_rows, paging.pending_nodes
        narrow = backend.activation_dtype(dtype)
        wide = functools.partial(jnp.zeros, dtype=jnp.float32)
        keys = (nodes, spec.key_heads, spec.key_size)
        heads = (nodes, spec.value_heads)
        finished = None
        if paging.adds_levels:
            inputs = DeltaInputs(wide(keys), wide(keys), wide((*heads, spec.value_size)), wide(heads), wide(heads))
            finished = inputs, jnp.zeros((nodes, 2), jnp.int32)
        raw = RawInputs(jnp.zeros((nodes, spec.channels), narrow), wide(heads), wide(heads))
        return DeltaState(
            States(wide((rows, spec.value_heads, spec.key_size, spec.value_size)), backend),
            jnp.zeros((rows * (spec.taps - 1), spec.channels), narrow),
            Pending(raw, jnp.zeros((spec.channels, spec.taps), narrow), finished),
        )

    @staticmethod
    def paged_view(spec: DeltaNetSpec, cache: KVCache, state: DeltaState, batch: TokenBatch) -> Places:
        return Places.of(batch, spec.taps - 1)

    @staticmethod
    def whole_view(spec: DeltaNetSpec, positions: Array) -> Array:
        return positions

    def __call__(
        self, x: Array, view: Places | Array, state: DeltaState | None, live: Array | None, backend: Backend
    ) -> tuple[Array, DeltaState | None]:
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
