// Products of bytes, summed four to a lane.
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

#if defined(__AVX512F__)
ALWAYS_INLINE Halves dot_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return Halves(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}
ALWAYS_INLINE Ints add_pairs(Halves pairs, short factor) {
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(factor)));
}
#elif defined(__AVX2__)
ALWAYS_INLINE Halves dot_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return Halves(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}
ALWAYS_INLINE Ints add_pairs(Halves pairs, short factor) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(factor)));
}
#endif

// `x` may hold -128 only where the weight is not negative, so that two products fit in 16 bits.
ALWAYS_INLINE Ints dot(Ints weights, Ints x, Ints sum) {
#if defined(__AVX512VNNI__)
  // Given the intrinsic, GCC 12 copies every sum to another register and back at each step.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
#elif defined(__AVX512F__)
  const __m512i w = __m512i(weights), a = __m512i(x);
  const __m512i with_sign = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), __m512i{}, a);
  return sum + add_pairs(dot_pairs(Ints(_mm512_abs_epi8(w)), Ints(with_sign)), 1);
#elif defined(__AVX2__)
  const __m256i w = __m256i(weights), with_sign = _mm256_sign_epi8(__m256i(x), w);
  sum += add_pairs(dot_pairs(Ints(_mm256_abs_epi8(w)), Ints(with_sign)), 1);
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
  const Ints pairs = Ints(even(weights) * even(x) + odd(weights) * odd(x));
  return sum + (Ints(Bits(pairs) << 16) >> 16) + (pairs >> 16);
#endif
}

// Eight bytes to a lane.
struct Octets {
  Ints even, odd;
};

// codes . (256 * high + low), for codes within 0 and 63.
ALWAYS_INLINE Ints dot(Octets codes, Octets high, Octets low) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
  const auto pairs = [&](Octets x) __attribute__((always_inline)) {
    return dot_pairs(codes.even, x.even) + dot_pairs(codes.odd, x.odd);
  };
  return add_pairs(pairs(high), 256) + add_pairs(pairs(low), 1);
#else
  const Ints upper = dot(codes.odd, high.odd, dot(codes.even, high.even, Ints{}));
  return dot(codes.odd, low.odd, dot(codes.even, low.even, Ints(Bits(upper) << 8)));
#endif
}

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
