"""Rounds a weight to a few bits at load, with no calibration data.

Each 32 inputs get a scale and a minimum. Those are int8, under two factors for each 256 inputs.
"""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.ops.quant.block_weights import BITS, BLOCK, Blocks, concatenate, each_array, pack_codes, reshaped

_SUPER_GROUP = 256
_AT_ONCE = 2**21  # This many values are rounded by one program, so that no device needs room for a whole tensor.
_IN_FLIGHT = 4  # The device works on this many pieces while the host waits for the oldest.
_REFITS = 3


def round_to_blocks(weight: np.ndarray | Array, encoding: str) -> Blocks:
    """Rounds a weight of [..., outputs, inputs] to this encoding. The result is on the host."""
    rows = weight.reshape(-1, weight.shape[-1])
    step = _rows_at_once(rows)
    pieces = []
    in_flight: collections.deque[Blocks] = collections.deque()
    for start in range(0, len(rows), step):
        if len(in_flight) == _IN_FLIGHT:
            pieces.append(jax.device_get(in_flight.popleft()))
        in_flight.append(jax.copy_to_host_async(_round(rows[start : start + step], encoding)))
    pieces += jax.device_get(list(in_flight))
    return reshaped(concatenate(pieces), *weight.shape[:-1])


def rounded_noise(weight: np.ndarray, encoding: str) -> Blocks:
    """Rounds the first rows of a random weight and repeats them, which takes little more time than a copy."""
    rows = weight.reshape(-1, weight.shape[-1])
    first = round_to_blocks(rows[: _rows_at_once(rows)], encoding)
    return first[np.resize(np.arange(len(first)), weight.shape[:-1])]


def abstract_rounded(shape: tuple[int, ...], encoding: str) -> Blocks:
    """Returns what `round_to_blocks` would, with arrays that take no memory."""
    row = jax.eval_shape(functools.partial(_round, encoding=encoding), jax.ShapeDtypeStruct((1, shape[-1]), np.float32))
    return each_array(lambda array: np.broadcast_to(np.zeros((), array.dtype), (*shape[:-1], array.shape[1])), row)


def _rows_at_once(rows: np.ndarray | Array) -> int:
    return max(1, _AT_ONCE // rows.shape[1])


@functools.partial(jax.jit, static_argnames="encoding")
def _round(rows: Array, encoding: str) -> Blocks:
    count, inputs = rows.shape
    padded = jnp.pad(rows.astype(jnp.float32), ((0, 0), (0, -inputs % _SUPER_GROUP)), mode="edge")
    x = padded.reshape(count, -1, _SUPER_GROUP // BLOCK, BLOCK)
    largest = 2 ** BITS[encoding] - 1

    def nearest_codes(scale: Array, low: Array) -> Array:
        return jnp.clip(jnp.round((x - low) / jnp.maximum(scale, 1e-30)), 0, largest)

    low = x.min(-1, keepdims=True)
    scale = (x.max(-1, keepdims=True) - low) / largest
    for _ in range(_REFITS):
        scale, low = _fit_line(nearest_codes(scale, low), x)

    scales, super_scales = _in_two_levels(scale)
    mins, super_mins = _in_two_levels(-low)
    codes = nearest_codes(scales * super_scales, -mins * super_mins).astype(jnp.uint8).reshape(count, -1)
    groups = -(-inputs // BLOCK)
    return Blocks(
        encoding=encoding,
        inputs=inputs,
        group=BLOCK,
        **pack_codes(codes[:, :inputs], BITS[encoding]),
        scales=scales.astype(jnp.int8).reshape(count, -1)[:, :groups],
        mins=mins.astype(jnp.int8).reshape(count, -1)[:, :groups],
        super_group=_SUPER_GROUP,
        super_scales=super_scales.astype(jnp.bfloat16).reshape(count, -1),
        super_mins=super_mins.astype(jnp.bfloat16).reshape(count, -1),
    )


def _fit_line(codes: Array, x: Array) -> tuple[Array, Array]:
    """Returns the slope and the intercept of least squares. Large weights count for more, since they matter more."""
    importance = jnp.abs(x) + jnp.abs(x).mean(-1, keepdims=True) + 1e-20
    shares = importance / importance.sum(-1, keepdims=True)

    def mean(values: Array) -> Array:
        return (shares * values).sum(-1, keepdims=True)

    centred = codes - mean(codes)
    # A group of equal weights has equal codes. Unless both are centred, their rounding errors would make a steep slope.
    slope = mean(centred * (x - mean(x))) / jnp.maximum(mean(centred * centred), 1e-6)
    return slope, mean(x) - slope * mean(codes)


def _in_two_levels(factors: Array) -> tuple[Array, Array]:
    """Returns whole numbers for the groups, and for each super group a unit that bfloat16 holds exactly."""
    unit = jax.lax.reduce_precision(jnp.abs(factors).max(-2, keepdims=True) / 126, exponent_bits=8, mantissa_bits=7)
    return jnp.round(factors / jnp.maximum(unit, 1e-30)), unit
