// The vector type of the instruction set being compiled, and conversions to and from storage types.
//
// All that isa/ includes has internal linkage and uses no standard-library templates: the linker
// keeps one copy of an inline function, and it might be the copy built for a wider instruction set.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "call.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE __attribute__((noinline))

namespace torch_pypto {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kCacheLine = 64;
constexpr float kMinusInfinity = -__builtin_inff();

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = std::uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = std::int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = std::uint16_t __attribute__((vector_size(kLanes * 2)));
using Quad = float __attribute__((vector_size(16)));
using Longs = std::int64_t __attribute__((vector_size(16)));

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

template <class N>
constexpr N smaller(N a, N b) {
  return a < b ? a : b;
}
template <class N>
constexpr N larger(N a, N b) {
  return a > b ? a : b;
}
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

constexpr Index size_of(Dtype dtype) {
  return dtype == Dtype::kInt8 ? 1 : dtype == Dtype::kBFloat16 || dtype == Dtype::kFloat16 ? 2 : 4;
}

// work(an element of a floating-point dtype), for its type's sake.
template <class Work>
ALWAYS_INLINE void with_type(Dtype dtype, Work work) {
  if (dtype == Dtype::kBFloat16) return work(BFloat16{});
  if (dtype == Dtype::kFloat16) return work(Float16{});
  work(float{});
}

template <class T>
ALWAYS_INLINE T* row(const Matrix& matrix, Index index) {
  return static_cast<T*>(matrix.data) + index * matrix.stride;
}

template <class V>
ALWAYS_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
ALWAYS_INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

ALWAYS_INLINE Vec as_floats(Bits whole) { return __builtin_convertvector(Ints(whole), Vec); }

ALWAYS_INLINE Ints lane_numbers() {
  constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

// The lanes that `index` names, of `a` and then `b`.
template <class V, class I>
ALWAYS_INLINE V shuffle(V a, V b, I index) {
#if defined(__clang__)
  constexpr int kCount = sizeof a / sizeof a[0];
  V chosen;
  for (int i = 0; i < kCount; ++i) chosen[i] = (index[i] & kCount ? b : a)[index[i] & (kCount - 1)];
  return chosen;
#else
  return __builtin_shuffle(a, b, index);
#endif
}
template <class V, class I>
ALWAYS_INLINE V shuffle(V a, I index) {
  return shuffle(a, a, index);
}

// Keeps GCC from reading a value again for each of its uses.
ALWAYS_INLINE Vec in_register(Vec v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#endif
  return v;
}

// The nearest bf16, ties to even, in the upper half of each lane.
ALWAYS_INLINE Bits round_to_bf16(Vec v) {
  const Bits bits = Bits(v);
  return (v == v ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000) & 0xffff0000;
}

ALWAYS_INLINE Vec load(const float* from) { return read<Vec>(from); }
ALWAYS_INLINE void store(float* to, Vec v) { write(to, v); }

ALWAYS_INLINE Vec load(const BFloat16* from) {
  // GCC 12 widens a generic vector a half at a time.
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_cvtepu16_epi32(read<__m256i>(from))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
#else
  return Vec(__builtin_convertvector(read<Shorts>(from), Bits) << 16);
#endif
}
ALWAYS_INLINE void store(BFloat16* to, Vec v) {
  write(to, __builtin_convertvector(round_to_bf16(v) >> 16, Shorts));
}

#if defined(__AVX512F__)
ALWAYS_INLINE Vec load(const Float16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
ALWAYS_INLINE void store(Float16* to, Vec v) {
  write(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
ALWAYS_INLINE Vec load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
ALWAYS_INLINE void store(Float16* to, Vec v) {
  write(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__aarch64__)
ALWAYS_INLINE Vec load(const Float16* from) { return Vec(vcvt_f32_f16(read<float16x4_t>(from))); }
ALWAYS_INLINE void store(Float16* to, Vec v) { write(to, vcvt_f16_f32(float32x4_t(v))); }
#else
ALWAYS_INLINE Vec load(const Float16* from) {
  const Bits half = __builtin_convertvector(read<Shorts>(from), Bits);
  const Bits finite = Bits(Vec((half & 0x7fff) << 13) * 0x1p112f);  // moves the exponent's bias
  return Vec(((half & 0x7c00) == 0x7c00 ? finite | 0x7f800000 : finite) | (half & 0x8000) << 16);
}
ALWAYS_INLINE void store(Float16* to, Vec v) {
  const Bits size = Bits(v) & 0x7fffffff;
  const Bits normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  // The last place of a float near 0.5 is worth 2^-24, as is that of a subnormal half.
  const Bits subnormal = Bits(Vec(size) + 0.5f) - Bits(splat(0.5f));
  const Bits special = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits half = size >= (143u << 23) ? special : size < (113u << 23) ? subnormal : normal;
  write(to, __builtin_convertvector(half | ((Bits(v) >> 16) & 0x8000), Shorts));
}
#endif

// Reads no more than `count` elements; the other lanes are zero.
template <class T>
ALWAYS_INLINE Vec load(const T* from, Index count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  __builtin_memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

// Writes no more than `count` elements.
template <class T>
ALWAYS_INLINE void store(T* to, Vec v, Index count) {
  if (count >= kLanes) return store(to, v);
  T padded[kLanes];
  store(padded, v);
  __builtin_memcpy(to, padded, count * sizeof(T));
}

// Combines the groups of four lanes with `join`.
template <class Join>
ALWAYS_INLINE Quad fold(Vec v, Join join) {
#if defined(__AVX512F__)
  const __m256 half = join(_mm512_castps512_ps256(v), _mm512_extractf32x8_ps(v, 1));
  return join(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1));
#elif defined(__AVX2__)
  return join(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
#else
  (void)join;
  return v;
#endif
}

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kMax = [](auto a, auto b) { return a > b ? a : b; };

template <class Join>
ALWAYS_INLINE float reduce(Vec v, Join join) {
  const Quad q = fold(v, join);
  return join(join(q[0], q[1]), join(q[2], q[3]));
}

// In each group of four lanes, the sums of that group in `a`, `b`, `c` and `d`.
template <class V>
ALWAYS_INLINE V sum_quads(V a, V b, V c, V d) {
#if defined(__AVX512F__)
  const auto pairs = [](V x, V y) __attribute__((always_inline)) {
    return Vec(V(_mm512_unpacklo_ps(Vec(x), Vec(y))) + V(_mm512_unpackhi_ps(Vec(x), Vec(y))));
  };
  const Vec ab = pairs(a, b), cd = pairs(c, d);
  return V(_mm512_shuffle_ps(ab, cd, 0x44)) + V(_mm512_shuffle_ps(ab, cd, 0xee));
#else
  const Ints lane = lane_numbers(), even = (lane & ~3) + (lane & 1) * 2 + (lane >> 1 & 1) * kLanes;
  const auto pairs = [=](V x, V y) __attribute__((always_inline)) {
    return V(shuffle(Vec(x), Vec(y), even)) + V(shuffle(Vec(x), Vec(y), even + 1));
  };
  return pairs(pairs(a, b), pairs(c, d));
#endif
}

// The sums of four vectors, for little more than the price of one.
ALWAYS_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  return fold(sum_quads(a, b, c, d), kAdd);
}

// Four floats in every group of four lanes. From memory it is a load, and leaves the arithmetic
// units free.
ALWAYS_INLINE Vec repeat(Quad quad) {
#if defined(__AVX512F__)
  return _mm512_broadcast_f32x4(quad);
#elif defined(__AVX2__)
  return _mm256_set_m128(quad, quad);
#else
  return quad;
#endif
}

// e^x to 2 ulp; 0 below e^-87, and no more than e^88.
ALWAYS_INLINE Vec exponential(Vec x) {
  constexpr float kShift = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  x = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = x * 1.44269504f + kShift;
  const Vec n = shifted - kShift;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = r * (1.0f / 5040) + 1.0f / 720;
  series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
  series = (series * r + 1.0f) * r + 1.0f;
  return x < -87.0f ? Vec{} : series * Vec((Bits(shifted) + 127) << 23);
}

}  // namespace
}  // namespace torch_pypto
