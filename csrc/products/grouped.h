// The products of codes that have a scale for each group of a row.
#pragma once

#include "products/gemm.h"
#include "products/spans.h"

namespace torch_pypto {
namespace {

// A span whose numbers are in memory, from where a load repeats one in every lane.
template <class Codes>
class SpanWeights {
 public:
  ALWAYS_INLINE void set(const Span& span) {
    codes_ = span.codes;
    store(scales_, span.scale * Codes::kUnit);
    if (Codes::kHasZero) store(offsets_, span.scale * span.zero);
    asm("" : "+m"(scales_), "+m"(offsets_));
  }

  // kBlock weights from `column`. Those of four bits are in the order of Packing::kEighths.
  ALWAYS_INLINE Pair floats(std::size_t column) const {
    if constexpr (Codes::kBits == 4) {
      const auto eighth = [&](int index) __attribute__((always_inline)) {
        const Vec product = Codes::level(read<Bits>(codes_) >> 4 * index) * load(scales_);
        return Codes::kHasZero ? product - load(offsets_) : product;
      };
      return {eighth(column / kLanes), eighth(column / kLanes + 1)};
    } else {
      const Pair levels = Codes::levels(codes_ + column);
      return {scaled(levels.a, column), scaled(levels.b, column + kLanes)};
    }
  }

  // `is_one_group` says that each kBlock has one scale.
  template <class To>
  ALWAYS_INLINE void decode(char* __restrict to, [[maybe_unused]] bool is_one_group) const {
#pragma GCC unroll 4
    for (std::size_t at = 0; at < kSpanColumns; at += kBlock, to += kBlock * sizeof(To)) {
#if defined(__AVX512BF16__)
      if constexpr (sizeof(To) == sizeof(BFloat16)) {
        write(to, bfloat16s(at, is_one_group));
        continue;
      }
#endif
      const Pair pair = floats(at);
      write(to, pair.a), write(to + sizeof(Vec), pair.b);
    }
  }

 private:
#if defined(__AVX512BF16__)
  ALWAYS_INLINE Bits bfloat16s(std::size_t column, bool is_one_group) const {
    if constexpr (Codes::kBits == 8) {
      const Pair pair = floats(column);
      return Bits(_mm512_cvtne2ps_pbh(pair.b, pair.a));
    } else {
      // Each half of the block looks its codes up in its own half of a table. Where the halves
      // are the same, the bit that chooses between them may be any.
      const Vec levels = load(Codes::kLevels), first = scaled(levels, column);
      const Vec second = is_one_group ? first : scaled(levels, column + kLanes);
      const Bits bytes = load_bytes(codes_ + column / 2), codes = bytes | bytes << 12;
      const Bits half = Bits(lane_numbers() >= kLanes / 2) & 0x100010;
      const Bits index = is_one_group ? codes : (codes & 0xf000f) | half;
      return Bits(
          _mm512_permutexvar_epi16(__m512i(index), __m512i(_mm512_cvtne2ps_pbh(second, first))));
    }
  }
#endif

  ALWAYS_INLINE Vec scaled(Vec levels, std::size_t column) const {
    const Vec product = levels * scales_[column / kLaneColumns];
    return Codes::kHasZero ? product - offsets_[column / kLaneColumns] : product;
  }

  alignas(Vec) float scales_[kLanes], offsets_[kLanes];
  const Byte* codes_;
};

// For a few tokens: add(column, the spans of a tile's rows, sums), along each tile of a panel.
template <class Codes, int kMostTokens, class Add>
ALWAYS_INLINE void multiply_spans(const Panel& panel, const Groups& groups, Index tokens,
                                  float unit, Add add) {
  constexpr Index kRowsAhead = 4;
  const Prefetch next = prefetch_for_one_use();
  for (Index step = panel.steps.first; step < panel.steps.last; ++step) {
    Index index[kTileRows];
    panel.rows_apart(step, index);
    Vec sums[kMostTokens][kTileRows];
    for (Index t = 0; t < tokens; ++t) {
      for (Vec& sum : sums[t]) sum = Vec{};
    }
    groups.walk<Codes, kMostTokens == 1>(
        index, {0, panel.weight.inputs}, kRowsAhead,
        [=](std::uintptr_t codes) __attribute__((always_inline)) {
          prefetch(next.level, codes + next.bytes, kSpanColumns * Codes::kBits / 8);
        },
        [&](std::size_t column, const auto& spans)
            __attribute__((always_inline)) { add(column, spans, sums); });
    for (Index t = 0; t < tokens; ++t) {
      const Quad totals = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]) * unit;
      for (int r = 0; r < kTileRows; ++r) row<float>(panel.out, t)[index[r]] = totals[r];
    }
  }
}

// Weights go from their codes to fp32 sums in registers.
constexpr int kMostFloatTokens = 2;

