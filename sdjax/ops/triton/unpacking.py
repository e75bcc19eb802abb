"""Turns a run of a weight's `Tiles` into floats, in registers.

16-bit types are made in pairs, as in Marlin (Frantar et al. 2024). float32, and the interpreter, take one at a time.

Triton loads the codes straight into the registers that tensor cores take only if all else that the weights are made of
is loaded too, or constant. So there is no `tl.arange` among the values here, and a shift that varies is looked up.
"""

import math

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from sdjax.ops.quant import block_tiles
from sdjax.ops.quant.block_weights import TABLES
from sdjax.ops.triton import pairs
from sdjax.ops.triton.minifloats import from_float4, from_float8
from sdjax.ops.triton.tilings import PRODUCT_STEP

STEP = tl.constexpr(PRODUCT_STEP)
BYTE_SHIFTS = np.arange(0, 32, 8, dtype=np.int32)
_TILE = tl.constexpr(block_tiles.TILE)
_IQ4 = tl.constexpr(tuple(TABLES["iq4"].tolist()))


@triton.constexpr_function
def _plane_bits(form, name):
    return form.planes.get(name, 0)


@triton.constexpr_function
def _bytes_of(kind):
    return jnp.dtype(kind).itemsize


@triton.constexpr_function
def _rounded_down(offset, span):
    """Returns the least offset that lies in the same span of inputs as this one, whichever step they are in.

    Runs that share a load thus ask for it alike, and the compiler keeps one of them.
    """
    return offset - offset % math.gcd(span, STEP.value)


@triton.constexpr_function
def _takes_pairs(dtype, capability):
    return dtype != tl.float32 and capability >= 80


@triton.constexpr_function
def shrinkage(form, dtype, capability):
    """Returns what `unpack` divides the weights by. Otherwise a large scale, times a large unit, would overflow."""
    has_large_unit = _takes_pairs(dtype, capability) and pairs.unit_of(form.encoding, dtype) > 2**64
    return 2.0**32 if has_large_unit else 1.0


