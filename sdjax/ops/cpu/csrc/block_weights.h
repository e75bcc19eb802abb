// Reads quantised weights. block_weights.py describes their codes and factors.
//
// A panel has 16 outputs. It holds each of a weight's arrays in turn, as [units, 16]. A unit of a factor is one value.
// A unit of codes is four bytes, so that a lane gets four consecutive inputs of its output; float8 has one byte.
#pragma once

#include "linear.h"

namespace {

constexpr int kBlockInputs = 32, kLeastGroup = 16;
constexpr int kPanelVectors = kPanel / kLanes, kUnits = 4 * kPanel;  // The latter are the bytes of one unit of each lane.

enum class Encoding : int64_t { kInt4, kInt5, kInt6, kInt8, kFp4, kIq4, kFp8 };

// Where one of the arrays starts in a panel, and its storage code.
struct Section {
  int64_t start, storage;
  explicit operator bool() const { return start >= 0; }
};

// matrices.py passes this as an array.
struct Format {
  Encoding encoding;
  int64_t inputs, group, super_group, zero, panel_bytes;
  Section codes, high_bits, scales, zero_points, mins, super_scales, super_mins;
};

// Calls f with the encoding as a constant.
template <class F, int64_t E = 0>
void with_encoding(Encoding encoding, F f) {
  if (encoding == Encoding(E)) return f(std::integral_constant<Encoding, Encoding(E)>{});
  if constexpr (Encoding(E) != Encoding::kFp8) with_encoding<F, E + 1>(encoding, f);
}

// The integer products take unsigned bytes. A code's *level* is such a byte, and its value is unit * (level - zero).
struct Levels {
  int bits, largest, zero;
  float unit;
};

constexpr Levels levels_of(Encoding encoding) {
  constexpr Levels kLevels[] = {{4, 15, 0, 1},    {5, 31, 0, 1},    {6, 63, 0, 1}, {8, 255, 0, 1},
                                {4, 24, 12, .5f}, {4, 241, 128, 1}, {8, 0, 0, 256}};
  return kLevels[int(encoding)];
}

constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
constexpr uint8_t kIq4Levels[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

// One block of a panel's codes.
template <Encoding E>
struct Codes {
  static constexpr int kBits = levels_of(E).bits, kLowBits = kBits == 8 ? 8 : 4;
  const uint8_t *low, *high;

  Codes(const Format& format, const uint8_t* panel) : low(panel + format.codes.start), high(panel + format.high_bits.start) {}

  void advance() {
    low += kLowBits * kUnits;
    high += (kBits - kLowBits) * kUnits;
  }

  // Each lane gets the levels of its output's inputs from 4 * quad on.
  Bits levels(int quad, int vector) const {
    const Bits unit = load<Bits>(low + quad % kLowBits * kUnits + vector * sizeof(Bits));
    if constexpr (kBits == 8) return unit;
    const Bits nibbles = unit >> quad / 4 * 4 & 0x0F0F0F0F;
    if constexpr (E == Encoding::kFp4) return look_up(kFp4Levels, nibbles);
    if constexpr (E == Encoding::kIq4) return look_up(kIq4Levels, nibbles);
    if constexpr (kBits == 5 || kBits == 6) {
      constexpr int kHighBits = kBits - 4;
      const Bits plane = load<Bits>(high + quad % kHighBits * kUnits + vector * sizeof(Bits));
      const int shift = quad / kHighBits * kHighBits - 4;
      return nibbles | ((shift < 0 ? plane << -shift : plane >> shift) & ((1u << kHighBits) - 1) * 0x10101010);
    }
    return nibbles;
  }

  // Each lane gets the level of one input. That of a float8 is no whole number, so it has no integer product.
  Vec widened(int input, int vector) const {
    if constexpr (E == Encoding::kFp8)
      return widen(as_small_halves(reinterpret_cast<const Float8*>(low) + input * kPanel + vector * kLanes));
    else
      return __builtin_convertvector((Whole)(levels(input / 4, vector) >> input % 4 * 8 & 255), Vec);
  }
};

// A number for each of a panel's outputs.
struct PerOutput {
  Vec of[kPanelVectors];
};

// Goes along a panel's inputs, `step` at a time. There, weight = scale * level + offset.
template <Encoding E>
class Factors {
 public:
  PerOutput scale = {}, offset = {};

  Factors(const Format& format, const uint8_t* panel, int step) : format_(format), panel_(panel), step_(step) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) super_scale_.of[v] = super_min_.of[v] = Vec{} + 1.f;
  }