// With kOneGroup to a span, it is the span's sums that are scaled.
template <class Codes, int kTokens, bool kOneGroup = false>
NEVER_INLINE void multiply_floats(const Panel& panel, const Groups& groups) {
  if constexpr (Codes::kBits == 8 && !Codes::kHasZero && !kOneGroup) {
    if (groups.are_multiples_of(kSpanColumns))
      return multiply_floats<Codes, kTokens, true>(panel, groups);
  }
  const float* x = reinterpret_cast<const float*>(panel.x.data);
  const Index stride = panel.x.row_bytes / sizeof(float);
  const auto add = [&](std::size_t column, const auto& spans,
                       auto& sums) __attribute__((always_inline)) {
    const auto add_block = [&](Pair weights, std::size_t at, int t,
                               Vec sum) __attribute__((always_inline)) {
      return Block<float>{weights}.multiply_add({widen(x + t * stride + column + at)}, sum);
    };
    if constexpr (kOneGroup) {
#pragma GCC unroll 4
      for (int r = 0; r < kTileRows; ++r) {
        Vec own[kTokens] = {};
#pragma GCC unroll 4
        for (std::size_t at = 0; at < kSpanColumns; at += kBlock) {
          const Pair levels = Codes::levels(spans[r].codes + at);
          for (int t = 0; t < kTokens; ++t) own[t] = add_block(levels, at, t, own[t]);
        }
        for (int t = 0; t < kTokens; ++t) sums[t][r] += own[t] * spans[r].scale;
      }
    } else {
      SpanWeights<Codes> weights[kTileRows];
#pragma GCC unroll 4
      for (int r = 0; r < kTileRows; ++r) weights[r].set(spans[r]);
#pragma GCC unroll 1
      for (std::size_t at = 0; at < kSpanColumns; at += kBlock) {
#pragma GCC unroll 4
        for (int r = 0; r < kTileRows; ++r) {
          const Pair pair = weights[r].floats(at);
          for (int t = 0; t < kTokens; ++t) sums[t][r] = add_block(pair, at, t, sums[t][r]);
        }
      }
    }
  };
  multiply_spans<Codes, kTokens>(panel, groups, kTokens, kOneGroup ? Codes::kUnit : 1, add);
}

// Four-bit codes meet Digits as whole numbers, and only each lane's sum is scaled.
constexpr int kMostDigitTokens = kLanes == 8 ? 12 : 8;

template <class Codes, int kMostTokens>
NEVER_INLINE void multiply_digits(const Panel& panel, const Groups& groups) {
  const Index tokens = kMostTokens == 1 ? 1 : panel.tokens, stride = panel.x.row_bytes;
  const char* const data = panel.x.data;
  constexpr int kRows = kTileTokens;  // whose codes take up to half of the registers
  multiply_spans<Codes, kMostTokens>(
      panel, groups, tokens, Codes::kUnit,
      [&](std::size_t column, const auto& spans, auto& sums) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int first = 0; first < kTileRows; first += kRows) {
          EightCodes codes[kRows];
#pragma GCC unroll 4
          for (int r = 0; r < kRows; ++r)
            codes[r] = Codes::raised(read<Bits>(spans[first + r].codes));
          const char* from = data + column / kSpanColumns * sizeof(Digits);
#pragma GCC unroll 1
          for (Index t = 0; t < tokens; ++t, from += stride) {
            const Digits& x = *reinterpret_cast<const Digits*>(from);
#pragma GCC unroll 4
            for (int r = first; r < first + kRows; ++r) {
              const Vec zero = Codes::kHasZero ? spans[r].zero : splat(Codes::kRaised);
              const Vec whole = as_floats(Bits(dot(codes[r - first], x.wholes)));
              sums[t][r] += (whole * x.scale - zero * x.sum) * spans[r].scale;
            }
          }
        }
      });
}

// The Decoder of the product for many tokens.
template <class Codes, class To>
void decode_rows(const Weight& weight, Range rows, Range columns, DecodedRow* to) {
  Index index[kGemmRows];
  for (int r = 0; r < kGemmRows; ++r) index[r] = smaller(rows.first + r, rows.last - 1);
  const Groups groups(weight, 1 + Codes::kHasZero);
  const bool is_one_group = sizeof(To) == 2 && Codes::kBits == 4 && groups.are_multiples_of(kBlock);
  const auto decode = [=](std::size_t column, const auto& spans) __attribute__((always_inline)) {
    SpanWeights<Codes> weights[kGemmRows];
#pragma GCC unroll 8
    for (int r = 0; r < kGemmRows; ++r) weights[r].set(spans[r]);
#pragma GCC unroll 1
    for (int r = 0; r < kGemmRows; ++r) {
      char* span = to[r].bytes + (column - columns.first) * sizeof(To);
      is_one_group ? weights[r].template decode<To>(span, true)
                   : weights[r].template decode<To>(span, false);
    }
  };
  groups.walk<Codes, false>(index, columns, 2 * kGemmRows, [](std::uintptr_t) {}, decode);
}

// Digits have 16 bits, which are too few for a model in fp32.
template <class Codes>
Reading grouped_reading(const Weight&, Dtype model, bool is_precise) {
  const bool is_rounded = kMultipliesBFloat16 && model == Dtype::kBFloat16 && !is_precise;
  const Packing floats = Codes::kBits == 4 ? Packing::kEighths : Packing::kFloat32;
  const Packing many = is_rounded ? Packing::kBFloat16 : floats;
  if (Codes::kBits == 4 && model != Dtype::kFloat32) {
    return {Packing::kDigits, many, kMostDigitTokens};
  }
  return {floats, many, kMostFloatTokens};
}

template <class Codes>
void multiply_grouped(const Panel& panel) {
  const Groups groups(panel.weight, 1 + Codes::kHasZero);
  if constexpr (Codes::kBits == 4) {
    if (panel.x.packing == Packing::kDigits) {
      return panel.tokens == 1 ? multiply_digits<Codes, 1>(panel, groups)
                               : multiply_digits<Codes, kMostDigitTokens>(panel, groups);
    }
  }
#if defined(__AVX512BF16__)
  if (panel.x.packing == Packing::kBFloat16) {
    return Gemm(panel, kGemm<BFloat16>, decode_rows<Codes, BFloat16>).run();
  }
#endif
  if (panel.x.interleaved) return Gemm(panel, kGemm<float>, decode_rows<Codes, float>).run();
  panel.tokens == 1 ? multiply_floats<Codes, 1>(panel, groups)
                    : multiply_floats<Codes, 2>(panel, groups);
}

}  // namespace
}  // namespace torch_pypto