@triton.jit
def unpack(
    arrays,
    output,
    step,
    OFFSET: tl.constexpr,
    FORM: tl.constexpr,
    INPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
    CAPABILITY: tl.constexpr,
):
    """Returns [outputs, run] weights, for the step's inputs from OFFSET on. Past a row's end they are only finite.

    `arrays` points to each of `ARRAYS` and then to `BYTE_SHIFTS`. `output` is a column of the outputs' numbers.
    """
    codes_ptr, high_bits_ptr, scales_ptr, zero_points_ptr, mins_ptr, super_scales_ptr, super_mins_ptr, shifts = arrays
    reading = output, tl.cast(step, tl.uint32) * STEP, shifts  # Each load needs the outputs and the first input.
    ENCODING: tl.constexpr = FORM.encoding
    IN_PAIRS: tl.constexpr = _takes_pairs(DTYPE, CAPABILITY)
    UNIT: tl.constexpr = pairs.unit_of(ENCODING, DTYPE) if IN_PAIRS else 1.0
    SHRUNK: tl.constexpr = 1 / shrinkage(FORM, DTYPE, CAPABILITY)
    scale = _factor(scales_ptr, super_scales_ptr, reading, OFFSET, FORM, INPUTS, "scales", UNIT * SHRUNK)
    zero = tl.full(scale.shape, FORM.zero / UNIT, tl.float32)
    if zero_points_ptr is not None:
        zero += _factor(zero_points_ptr, None, reading, OFFSET, FORM, INPUTS, "zero_points", 1 / UNIT)
    addend = tl.zeros_like(scale)
    if mins_ptr is not None:
        addend = _factor(mins_ptr, super_mins_ptr, reading, OFFSET, FORM, INPUTS, "mins", -SHRUNK)

    RUN: tl.constexpr = FORM.run
    BITS: tl.constexpr = _plane_bits(FORM, "codes")
    HIGH_BITS: tl.constexpr = _plane_bits(FORM, "high_bits")
    SHIFT: tl.constexpr = OFFSET // RUN * BITS % 16
    HIGH_SHIFT: tl.constexpr = OFFSET // RUN * HIGH_BITS % 16
    codes = _load_unit(codes_ptr, reading, OFFSET, RUN * 16 // BITS, RUN, INPUTS)
    high_bits = _load_unit(high_bits_ptr, reading, OFFSET, RUN * 16 // HIGH_BITS, RUN, INPUTS) if HIGH_BITS else codes
    if HIGH_BITS == 1:  # A step takes only one byte of each item.
        high_bits >>= _shift_to(step % 2, reading).to(tl.uint16)

    if IN_PAIRS:
        values = pairs.from_codes(codes, high_bits, ENCODING, SHIFT, HIGH_SHIFT, DTYPE)
        ADDED: tl.constexpr = pairs.offset_of(ENCODING, DTYPE)
        if zero_points_ptr is not None or ADDED + FORM.zero != 0:  # These are whole numbers, so this is exact.
            values = pairs.multiply_add(zero + ADDED, tl.full(zero.shape, -1, tl.float32), values, DTYPE)
        weights = pairs.multiply_add(values, scale, addend, DTYPE)
    else:
        codes = codes.to(tl.int32) >> SHIFT & 2**BITS - 1
        codes |= (high_bits.to(tl.int32) >> HIGH_SHIFT & 2**HIGH_BITS - 1) << 4
        weights = ((_values(codes, ENCODING) - zero) * scale + addend).to(DTYPE)
    return weights


@triton.jit
def _load_unit(pointer, reading, OFFSET: tl.constexpr, SPAN: tl.constexpr, ITEMS: tl.constexpr, INPUTS: tl.constexpr):
    """Returns [outputs, ITEMS], from an array with a unit for each SPAN inputs. Past a row's end it takes the last."""
    output, start, _ = reading
    UNITS: tl.constexpr = (INPUTS + SPAN - 1) // SPAN
    unit = ((start + _rounded_down(OFFSET, SPAN)) // SPAN).to(tl.int32)
    if INPUTS % STEP.value != 0:
        unit = tl.minimum(unit, UNITS - 1)
    first_unit = pointer + ((output // _TILE).to(tl.int64) * (UNITS * _TILE) + output % _TILE) * ITEMS
    return tl.load(first_unit + tl.arange(0, ITEMS)[None, :] + unit * (_TILE * ITEMS))


@triton.jit
def _shift_to(byte, reading):
    """Returns a column of 8 * byte."""
    output, _, shifts_ptr = reading
    return tl.load(shifts_ptr + tl.zeros_like(output) + byte)


@triton.jit
def _factor(
    own_ptr,
    super_ptr,
    reading,
    OFFSET: tl.constexpr,
    FORM: tl.constexpr,
    INPUTS: tl.constexpr,
    NAME: tl.constexpr,
    TIMES: tl.constexpr,
):
    """Returns a column of the group's factors in float32, times those of its super group, and times a constant.

    The runs of a step mostly share their super group, so the constant goes to that.
    """
    KIND: tl.constexpr = "float8_e8m0fnu" if FORM.has_exponents else getattr(FORM, NAME)
    common = TIMES * (256.0 if KIND == "uint8" else 1.0)
    if super_ptr is not None:
        SUPER_KIND: tl.constexpr = FORM.super_scales if NAME == "scales" else FORM.super_mins
        common *= _stored_factor(super_ptr, reading, OFFSET, SUPER_KIND, FORM.super_group, INPUTS)
        common *= 256.0 if SUPER_KIND == "uint8" else 1.0
    return _stored_factor(own_ptr, reading, OFFSET, KIND, FORM.group, INPUTS) * common


@triton.jit
def _stored_factor(
    pointer, reading, OFFSET: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr
):
    """Returns a column of float32. A float8 (e4m3) comes as 1 / 256 of its value."""
    BYTES: tl.constexpr = _bytes_of(KIND)
    SPAN: tl.constexpr = GROUP * 4 // BYTES
    word = _load_unit(pointer, reading, OFFSET, SPAN, 1, INPUTS)
    STAYS: tl.constexpr = STEP % SPAN == 0 or BYTES == 4 or GROUP >= INPUTS  # It has one place in every step's word.
    BYTE: tl.constexpr = OFFSET // GROUP * BYTES % 4 if STAYS else 0
    if not STAYS:
        word >>= _shift_to((reading[1] + _rounded_down(OFFSET, GROUP)) // GROUP * BYTES % 4, reading)

    if KIND == "float32":
        factor = word.to(tl.float32, bitcast=True)
    elif KIND == "bfloat16":
        factor = (word >> 8 * BYTE << 16).to(tl.float32, bitcast=True)
    elif KIND == "float16":
        factor = (word >> 8 * BYTE).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "int8":
        factor = (word >> 8 * BYTE).to(tl.int8).to(tl.float32)
    elif KIND == "float8_e8m0fnu":
        moved = word >> 1 if BYTE == 3 else word << (23 - 8 * BYTE)
        factor = (moved & 0x7F800000).to(tl.float32, bitcast=True)
    else:  # Two float8 at a time move to the places of two float16.
        high_bytes = word << (8 - 8 * (BYTE % 2))
        signs, sizes = high_bytes & (0x80008000 - 2**32), (high_bytes >> 1) & 0x3F803F80
        halves = signs | sizes
        factor = (halves >> 16 * (BYTE // 2)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return factor


@triton.jit
def _values(codes, ENCODING: tl.constexpr):
    if ENCODING == "fp8":
        values = from_float8(codes)
    elif ENCODING == "fp4":
        values = from_float4(codes)
    elif ENCODING == "iq4":
        values = tl.zeros(codes.shape, tl.float32)
        for code in tl.static_range(16):
            values = tl.where(codes == code, _IQ4[code], values)
    else:
        values = codes.to(tl.float32)
    return values
