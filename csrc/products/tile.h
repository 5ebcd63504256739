// The product for a few tokens: four rows, read where they lie, against a few packed
// activations.
#pragma once

#include "vectors/prefetch.h"

namespace torch_pypto {
namespace {

constexpr int kBlock = 2 * kLanes;  // elements that one step of a tile takes from each row
constexpr int kTileRows = kMemoryStreams;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileTokens = 4;  // 32 registers
#else
constexpr int kTileTokens = 2;  // 16 registers
#endif

// kBlock elements as fp32, in whichever order is cheapest for their storage type.
struct Pair {
  Vec a, b;
};

template <class T>
ALWAYS_INLINE Pair widen(const T* from) {
  return {load(from), load(from + kLanes)};
}
template <class T>
ALWAYS_INLINE void narrow(T* to, Pair pair) {
  store(to, pair.a);
  store(to + kLanes, pair.b);
}

// Even elements, then odd ones: one shift and one mask, with no shuffle.
ALWAYS_INLINE Pair widen(const BFloat16* from) {
  const Bits bits = read<Bits>(from);
  return {Vec(bits << 16), Vec(bits & 0xffff0000)};
}
ALWAYS_INLINE void narrow(BFloat16* to, Pair pair) {
  write(to, round_to_bf16(pair.a) >> 16 | round_to_bf16(pair.b));
}

// kBlock elements, ready to multiply.
template <class T>
struct Block {
  using Sum = Vec;
  static constexpr int kSize = kBlock;

  Pair pair;

  static ALWAYS_INLINE Block from(const T* elements) { return {widen(elements)}; }
  static ALWAYS_INLINE Vec add_products(Vec a, Vec b, Vec sum) { return a * b + sum; }
  ALWAYS_INLINE Vec multiply_add(Block other, Vec sum) const {
    return pair.b * other.pair.b + (pair.a * other.pair.a + sum);
  }
};

#if !defined(__AVX512BF16__)
constexpr bool kMultipliesBFloat16 = false;
#else
constexpr bool kMultipliesBFloat16 = true;

template <>
struct Block<BFloat16> {
  using Sum = Vec;
  static constexpr int kSize = kBlock;

  Bits bits;

  static ALWAYS_INLINE Block from(const BFloat16* elements) { return {read<Bits>(elements)}; }
  static ALWAYS_INLINE Vec add_products(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
  ALWAYS_INLINE Vec multiply_add(Block other, Vec sum) const {
    return add_products(Vec(bits), Vec(other.bits), sum);
  }
};
#endif

// The last elements of a row that does not fill its last block, then zeros.
template <class T>
struct Tail {
  T elements[Block<T>::kSize] = {};

  Tail(const T* from, Index count) { __builtin_memcpy(elements, from, count * sizeof(T)); }
};

// Activations, one row of blocks a token.
template <class T>
struct Packed {
  Block<T>* blocks;
  Index stride;

  // An odd stride keeps the rows of a tile out of each other's cache sets.
  static Index stride_for(Index width) { return ceil_div(width, kBlock) | 1; }
  Packed from_row(Index index) const { return {blocks + index * stride, stride}; }

  // What a row's sums start from.
  ALWAYS_INLINE Vec start(Index) const { return Vec{}; }

  ALWAYS_INLINE void copy(Index index, const T* from, Index width) const {
    Block<T>* to = blocks + index * stride;
    Index at = 0;
    for (; at + kBlock <= width; at += kBlock) *to++ = Block<T>::from(from + at);
    if (at < width) *to = Block<T>::from(Tail<T>(from + at, width - at).elements);
  }
};

// emit(token, the four rows' dot products with that token), for kTokens tokens from `first`.
// `ahead()` is called at every step, to spread prefetches over the arithmetic.
template <int kTokens, class T, class Ahead, class Emit>
ALWAYS_INLINE void tile(const T* const (&rows)[kTileRows], Index width, Packed<T> x, Index first,
                        Ahead ahead, Emit emit) {
  constexpr int kSize = Block<T>::kSize;
  typename Block<T>::Sum sums[kTokens][kTileRows];
#pragma GCC unroll 16
  for (int i = 0; i < kTokens * kTileRows; ++i) {
    sums[i / kTileRows][i % kTileRows] = x.start(first + i / kTileRows);
  }
  const Block<T>* blocks = x.blocks + first * x.stride;
  const auto step = [&](auto block_of) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int r = 0; r < kTileRows; ++r) {
      const Block<T> weights = block_of(rows[r]);
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        sums[t][r] = weights.multiply_add(blocks[t * x.stride], sums[t][r]);
      }
    }
  };
  Index at = 0;
  for (; at + kSize <= width; at += kSize, ++blocks) {
    ahead();
    step([&](const T* from) { return Block<T>::from(from + at); });
  }
  if (__builtin_expect(at < width, 0)) {
    step([&](const T* from) { return Block<T>::from(Tail<T>(from + at, width - at).elements); });
  }
#pragma GCC unroll 8
  for (int t = 0; t < kTokens; ++t) {
    const auto sum = [&](int r) { return __builtin_convertvector(sums[t][r], Vec); };
    emit(first + t, sum_each(sum(0), sum(1), sum(2), sum(3)));
  }
}

// Covers tokens [first, last) with the widest tiles that fit.
template <int kTokens = kTileTokens, class T, class Ahead, class Emit>
ALWAYS_INLINE void tiles(const T* const (&rows)[kTileRows], Index width, Packed<T> x, Index first,
                         Index last, Ahead ahead, Emit emit) {
  for (; first + kTokens <= last; first += kTokens) {
    tile<kTokens>(rows, width, x, first, ahead, emit);
  }
  if constexpr (kTokens > 1) tiles<kTokens - 1>(rows, width, x, first, last, ahead, emit);
}

}  // namespace
}  // namespace torch_pypto
