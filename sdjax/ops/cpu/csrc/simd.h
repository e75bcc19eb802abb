// A float vector as wide as the instruction set being compiled for, and the few operations the kernels need.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
// GCC 12 warns about the vectors that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define HAS_BFLOAT16_PRODUCTS
#endif

#define UNROLL _Pragma("GCC unroll 16")
#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Whole __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef int8_t LaneBytes __attribute__((vector_size(kLanes)));
using Lanes = std::make_integer_sequence<uint32_t, kLanes>;

constexpr float kRound = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };
struct Float8 { uint8_t bits; };  // This is e4m3.
struct Exponent { uint8_t bits; };  // This is e8m0: a power of two, as a float32's bits of its exponent.

template <class V>
inline V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
inline void store(void* to, V v) { std::memcpy(to, &v, sizeof v); }

inline Vec select(Bits mask, Vec yes, Vec no) { return (Vec)((mask & (Bits)yes) | (~mask & (Bits)no)); }
inline Vec maximum(Vec a, Vec b) { return select((Bits)(a > b), a, b); }
inline Vec at_most(Vec x, float limit) { return select((Bits)(x > limit), Vec{} + limit, x); }  // NaN stays NaN.
inline Vec within(Vec x, float limit) { return -at_most(-at_most(x, limit), limit); }

inline Bits load_halves(const void* from) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32(load<__m128i>(from));
#elif defined(__aarch64__)
  return (Bits)vmovl_u16(load<uint16x4_t>(from));
#else
  return __builtin_convertvector(load<Halves>(from), Bits);
#endif
}

inline Vec widen(const float* from) { return load<Vec>(from); }
inline Vec widen(const BFloat16* from) { return (Vec)(load_halves(from) << 16); }

inline Vec widen(const Float16* from) {
#if defined(__AVX512F__)
  return (Vec)_mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Vec)_mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return (Vec)vcvt_f32_f16(load<float16x4_t>(from));
#else
  // Re-bias the exponent. Subnormals go through a subtraction, since XLA flushes float32 subnormals to zero.
  const Bits half = load_halves(from), rest = (half & 0x7FFF) << 13, exponent = half & 0x7C00;
  Vec value = select((Bits)(exponent == 0), (Vec)(rest + (113u << 23)) - 0x1p-14f, (Vec)(rest + (112u << 23)));
  value = select((Bits)(exponent == 0x7C00), (Vec)(rest | 0x7F800000u), value);
  return (Vec)((Bits)value | (half & 0x8000) << 16);
#endif
}

#if defined(__aarch64__)
inline int16x4_t load_four_bytes(const void* from) { return vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load<uint32_t>(from)))); }
#endif

inline Whole load_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Whole)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
  return (Whole)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#elif defined(__aarch64__)
  return (Whole)vmovl_s16(load_four_bytes(from));
#else
  return __builtin_convertvector(load<LaneBytes>(from), Whole);
#endif
}

inline Vec widen(const int8_t* from) { return __builtin_convertvector(load_bytes(from), Vec); }

// The least exponent gives zero, which is what XLA makes of 2^-127 too.
inline Vec widen(const Exponent* from) { return (Vec)(((Bits)load_bytes(from) & 0xFF) << 23); }

// Its exponent and mantissa, in the place of a float16's, give 1 / 256 of its value. This is wrong for NaN.
inline Halves as_small_halves(const Float8* from) {
#if defined(__AVX512F__)
  const Halves bytes = (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__AVX2__)
  const Halves bytes = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#elif defined(__aarch64__)
  const Halves bytes = (Halves)load_four_bytes(from);
#else
  const Halves bytes = __builtin_convertvector(load<LaneBytes>(from), Halves);
#endif
  return bytes << 7 & 0xBFFF;
}

inline Vec widen(Halves halves) { return widen(reinterpret_cast<const Float16*>(&halves)); }

// All ones mean NaN, and only they carry into the top bit of the float16's exponent.
inline Vec widen(const Float8* from) {
  const Halves halves = as_small_halves(from);
  return widen(halves | ((halves + 0x80) & 0x4000)) * 256.f;
}

inline void store_low_bytes(int8_t* to, Bits lanes) {
  const LaneBytes bytes = __builtin_convertvector(lanes, LaneBytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

// Replaces each byte, which is below 16, with that entry of the table.
inline Bits look_up(const uint8_t* table, Bits bytes) {
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)bytes);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)bytes);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8(load<uint8x16_t>(table), (uint8x16_t)bytes);
#else
  uint8_t entries[sizeof bytes];
  std::memcpy(entries, &bytes, sizeof bytes);
  for (uint8_t& entry : entries) entry = table[entry];
  return load<Bits>(entries);
#endif
}

// Each lane gets two bytes, as two 16-bit integers.
inline Whole widen_pairs(const int8_t* from) {
#if defined(__AVX512F__)
  return (Whole)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Whole)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__aarch64__)
  return (Whole)vmovl_s8(load<int8x8_t>(from));
#else
  typedef int8_t Narrow __attribute__((vector_size(2 * kLanes)));
  return (Whole)__builtin_convertvector(load<Narrow>(from), Shorts);
#endif
}

