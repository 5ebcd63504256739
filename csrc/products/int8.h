// The product of int8 weights, with a scale for each output, and activations quantised by the row.
#pragma once

#include "products/panel.h"

namespace torch_pypto {
namespace {

using Int8 = std::int8_t;

constexpr float kLeastScale = 1e-30f;  // of an all-zero row

// In `multiply_add`, this block holds weights, which may be -128. Activations never are, so that
// two products always fit in 16 bits.
template <>
struct Block<Int8> {
  using Sum = Ints;
  static constexpr int kSize = 4 * kLanes;

  Ints bytes;

  static ALWAYS_INLINE Block from(const Int8* elements) { return {read<Ints>(elements)}; }

  ALWAYS_INLINE Ints multiply_add(Block x, Ints sum) const {
#if defined(__AVX512VNNI__)
    // One side must be unsigned. This adds 128 to each weight, which Packed::start takes back.
    const __m512i raised = _mm512_xor_si512(__m512i(bytes), _mm512_set1_epi8(-128));
    // Given the intrinsic, GCC 12 copies every sum to another register and back at each step.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(raised), "v"(x.bytes));
    return sum;
#elif defined(__AVX512F__)
    const __m512i w = __m512i(bytes), a = __m512i(x.bytes);
    const __m512i with_sign = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), __m512i{}, a);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), with_sign);
    return sum + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    const __m256i w = __m256i(bytes), with_sign = _mm256_sign_epi8(__m256i(x.bytes), w);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), with_sign);
    return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif defined(__aarch64__)
    const int8x16_t w = int8x16_t(bytes), a = int8x16_t(x.bytes);
    const int16x8_t pairs = vmlal_high_s8(vmull_s8(vget_low_s8(w), vget_low_s8(a)), w, a);
    return Ints(vpadalq_s16(int32x4_t(sum), pairs));
#else
    using Pairs = std::int16_t __attribute__((vector_size(kLanes * 4)));
    using Unsigned = std::uint16_t __attribute__((vector_size(kLanes * 4)));
    const auto even = [](Ints v) { return Pairs(Unsigned(v) << 8) >> 8; };
    const auto odd = [](Ints v) { return Pairs(v) >> 8; };
    const Ints pairs = Ints(even(bytes) * even(x.bytes) + odd(bytes) * odd(x.bytes));
    return sum + (Ints(Bits(pairs) << 16) >> 16) + (pairs >> 16);
#endif
  }
};

// Quantised activations: a row of blocks and a scale for each token.
template <>
struct Packed<Int8> {
  struct Header {
    Ints start;
    float scale;
  };

  Block<Int8>* blocks;
  Index stride;
  Header* headers;

  static Index stride_for(Index width) { return ceil_div(width, Block<Int8>::kSize) | 1; }

  ALWAYS_INLINE Ints start(Index index) const { return headers[index].start; }

  // Fills a row from `width` floats. A NaN or an infinity among them makes the scale NaN.
  void quantize(Index index, const float* from, Index width) const {
    using Bytes = Int8 __attribute__((vector_size(kLanes)));
    constexpr float kShift = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Vec peaks{}, zeros{};
    for (Index at = 0; at < width; at += kLanes) {
      const Vec v = load(from + at, width - at);
      peaks = kMax(peaks, Vec(Bits(v) & 0x7fffffff));
      zeros += v - v;
    }
    const float scale = larger(reduce(peaks, kMax) / 127, kLeastScale) + reduce(zeros, kAdd);
    Block<Int8>* to = blocks + index * stride;
    const Index count = ceil_div(width, Block<Int8>::kSize);
    to[count - 1].bytes = Ints{};
    for (Index at = 0; at < width; at += kLanes) {
      const Bits codes = Bits(load(from + at, width - at) / scale + kShift);
      write(reinterpret_cast<Int8*>(to) + at, __builtin_convertvector(codes, Bytes));
    }
    Ints of_zero_weights{};
    for (Index i = 0; i < count; ++i) {
      of_zero_weights = Block<Int8>{}.multiply_add(to[i], of_zero_weights);
    }
    headers[index] = {-of_zero_weights, scale};
  }
};

inline void multiply_int8(const Panel& panel) {
  const Packed<Int8> x{static_cast<Block<Int8>*>(panel.x.blocks), panel.x.stride,
                       static_cast<Packed<Int8>::Header*>(panel.x.headers)};
  const Matrix& scale = panel.weight.scale;
  multiply_packed(panel, x, [&scale, headers = x.headers](const Index* rows) {
    Quad scales{};
    for (int r = 0; r < kTileRows; ++r) scales[r] = *row<float>(scale, rows[r]);
    return [=](Index token, Quad sums) { return sums * headers[token].scale * scales; };
  });
}

}  // namespace
}  // namespace torch_pypto
