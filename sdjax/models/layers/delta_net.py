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
from sdjax.ops.convolution import Neighbours, PendingInputs, Projected, RawInputs, convolve, convolve_batch
from sdjax.ops.linear import sum_terms
from sdjax.ops.recurrence import DeltaInputs, States, advance, scan_sequences, score_nodes
from sdjax.platform.control import after


class Pending(NamedTuple):
    """The draft nodes that have been scored since the last commit."""

    inputs: PendingInputs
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
        self, places: Places, source: Projected | Array
    ) -> tuple[Float[Array, "size heads value"], "DeltaState"]:
        """Returns each token's output, and the state with the committed tokens taken in and the nodes pending.

        The tokens are new, or else `source` has their places among the pending.
        """
        nodes, backend = places.nodes, self.states.backend
        among_nodes = (nodes.before, nodes.own) if nodes else (None, None)
        neighbours = Neighbours(places.in_batch, places.in_history, *among_nodes)
        _, _, key_size, value_size = self.states.data.shape
        inputs, channels, kept = convolve_batch(
            source, self.raw, self.pending.inputs, neighbours, key_size, value_size, backend
        )
        pending = self.pending._replace(inputs=kept)

        operand_dtype = self.raw.dtype if isinstance(source, Projected) else jnp.float32  # Only a prompt may round.
        out, states = advance(self.states, inputs, places.spans, operand_dtype)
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
        history = put_rows(self.raw, after(out, places.to_history), channels)
        return out, DeltaState(states, history, pending)

    def replay(self, places: Places, accepted: Int[Array, " size"]) -> "DeltaState":
        """Takes in these pending nodes as committed tokens."""
        return self.extend(places, accepted)[1]

    def copy_row(self, source: Int[Array, ""], destination: Int[Array, ""]) -> "DeltaState":
        def copied(array: Array, size: int) -> Array:
            row = jax.lax.dynamic_slice_in_dim(array, source * size, size)
            return jax.lax.dynamic_update_slice_in_dim(array, row, destination * size, 0)

        return self.replace(
            states=self.states.replace(data=copied(self.states.data, 1)), raw=copied(self.raw, self.history)
        )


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
            Pending(PendingInputs(raw, jnp.zeros((spec.channels, spec.taps), narrow)), finished),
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
        terms = self.in_proj.update(x, live, backend)
        taps = self.conv1d()[:, 0].astype(x.dtype if state is None else state.raw.dtype)
        projected = Projected(terms, self.log_rate(), self.step_bias(), taps)
        if isinstance(view, Places):
            assert state is not None
            out, state = state.extend(view, projected)
        else:
            out = self._over_whole_rows(projected.raw(), taps, view)
        gate = sum_terms(terms[:, :, self.spec.channels : -2 * self.spec.value_heads])
        gated = self.norm(out).reshape(len(x), -1) * jax.nn.silu(gate)
        return self.out_proj.update(gated.astype(x.dtype), live, backend), state

    def _over_whole_rows(self, raw: RawInputs, taps: Array, positions: Array) -> Array:
        position = positions.reshape(-1, 1)
        before = [jnp.where(position >= age, jnp.roll(raw.channels, age, 0), 0) for age in range(1, self.spec.taps)]
        inputs = convolve(raw, jnp.stack(before, 1), taps, self.spec.key_size, self.spec.value_size)
        return scan_sequences(inputs, positions == 0)
