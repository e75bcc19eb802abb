"""What lies between a Gated DeltaNet's first product and its rule: the gates, and a short causal convolution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sdjax.ops.dispatch import Backend, operation
from sdjax.ops.linear import sum_terms
from sdjax.ops.recurrence import DeltaInputs


class RawInputs(NamedTuple):
    """What a layer's first product gives for each token."""

    channels: Float[Array, "n channels"]  # The convolution makes the queries, keys and values from these.
    g: Float[Array, "n heads"]
    beta: Float[Array, "n heads"]


class Projected(NamedTuple):
    """The first product as it comes, with the weights that finish it, so that one kernel can do the rest."""

    terms: Float[Array, "terms n outputs"]  # The channels come first. The last are a b for each head, and then an a.
    log_rate: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    taps: Float[Array, "channels taps"]

    def raw(self) -> RawInputs:
        """Returns the inputs, with the channels in the taps' type."""
        outputs, heads = sum_terms(self.terms), len(self.log_rate)
        b, a = outputs[:, -2 * heads : -heads], outputs[:, -heads:]
        g = -jnp.exp(self.log_rate)[None, :] * jax.nn.softplus(a + self.step_bias[None, :])
        return RawInputs(outputs[:, : len(self.taps)].astype(self.taps.dtype), g, jax.nn.sigmoid(b))


class PendingInputs(NamedTuple):
    """What it takes to convolve the draft nodes again, once some are accepted."""

    raw: RawInputs
    taps: Float[Array, "channels taps"]  # These are the convolution's weights, which `commit` is not given.


class Neighbours(NamedTuple):
    """Where the tokens before each one lie, the nearest first. An index past its array's end stands for none."""

    in_batch: Int[Array, "n before"]
    in_history: Int[Array, "n before"]
    in_pending: Int[Array, "n before"] | None  # These two are None if the batch has no draft nodes.
    to_pending: Int[Array, " n"] | None  # A node itself goes there.


@operation
def convolve_batch(
    source: Projected | Array,
    history: Array,
    pending: PendingInputs,
    neighbours: Neighbours,
    key_size: int,
    value_size: int,
    backend: Backend,
) -> tuple[DeltaInputs, Array, PendingInputs]:
    """Returns the rule's inputs, the tokens' channels, and the pending inputs with the batch's nodes among them.

    The tokens are new, or else `source` has their places among the pending.
    """
    if isinstance(source, Projected):
        raw, taps = source.raw(), source.taps
    else:
        raw, taps = RawInputs(*(_rows(field, source) for field in pending.raw)), pending.taps
    before = _rows(raw.channels, neighbours.in_batch) + _rows(history, neighbours.in_history)
    if neighbours.in_pending is not None:
        kept = jax.tree.map(lambda old, new: old.at[neighbours.to_pending].set(new, mode="drop"), pending.raw, raw)
        pending = PendingInputs(kept, taps)
        before += _rows(kept.channels, neighbours.in_pending)
    return convolve(raw, before, taps, key_size, value_size), raw.channels, pending


def convolve(
    raw: RawInputs, before: Float[Array, "size history channels"], taps: Array, key_size: int, value_size: int
) -> DeltaInputs:
    """Returns the rule's inputs, by the causal convolution over each token and those `before` it.

    The last tap meets the token itself. Queries and keys then get a length of 1, and queries their scale.
    """
    size, heads = raw.g.shape
    by_age = taps[:, ::-1].astype(np.float32)
    recent = [raw.channels, *before.swapaxes(0, 1)]
    mixed = jax.nn.silu(sum(by_age[None, :, age] * tokens for age, tokens in enumerate(recent)))
    both = mixed[:, : -heads * value_size].reshape(size, 2, -1, key_size)
    both *= jax.lax.rsqrt((both * both).sum(-1, keepdims=True) + 1e-6)
    v = mixed[:, -heads * value_size :].reshape(size, heads, value_size)
    return DeltaInputs(both[:, 0] * key_size**-0.5, both[:, 1], v, raw.g, raw.beta)


def _rows(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="fill", fill_value=0)
