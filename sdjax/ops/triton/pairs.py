"""Makes 16-bit floats of codes, and scales them, with instructions that serve two values at once.

They are written in PTX, since Triton would take the values one by one. Each half of a result depends only on the same
half of the operands, so it does not matter which two values Triton puts together.
"""

import numpy as np
import triton
import triton.language as tl

from sdjax.ops.quant.block_weights import BITS, TABLES

# The first eight values of "iq4" are negative, and the last eight positive. These words have the sizes of all.
_IQ4_SIZES = np.abs(TABLES["iq4"]).astype(np.uint8).view(np.uint32)
_WITH_SIGNS = (0xA280, 0xB391)  # These select a byte of each half, and put its sign in the byte above.
_AND_OR, _AND_NOT_OR = 0xEA, 0xAE  # With these tables, `lop3` gives a & b | c, and ~a & b | c.


class _Assembly:
    """Writes the PTX for bfloat16 or for float16. The result is $0, the codes are in $1 and their high bits in $2."""

    def __init__(self, dtype: tl.dtype) -> None:
        self.is_bfloat = dtype == tl.bfloat16
        self.fma = "fma.rn.bf16x2" if self.is_bfloat else "fma.rn.f16x2"
        self.mantissa = 7 if self.is_bfloat else 10
        self.bias = 127 if self.is_bfloat else 15
        self.base = self._power_of_two(self.mantissa)  # An integer in the mantissa of this number is added to it.

    def decoding(self, encoding: str, shift: int, high_shift: int) -> str:
        if encoding == "fp8":
            lines = self._minifloats("$0", "$1", _WITH_SIGNS[shift // 8], exponent=4, mantissa=3)
        elif encoding == "fp4":
            lines = self._float4(shift)
        elif encoding == "iq4":
            lines = self._looked_up(shift)
        elif encoding == "int8":
            lines = self._bytes(shift // 8)
        else:
            lines = self._nibbles(shift) + self._high_bits(BITS[encoding], high_shift)
        return "{ .reg .b32 %word, %other, %factor, %mask; " + " ".join(lines) + " }"

    def scaling(self, converts: bool) -> str:
        """Returns the PTX for four float8 in $2, which give $0 and $1, times the pairs $3 and $4."""
        lines = ["mov.b32 {%low, %high}, $2;", "mov.b32 %other, 0;"]
        for pair, half, scale, bytes_and_signs in (("$0", "%low", "$3", 0x9180), ("$1", "%high", "$4", 0xB3A2)):
            if converts:
                lines.append(f"cvt.rn.f16x2.e4m3x2 {pair}, {half};")
                lines += self._from_float16(pair)
            else:
                lines += self._minifloats(pair, "$2", bytes_and_signs, exponent=4, mantissa=3)
                lines.append(f"mov.b32 %factor, {self._both(self._power_of_two(self.bias - 7))};")
                lines.append(f"{self.fma} {pair}, {pair}, %factor, %other;")
            lines.append(f"{self.fma} {pair}, {pair}, {scale}, %other;")
        return "{ .reg .b16 %low, %high, %a, %b; .reg .b32 %word, %other, %factor; " + " ".join(lines) + " }"

    def _from_float16(self, pair: str) -> list[str]:
        if not self.is_bfloat:
            return []
        widened = [f"mov.b32 {{%a, %b}}, {pair};", "cvt.f32.f16 %word, %a;", "cvt.f32.f16 %factor, %b;"]
        return [*widened, f"prmt.b32 {pair}, %word, %factor, 0x7632;"]

    def _nibbles(self, shift: int) -> list[str]:
        return [
            f"shr.u32 $0, $1, {shift};",
            f"lop3.b32 $0, $0, {self._both(0x0F)}, {self._both(self.base)}, {_AND_OR};",
        ]

    def _high_bits(self, bits: int, shift: int) -> list[str]:
        if bits == 4:
            return []
        moved = f"{'shl' if shift < 4 else 'shr'}.b32 %other, $2, {abs(4 - shift)};"
        return [moved, f"lop3.b32 $0, %other, {self._both(2**bits - 16)}, $0, {_AND_OR};"]

    def _bytes(self, byte: int) -> list[str]:
        """bfloat16's mantissa has no room for a byte's top bit. So that bit says whether to subtract 128 or 256."""
        lines = [self._in_mantissas("$0", "$1", byte)]
        if self.is_bfloat:
            lines.append(f"lop3.b32 %other, $0, {self._both(0x80)}, {self._both(self.base)}, {_AND_NOT_OR};")
            lines += [f"and.b32 $0, $0, {self._both(0xFF7F)};", self._subtract("%other")]
        return lines

    def _float4(self, shift: int) -> list[str]:
        lines = [f"shl.b32 %word, $1, {4 - shift % 8};"]
        lines += self._minifloats("$0", "%word", _WITH_SIGNS[shift // 8], exponent=2, mantissa=1)
        if not self.is_bfloat:  # float16's range has no room for a scale that would make up for the bias.
            lines.append(f"mov.b32 %factor, {self._both(self._power_of_two(self.bias - 1))};")
            lines.append("mul.rn.f16x2 $0, $0, %factor;")
        return lines

    def _looked_up(self, shift: int) -> list[str]:
        """Each nibble selects one of eight bytes. A nibble of 8 or more gives that byte's sign instead, which is 0."""
        byte, nibble = shift // 8, shift % 8 // 4
        return [
            f"prmt.b32 %word, $1, 0, 0x{byte + 2}{byte};",
            "xor.b32 %other, %word, 0x8888;",
            self._of_each_thread(_IQ4_SIZES[0]),
            f"prmt.b32 %word, %factor, {_IQ4_SIZES[1]}, %word;",
            self._of_each_thread(_IQ4_SIZES[2]),
            f"prmt.b32 %other, %factor, {_IQ4_SIZES[3]}, %other;",
            self._in_mantissas("$0", "%other", nibble),
            self._in_mantissas("%word", "%word", nibble),
            self._subtract("%word"),
        ]

    @staticmethod
    def _of_each_thread(constant: int) -> str:
        """Puts a constant in %factor, so that ptxas keeps it there. It would make a plain one anew at each use."""
        masks = "mov.b32 %factor, %lanemask_lt; mov.b32 %mask, %lanemask_gt;"  # No bit is in both.
        return f"{masks} lop3.b32 %factor, %factor, %mask, {constant}, {_AND_OR};"

    def _in_mantissas(self, result: str, word: str, byte: int) -> str:
        """Adds this byte of each half to `base`."""
        return f"{self._of_each_thread(self.base >> 8)} prmt.b32 {result}, {word}, %factor, 0x4{byte + 2}4{byte};"

    def _minifloats(self, result: str, word: str, with_signs: int, exponent: int, mantissa: int) -> list[str]:
        """Moves the floats at the top of the selected bytes to their places in this type. They keep their own bias."""
        kept = 0x8000 | (2 ** (exponent + mantissa) - 1) << (self.mantissa - mantissa)
        return [
            f"prmt.b32 {result}, {word}, 0, {hex(with_signs)};",
            f"shl.b32 {result}, {result}, {self.mantissa + exponent - 7};",
            f"and.b32 {result}, {result}, {self._both(kept)};",
        ]

    def _subtract(self, other: str) -> str:
        """Cards before the H100 have no other arithmetic for bfloat16 than `fma`."""
        minus_one = self._both(0x8000 | self._power_of_two(0))
        return f"mov.b32 %factor, {minus_one}; {self.fma} $0, {other}, %factor, $0;"

    def _power_of_two(self, exponent: int) -> int:
        return (self.bias + exponent) << self.mantissa

    @staticmethod
    def _both(bits: int) -> str:
        return hex(bits * 0x10001)


@triton.constexpr_function
def offset_of(encoding, dtype):
    """Returns what `from_codes` adds to each value."""
    if encoding == "int8" and dtype == tl.bfloat16:
        return -128.0
    return 2.0 ** _Assembly(dtype).mantissa if encoding.startswith("int") else 0.0


@triton.constexpr_function
def unit_of(encoding, dtype):
    """Returns what `from_codes` divides each value by."""
    if encoding == "fp4" and dtype == tl.bfloat16:
        return 2.0**126
    return 2.0 ** (_Assembly(dtype).bias - 7) if encoding == "fp8" else 1.0


@triton.constexpr_function
def _decoding(encoding, shift, high_shift, dtype):
    return _Assembly(dtype).decoding(encoding, shift, high_shift)


@triton.constexpr_function
def _scaling(dtype, capability):
    return _Assembly(dtype).scaling(converts=capability >= 89)


@triton.constexpr_function
def _multiplying(dtype):
    return f"{_Assembly(dtype).fma} $0, $1, $2, $3;"


@triton.jit
def from_codes(
    codes, high_bits, ENCODING: tl.constexpr, SHIFT: tl.constexpr, HIGH_SHIFT: tl.constexpr, DTYPE: tl.constexpr
):
    """Returns the exact values of the codes that start at these bits of 16, but see `offset_of` and `unit_of`.

    A float8's NaN becomes 480.
    """
    ASSEMBLY: tl.constexpr = _decoding(ENCODING, SHIFT, HIGH_SHIFT, DTYPE)
    return tl.inline_asm_elementwise(ASSEMBLY, "=&r,r,r", [codes, high_bits], DTYPE.value, True, 2)


@triton.jit
def scaled_float8(bits, scale, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr):
    """Returns float8 times a scale, by the card's own conversion if it has one. Without that, NaN becomes 480.

    It is not marked as pure. Triton would otherwise move it to where each warp loads its own copy of the bytes.
    But for a card with tensor memory Triton cannot pipeline it unless it is pure, and then ends the process.
    """
    IS_PURE: tl.constexpr = CAPABILITY >= 100 and CAPABILITY < 120
    ASSEMBLY: tl.constexpr = _scaling(DTYPE, CAPABILITY)
    return tl.inline_asm_elementwise(ASSEMBLY, "=&r,=&r,r,r,r", [bits, scale.to(DTYPE)], DTYPE.value, IS_PURE, 4)


@triton.jit
def multiply_add(a, b, c, DTYPE: tl.constexpr):
    """Returns a * b + c, of which each is first rounded to DTYPE."""
    operands = a.to(DTYPE), b.to(DTYPE), c.to(DTYPE)
    return tl.inline_asm_elementwise(_multiplying(DTYPE), "=r,r,r,r", operands, DTYPE.value, True, 2)
