// What the codes of each grouped format stand for. A weight is (level - zero) * scale * kUnit,
// where the zero is the group's own if kHasZero, and else 0. In a format of eight bits, `levels`
// turns kBlock codes into numbers, in order.
#pragma once

#include "products/tile.h"
#include "vectors/dot.h"

namespace torch_pypto {
namespace {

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

ALWAYS_INLINE Halves load_signed_bytes(const Byte* from) {
#if defined(__AVX512F__)
  return Halves(_mm512_cvtepi8_epi16(read<__m256i>(from)));
#elif defined(__AVX2__)
  return Halves(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
  using Bytes = Int8 __attribute__((vector_size(kBlock)));
  return Halves(__builtin_convertvector(read<Bytes>(from), SignedHalves));
#endif
}

// Four-bit formats also have their levels as a table, and `raise` makes of a code in each byte
// its level plus kRaised, which is a whole number and not negative.
template <class Codes>
struct FourBits {
  static constexpr int kBits = 4;

  // Of the lowest code in each lane.
  static ALWAYS_INLINE Vec level(Bits codes) {
    if constexpr (kLanes == 16) return shuffle(load(Codes::kLevels), codes);
    return as_floats(Bits(Codes::raise(Ints(codes & 15))) & 0xff) - Codes::kRaised;
  }
  static ALWAYS_INLINE Ints raise(Ints codes) { return codes; }
  static ALWAYS_INLINE EightCodes raised(Bits nibbles) { return EightCodes::of_nibbles(nibbles); }
};

struct Int4 : FourBits<Int4> {
  static constexpr bool kHasZero = false;
  static constexpr float kUnit = 1, kRaised = 8;
  static constexpr float kLevels[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
};

struct Uint4 : FourBits<Uint4> {
  static constexpr bool kHasZero = true;
  static constexpr float kUnit = 1, kRaised = 0;
  static constexpr float kLevels[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
};

// e2m1, in halves.
struct Fp4 : FourBits<Fp4> {
  static constexpr bool kHasZero = false;
  static constexpr float kUnit = 0.5, kRaised = 12;
  static constexpr float kLevels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  static ALWAYS_INLINE Ints raise(Ints codes) {
    static constexpr Byte kTable[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up(kTable, codes);
  }
  static ALWAYS_INLINE EightCodes raised(Bits nibbles) {
    return EightCodes::of_bytes(raise(Ints(nibbles & 0x0f0f0f0f)),
                                raise(Ints(nibbles >> 4 & 0x0f0f0f0f)));
  }
};

struct Uint8 {
  static constexpr int kBits = 8;
  static constexpr bool kHasZero = true;
  static constexpr float kUnit = 1;

  static ALWAYS_INLINE Pair levels(const Byte* from) {
    return {as_floats(load_bytes(from)), as_floats(load_bytes(from + kLanes))};
  }
};

// e4m3. With a fifth exponent bit of zero it is an fp16, 2^8 times too small, subnormals included.
struct Fp8 {
  static constexpr int kBits = 8;
  static constexpr bool kHasZero = false;
  static constexpr float kUnit = 0x1p8f;

  static ALWAYS_INLINE Pair levels(const Byte* from) {
    const Halves halves = load_signed_bytes(from) << 7 & 0xbfff;
#if defined(__AVX512F__)
    return {_mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(halves))),
            _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(halves), 1))};
#elif defined(__AVX2__)
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves))),
            _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1))};
#else
    Float16 elements[kBlock];
    write(elements, halves);
    return widen(elements);
#endif
  }
};

}  // namespace
}  // namespace torch_pypto
