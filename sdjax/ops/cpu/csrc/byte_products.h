// Dot products of unsigned bytes with signed ones, in each instruction set's own way. All give the exact sum.
//
// `dot_bytes` has one contract. Each lane of levels(i, v) has four unsigned bytes, of at most `Largest`, for the inputs
// from 4 i on. It adds their dot product with each row of x to `sums`, over `Count` values of i, which is 4 or 8.
#pragma once

#include "simd.h"

namespace {

// Each lane gets a row's four inputs from 4 i on.
template <class Row>
ALWAYS_INLINE Bits quad_of(const Row& x, int i) { return Bits{} + load<uint32_t>(x.values + 4 * i); }

#if defined(__AVX512VNNI__)

template <int Largest, int Count, int Rows, int Vectors, class Levels, class Row>
ALWAYS_INLINE void dot_bytes(const Levels& levels, const Row* x, Whole (&sums)[Rows][Vectors]) {
  UNROLL for (int i = 0; i < Count; i++)
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < Vectors; v++)
        sums[r][v] = (Whole)_mm512_dpbusd_epi32((__m512i)sums[r][v], (__m512i)levels(i, v), (__m512i)quad_of(x[r], i));
}

#elif defined(__AVX2__)

#if defined(__AVX512F__)
inline Shorts byte_pair_products(Bits a, Bits b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
#else
inline Shorts byte_pair_products(Bits a, Bits b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
#endif

// The products are summed in 16 bits for as long as those hold them. Whole bytes are too large, and go as two nibbles.
template <int Largest, int Count, int Rows, int Vectors, class Levels, class Row>
ALWAYS_INLINE void dot_bytes(const Levels& levels, const Row* x, Whole (&sums)[Rows][Vectors]) {
  constexpr int kDigits = Largest > 63 ? 2 : 1, kLargestDigit = kDigits == 2 ? 15 : Largest;
  constexpr int kRun = kLargestDigit <= 15 ? Count : kLargestDigit <= 31 ? 4 : 2;
  static_assert(kRun * 2 * 127 * kLargestDigit <= 32767 && Count % kRun == 0);
  UNROLL for (int first = 0; first < Count; first += kRun) {
    Shorts runs[Rows][Vectors][kDigits] = {};
    UNROLL for (int i = first; i < first + kRun; i++)
      UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < Vectors; v++)
          UNROLL for (int d = 0; d < kDigits; d++) {
            runs[r][v][d] += byte_pair_products(kDigits == 1 ? levels(i, v) : levels(i, v) >> 4 * d & 0x0F0F0F0F, quad_of(x[r], i));
            asm("" : "+v"(runs[r][v][d]));  // The compiler would finish one sum before it starts the next.
          }
    UNROLL for (int r = 0; r < Rows; r++)
      UNROLL for (int v = 0; v < Vectors; v++)
        UNROLL for (int d = 0; d < kDigits; d++)
          sums[r][v] = add_pair_products(sums[r][v], (Whole)runs[r][v][d], Whole{} + (0x00010001 << 4 * d));
  }
}

#elif defined(__ARM_FEATURE_DOTPROD)

// Adds the products of 16 inputs of one row, which one register holds, with the levels from `first` on.
template <int Largest, class Levels>
ALWAYS_INLINE Whole dot_sixteen(Whole sum, const Levels& levels, int first, int v, int8x16_t inputs) {
  // SDOT takes signed bytes. A level that is too large for one goes less 128, which the inputs' sum then makes up for.
  constexpr uint32_t kSigns = Largest > 127 ? 0x80808080 : 0;
  auto as_signed = [&](int i) { return (int8x16_t)(levels(first + i, v) ^ kSigns); };
  int32x4_t total = vdotq_laneq_s32((int32x4_t)sum, as_signed(0), inputs, 0);
  total = vdotq_laneq_s32(total, as_signed(1), inputs, 1);
  total = vdotq_laneq_s32(total, as_signed(2), inputs, 2);
  total = vdotq_laneq_s32(total, as_signed(3), inputs, 3);
  if constexpr (!kSigns) return (Whole)total;
  return (Whole)total + 128 * vaddlvq_s8(inputs);
}

template <int Largest, int Count, int Rows, int Vectors, class Levels, class Row>
ALWAYS_INLINE void dot_bytes(const Levels& levels, const Row* x, Whole (&sums)[Rows][Vectors]) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  constexpr int kPaired = Rows / 2 * 2;
  // USMMLA multiplies eight inputs of two outputs and two rows. Its lanes are [output][row].
  UNROLL for (int v = 0; v < Vectors; v++)
    UNROLL for (int r = 0; r < kPaired; r += 2) {
      int32x4_t low = {}, high = {};
      UNROLL for (int i = 0; i < Count; i += 2) {
        const int8x16_t inputs = vcombine_s8(vld1_s8(x[r].values + 4 * i), vld1_s8(x[r + 1].values + 4 * i));
        const uint32x4_t first = (uint32x4_t)levels(i, v), second = (uint32x4_t)levels(i + 1, v);
        low = vusmmlaq_s32(low, (uint8x16_t)vzip1q_u32(first, second), inputs);
        high = vusmmlaq_s32(high, (uint8x16_t)vzip2q_u32(first, second), inputs);
      }
      sums[r][v] += (Whole)vuzp1q_s32(low, high);
      sums[r + 1][v] += (Whole)vuzp2q_s32(low, high);
    }
#else
  constexpr int kPaired = 0;
#endif
  UNROLL for (int v = 0; v < Vectors; v++)
    UNROLL for (int r = kPaired; r < Rows; r++)
      UNROLL for (int i = 0; i < Count; i += 4)
        sums[r][v] = dot_sixteen<Largest>(sums[r][v], levels, i, v, vld1q_s8(x[r].values + 4 * i));
}

#else

template <int Largest, int Count, int Rows, int Vectors, class Levels, class Row>
ALWAYS_INLINE void dot_bytes(const Levels& levels, const Row* x, Whole (&sums)[Rows][Vectors]) {
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int i = 0; i < Count; i++) {
      const Bits quad = quad_of(x[r], i);
      const Whole even = (Whole)((Shorts)(quad << 8) >> 8), odd = (Whole)((Shorts)quad >> 8);
      UNROLL for (int v = 0; v < Vectors; v++) {
        sums[r][v] = add_pair_products(sums[r][v], (Whole)(levels(i, v) & 0x00FF00FF), even);
        sums[r][v] = add_pair_products(sums[r][v], (Whole)(levels(i, v) >> 8 & 0x00FF00FF), odd);
      }
    }
}

#endif

}  // namespace