  // It has to be called before the first step too.
  ALWAYS_INLINE void advance() {
    if (position_ == group_end_) next_group();
    position_ += step_;
  }

 private:
  ALWAYS_INLINE void next_group() {
    if (position_ == super_group_end_ && format_.super_group) {
      super_scale_ = read(format_.super_scales, super_group_);
      if (format_.super_mins) super_min_ = read(format_.super_mins, super_group_);
      super_group_++;
      super_group_end_ += format_.super_group;
    }
    const PerOutput scales = read(format_.scales, group_);
    constexpr Levels kLevels = levels_of(E);
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      scale.of[v] = scales.of[v] * super_scale_.of[v] * kLevels.unit;
      offset.of[v] = scale.of[v] * minus_zero_;
    }
    if (format_.zero_points) {
      const PerOutput zero_points = read(format_.zero_points, group_);
      UNROLL for (int v = 0; v < kPanelVectors; v++) offset.of[v] -= zero_points.of[v] * scale.of[v];
    }
    if (format_.mins) {
      const PerOutput mins = read(format_.mins, group_);
      UNROLL for (int v = 0; v < kPanelVectors; v++) offset.of[v] -= mins.of[v] * super_min_.of[v];
    }
    // The padding of a short last block stays in the last group.
    group_++;
    group_end_ = group_end_ + format_.group < format_.inputs ? group_end_ + format_.group : -1;
  }

  ALWAYS_INLINE PerOutput read(const Section& section, int64_t index) const {
    const void* from = panel_ + section.start;
    if (section.storage == kInt8) return widen_panel<int8_t>(from, index);
    if (section.storage == kFloat16) return widen_panel<Float16>(from, index);
    if (section.storage == kBFloat16) return widen_panel<BFloat16>(from, index);
    if (section.storage == kFloat8) return widen_panel<Float8>(from, index);
    if constexpr (E == Encoding::kFp4)  // Only MXFP4 has these, so the other encodings do not pay for the test.
      if (section.storage == kExponent) return widen_panel<Exponent>(from, index);
    return widen_panel<float>(from, index);
  }

  template <class T>
  ALWAYS_INLINE static PerOutput widen_panel(const void* from, int64_t index) {
    PerOutput values;
    UNROLL for (int v = 0; v < kPanelVectors; v++) values.of[v] = widen(static_cast<const T*>(from) + index * kPanel + v * kLanes);
    return values;
  }

  const Format& format_;
  const uint8_t* panel_;
  const int step_;
  const float minus_zero_ = -(format_.zero + levels_of(E).zero);
  PerOutput super_scale_, super_min_;
  int64_t position_ = 0, group_ = 0, group_end_ = 0, super_group_ = 0, super_group_end_ = 0;
};

// These write two inputs of the outputs from `first` on, into one of linear.h's lines.
inline void store_pair(float* line, int first, Vec even, Vec odd) {
  store(line + first, even);
  store(line + kPanel + first, odd);
}

inline void store_pair(BFloat16* line, int first, Vec even, Vec odd) {
  constexpr uint32_t kHalf = 0x8000;  // It rounds to the nearest.
  store(line + 2 * first, ((Bits)even + kHalf) >> 16 | (((Bits)odd + kHalf) & 0xFFFF0000));
}

// Turns a panel into floats, a few blocks at a time.
template <Encoding E>
class Widener {
 public:
  Widener(const Format& format, const uint8_t* panel) : codes_(format, panel), factors_(format, panel, kLeastGroup) {}

  // Writes the lines of so many blocks. In float32 those are [inputs, 16 outputs].
  template <class T>
  void widen_next(int64_t blocks, T* __restrict to) {
    Codes<E> codes = codes_;
    for (int64_t block = 0; block < blocks; block++, codes.advance(), to += kBlockInputs * kPanel) {
      UNROLL for (int line = 0; line < Codes<E>::kLowBits; line++) __builtin_prefetch(codes.low + kAhead + 64 * line, 0, 2);
      UNROLL for (int first = 0; first < kBlockInputs; first += kLeastGroup) {
        factors_.advance();
        UNROLL for (int v = 0; v < kPanelVectors; v++) {
          const Vec scale = factors_.scale.of[v], offset = factors_.offset.of[v];
          UNROLL for (int input = first; input < first + kLeastGroup; input += 2)
            store_pair(to + input * kPanel, v * kLanes, codes.widened(input, v) * scale + offset,
                       codes.widened(input + 1, v) * scale + offset);
        }
      }
    }
    codes_ = codes;
  }

 private:
  Codes<E> codes_;
  Factors<E> factors_;
};

}  // namespace
