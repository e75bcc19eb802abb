"""float8 (e4m3) and float4 (e2m1) by bit operations, since only newer cards have instructions for them."""

import triton
import triton.language as tl


@triton.jit
def from_float8(bits):
    """Decodes float8. Its exponent and mantissa, in the place of a float16's, give 1 / 256 of its value."""
    wide = bits.to(tl.uint16)
    half = (wide & 0x7F) << 7
    half |= (half + 0x80) & 0x4000  # All ones mean NaN, and only they carry into the top bit of the exponent.
    return (half | (wide & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def power_of_two(exponent):
    """Returns the float32 that has these bits as its exponent."""
    return (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def from_float4(bits):
    wide = bits.to(tl.uint16)
    return ((wide & 7) << 9 | (wide & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def to_float8(x):
    """Rounds a float32 to the nearest, and to even at a tie. A large one becomes the largest, but infinity is NaN."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # The sum's last bit is worth 2 ** -9.
    code = tl.where(tl.abs(x) < float("inf"), tl.where(size < 2.0**-6, subnormal, normal), 0x7F)
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
