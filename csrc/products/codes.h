// What the codes of each grouped format stand for. A decoder is made for one group, from its scale
// and any zero after that, and turns the bytes of kLanes codes into their weights, in order.
#pragma once

#include "vectors/vector.h"

namespace torch_pypto {
namespace {

using Byte = std::uint8_t;

ALWAYS_INLINE Vec as_floats(Bits whole) { return __builtin_convertvector(Ints(whole), Vec); }

// A four-bit code in the lowest bits of each lane, perhaps with other codes above it.
ALWAYS_INLINE Bits load_nibbles(const Byte* from) {
#if defined(__AVX512F__)
  const Bits words = Bits(_mm512_mask_set1_epi32(_mm512_set1_epi32(read<std::int32_t>(from)),
                                                 0xff00, read<std::int32_t>(from + 4)));
  return words >> Bits{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
#elif defined(__AVX2__)
  return (Bits{} + read<std::uint32_t>(from)) >> Bits{0, 4, 8, 12, 16, 20, 24, 28};
#else
  // SSE2 shifts all lanes alike, but multiplies them apart.
  using Halves = std::uint16_t __attribute__((vector_size(16)));
  return Bits((Halves{} + read<std::uint16_t>(from)) * Halves{4096, 0, 256, 0, 16, 0, 1, 0}) >> 12;
#endif
}

// GCC 12 widens a generic vector of bytes one byte at a time.
ALWAYS_INLINE Bits load_bytes(const Byte* from) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu8_epi32(__m128i{read<long long>(from)}));
#elif defined(__SSE2__)
  const __m128i bytes = _mm_cvtsi32_si128(read<int>(from));
  return Bits(_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, __m128i{}), __m128i{}));
#else
  return (Bits{} + read<std::uint32_t>(from)) >> Bits{0, 8, 16, 24} & 0xff;
#endif
}

ALWAYS_INLINE Shorts load_signed_bytes(const Byte* from) {
#if defined(__AVX512F__)
  return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(__AVX2__)
  return Shorts(_mm_cvtepi8_epi16(__m128i{read<long long>(from)}));
#else
  return (__builtin_convertvector(load_bytes(from), Shorts) ^ 0x80) - 0x80;
#endif
}

// Whole numbers, less the group's zero or, where it has none, half their range.
template <int kCodeBits, bool kWithZero>
struct Integers {
  static constexpr int kBits = kCodeBits;
  static constexpr bool kHasZero = kWithZero;

  Vec scale, offset;

  explicit ALWAYS_INLINE Integers(const float* group)
      : scale(splat(group[0])), offset(scale * (kHasZero ? group[1] : 1 << (kBits - 1))) {}

  ALWAYS_INLINE Vec operator()(const Byte* from) const {
    if constexpr (kBits == 8) return as_floats(load_bytes(from)) * scale - offset;
#if defined(__AVX512F__)
    const Vec table = Vec{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * scale - offset;
    return _mm512_permutexvar_ps(__m512i(load_nibbles(from)), table);
#else
    return as_floats(load_nibbles(from) & 15) * scale - offset;
#endif
  }
};

// e4m3. With a fifth exponent bit of zero it is an fp16, 2^8 times too small, subnormals included.
struct Fp8 {
  static constexpr int kBits = 8;
  static constexpr bool kHasZero = false;

  Vec scale;

  explicit ALWAYS_INLINE Fp8(const float* group) : scale(splat(group[0]) * 0x1p8f) {}

  ALWAYS_INLINE Vec operator()(const Byte* from) const {
    Float16 halves[kLanes];
    write(halves, load_signed_bytes(from) << 7 & 0xbfff);
    return load(halves) * scale;
  }
};

// e2m1.
struct Fp4 {
  static constexpr int kBits = 4;
  static constexpr bool kHasZero = false;
  static constexpr float kLevels[] = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};

  Vec scale;

  explicit ALWAYS_INLINE Fp4(const float* group) : scale(splat(group[0])) {}

  ALWAYS_INLINE Vec operator()(const Byte* from) const {
    const Bits codes = load_nibbles(from);
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps(__m512i(codes), load(kLevels) * scale);
#elif defined(__AVX2__)
    // The sign comes with the code's other three bits, which the table holds so as to cancel them.
    const Bits table = Bits(load(kLevels) * scale) ^ Bits { 0, 1, 2, 3, 4, 5, 6, 7 } << 28;
    return Vec(Bits(_mm256_permutevar8x32_ps(Vec(table), __m256i(codes))) ^ codes << 28);
#else
    // Read as normal numbers, the two subnormal codes are 0.5 and 0.75.
    const Vec normal = Vec(((codes & 7) << 22) + Bits(splat(0.5f)));
    const Vec size = normal < 1.0f ? normal * 2 - 1 : normal;
    return Vec(Bits(size) | (codes & 8) << 28) * scale;
#endif
  }
};

}  // namespace
}  // namespace torch_pypto
