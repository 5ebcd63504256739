// Products of small whole numbers, summed within each lane.
#pragma once

#include "vectors/vector.h"

namespace torch_pypto {
namespace {

using Byte = std::uint8_t;
using Int8 = std::int8_t;
using Halves = std::uint16_t __attribute__((vector_size(kLanes * 4)));
using SignedHalves = std::int16_t __attribute__((vector_size(kLanes * 4)));

// VNNI takes one side unsigned, so there `dot` wants each weight raised by 128.
#if defined(__AVX512VNNI__)
constexpr bool kRaisesWeights = true;
#else
constexpr bool kRaisesWeights = false;
#endif

// Of signed halves, summed two to a lane.
ALWAYS_INLINE Ints dot_halves(Halves a, Halves b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto first = [](Halves v) { return Ints(Bits(v) << 16) >> 16; };
  return first(a) * first(b) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

// `x` may hold -128 only where the weight is not negative, so that two products fit in 16 bits.
ALWAYS_INLINE Ints dot(Ints weights, Ints x, Ints sum) {
#if defined(__AVX512VNNI__)
  // Given the intrinsic, GCC 12 copies every sum to another register and back at each step.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
#elif defined(__AVX512F__)
  const __m512i w = __m512i(weights), a = __m512i(x);
  const __m512i with_sign = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), __m512i{}, a);
  return sum +
         dot_halves(Halves(_mm512_maddubs_epi16(_mm512_abs_epi8(w), with_sign)), Halves{} + 1);
#elif defined(__AVX2__)
  const __m256i w = __m256i(weights), with_sign = _mm256_sign_epi8(__m256i(x), w);
  sum += dot_halves(Halves(_mm256_maddubs_epi16(_mm256_abs_epi8(w), with_sign)), Halves{} + 1);
  asm("" : "+x"(sum));  // or GCC reorders a run of these sums, and runs out of registers
  return sum;
#elif defined(__ARM_FEATURE_DOTPROD)
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(x)));
#elif defined(__aarch64__)
  const int8x16_t w = int8x16_t(weights), a = int8x16_t(x);
  const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(a));
  return Ints(vpadalq_s16(int32x4_t(sum), vpaddq_s16(low, vmull_high_s8(w, a))));
#else
  const auto even = [](Ints v) { return SignedHalves(Halves(v) << 8) >> 8; };
  const auto odd = [](Ints v) { return SignedHalves(v) >> 8; };
  return sum + dot_halves(Halves(even(weights) * even(x) + odd(weights) * odd(x)), Halves{} + 1);
#endif
}

// A lane's eight codes, of at most 63, and the eight 16-bit numbers that they multiply.
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
struct EightCodes {
  Ints even, odd;

  static ALWAYS_INLINE EightCodes of_bytes(Ints even, Ints odd) { return {even, odd}; }
  static ALWAYS_INLINE EightCodes of_nibbles(Bits nibbles) {
    return {Ints(nibbles & 0x0f0f0f0f), Ints(nibbles >> 4 & 0x0f0f0f0f)};
  }
};

// Each is 256 * high + low, in signed bytes.
struct EightWholes {
  Ints high[2], low[2];

  ALWAYS_INLINE void put(int i, Bits whole) {
    high[i % 2] |= Ints(((whole + 128) >> 8 & 0xff) << i / 2 * 8);
    low[i % 2] |= Ints((whole & 0xff) << i / 2 * 8);
  }
};

ALWAYS_INLINE Ints dot(EightCodes codes, const EightWholes& x) {
  const Ints upper = dot(codes.odd, x.high[1], dot(codes.even, x.high[0], Ints{}));
  return dot(codes.odd, x.low[1], dot(codes.even, x.low[0], Ints(Bits(upper) << 8)));
}
#else
// Where bytes cannot be summed in one instruction, 16-bit halves take fewer multiplications.
struct EightCodes {
  Halves pairs[4];  // codes i and i + 4

  static ALWAYS_INLINE EightCodes of_bytes(Ints even, Ints odd) {
    return {{Halves(even) & 0xff, Halves(odd) & 0xff, Halves(even) >> 8, Halves(odd) >> 8}};
  }
  static ALWAYS_INLINE EightCodes of_nibbles(Bits nibbles) {
    const Halves four = Halves(nibbles);
    return {{four & 15, four >> 4 & 15, four >> 8 & 15, four >> 12}};
  }
};

struct EightWholes {
  Ints pairs[4];

  ALWAYS_INLINE void put(int i, Bits whole) {
    pairs[i % 4] |= Ints((whole & 0xffff) << i / 4 * 16);
  }
};

ALWAYS_INLINE Ints dot(EightCodes codes, const EightWholes& x) {
  const auto part = [&](int i) { return dot_halves(codes.pairs[i], Halves(x.pairs[i])); };
  return (part(0) + part(1)) + (part(2) + part(3));
}
#endif

// table[byte] for each byte, which is below 16.
ALWAYS_INLINE Ints look_up(const Byte (&table)[16], Ints bytes) {
#if defined(__AVX512F__)
  return Ints(_mm512_shuffle_epi8(__m512i(repeat(read<Quad>(table))), __m512i(bytes)));
#elif defined(__AVX2__)
  return Ints(_mm256_shuffle_epi8(__m256i(repeat(read<Quad>(table))), __m256i(bytes)));
#else
  using Bytes = Byte __attribute__((vector_size(16)));
  return Ints(shuffle(read<Bytes>(table), Bytes(bytes)));
#endif
}

}  // namespace
}  // namespace torch_pypto