// Adds to each lane the dot product of two pairs of 16-bit integers.
inline Whole add_pair_products(Whole sum, Whole a, Whole b) {
#if defined(__AVX512VNNI__)
  return (Whole)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
  return sum + (Whole)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return sum + (Whole)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
  return sum + (Whole)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
  // A tile narrows each of its vectors once, so a product takes only the two multiplications.
  const int32x4_t first = vmlal_s16((int32x4_t)sum, vmovn_s32((int32x4_t)a), vmovn_s32((int32x4_t)b));
  return (Whole)vmlal_s16(first, vshrn_n_s32((int32x4_t)a, 16), vshrn_n_s32((int32x4_t)b, 16));
#else
  return sum + ((Whole)((Bits)a << 16) >> 16) * ((Whole)((Bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

#if defined(__AVX512BF16__)
inline Halves round_to_bfloat16(Vec x) { return (Halves)_mm512_cvtneps_pbh(x); }

// Adds to each lane the dot product of two pairs of bfloat16 values.
inline Vec add_bfloat16_products(Vec sum, Bits a, Bits b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#elif defined(HAS_BFLOAT16_PRODUCTS)
inline Halves round_to_bfloat16(Vec x) { return (Halves)vreinterpret_u16_bf16(vcvt_bf16_f32((float32x4_t)x)); }

inline Vec add_bfloat16_products(Vec sum, Bits a, Bits b) {
  return (Vec)vbfdotq_f32((float32x4_t)sum, vreinterpretq_bf16_u32((uint32x4_t)a), vreinterpretq_bf16_u32((uint32x4_t)b));
}
#endif

// Reads at most `count` values, and fills the other lanes with zero.
template <class T>
inline Vec widen_up_to(const T* from, int64_t count) {
  if (count >= kLanes) return widen(from);
  T part[kLanes] = {};
  std::memcpy(part, from, count * sizeof(T));
  return widen(part);
}

// Writes at most `count` lanes.
template <class T, class V>
inline void store_up_to(T* to, V lanes, int64_t count) {
  static_assert(sizeof lanes == kLanes * sizeof(T));
  if (count >= kLanes) std::memcpy(to, &lanes, sizeof lanes);
  else std::memcpy(to, &lanes, count * sizeof(T));
}

// Sets each vector of `out` to a function of the same vector of each input. `out` may be one of those.
template <class F, class... Inputs>
ALWAYS_INLINE void map_vectors(int64_t size, float* out, const F& function, const Inputs*... inputs) {
  for (int64_t i = 0; i < size; i += kLanes) store_up_to(out + i, function(widen_up_to(inputs + i, size - i)...), size - i);
}

template <uint32_t... I>
inline Bits lane_bits(std::integer_sequence<uint32_t, I...>) { return Bits{(1u << I)...}; }

// All ones in lane i where bit i is set.
inline Bits lane_mask(uint32_t bits) { return (Bits)((lane_bits(Lanes{}) & bits) != 0); }

// Lane i is lane Step * i + Offset of a followed by b.
template <uint32_t Step, uint32_t Offset, uint32_t... I>
inline Vec pick(Vec a, Vec b, std::integer_sequence<uint32_t, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Step * I + Offset)...);
#else
  return __builtin_shuffle(a, b, Bits{(Step * I + Offset)...});
#endif
}

// Lane i combines the lanes of v[i].
template <int Count = kLanes, class F>
inline Vec reduce_each(const Vec* v, F combine) {
  if constexpr (Count == 1) {
    return v[0];
  } else {
    const Vec a = reduce_each<Count / 2>(v, combine), b = reduce_each<Count / 2>(v + Count / 2, combine);
    return combine(pick<2, 0>(a, b, Lanes{}), pick<2, 1>(a, b, Lanes{}));
  }
}

inline Vec sum_each(const Vec* v) { return reduce_each(v, [](Vec a, Vec b) { return a + b; }); }

// Transposes a square of kLanes vectors.
ALWAYS_INLINE void transpose(Vec (&square)[kLanes]) {
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec dealt[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; i++) {
      dealt[i] = pick<2, 0>(square[2 * i], square[2 * i + 1], Lanes{});
      dealt[kLanes / 2 + i] = pick<2, 1>(square[2 * i], square[2 * i + 1], Lanes{});
    }
    UNROLL for (int i = 0; i < kLanes; i++) square[i] = dealt[i];
  }
}

template <uint32_t Half = kLanes / 2, class F>
inline float reduce(Vec v, F combine) {
  if constexpr (Half == 0) return v[0];
  else return reduce<Half / 2>(combine(v, pick<1, Half>(v, v, Lanes{})), combine);
}

inline float sum(Vec v) { return reduce(v, [](Vec a, Vec b) { return a + b; }); }
inline float largest(Vec v) { return reduce(v, [](Vec a, Vec b) { return maximum(a, b); }); }

inline bool any(Bits mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#else
  return largest(select(mask, Vec{} + 1.f, Vec{}));
#endif
}

// Sizes are compared by their bits, so NaN is the largest.
inline Vec size_of(Vec x) { return (Vec)((Bits)x & 0x7FFFFFFF); }
constexpr auto larger_size = [](Vec a, Vec b) { return (Vec)((Whole)a > (Whole)b ? (Whole)a : (Whole)b); };

// Returns the step that rounds values of this size to at most `levels`. It is NaN if the size is not finite.
inline Vec step_for(Vec size, float levels) { return larger_size(size, Vec{} + 1e-30f) / levels + (size - size); }

inline float dot(const float* a, const float* b, int64_t size) {
  Vec total = {};
  for (int64_t i = 0; i < size; i += kLanes) total += widen_up_to(a + i, size - i) * widen_up_to(b + i, size - i);
  return sum(total);
}

// e^r for |r| <= ln(2) / 2.
inline Vec exp_near_zero(Vec r) {
  const Vec series = Vec{} + 1.f / 5040;
  return ((((((series * r + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1.f) * r + 1.f;
}

// e^x for x <= 0, as 2^n e^r. NaN stays NaN.
inline Vec exp_negative(Vec x) {
  const Vec shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first exact times n
  return select((Bits)(x < -60.f), Vec{}, exp_near_zero(r) * (Vec)(((Bits)shifted + 127) << 23));
}

}  // namespace
