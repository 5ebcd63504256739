// The multiply routine for many tokens, where arithmetic and not memory is the limit.
//
// A vector holds four elements of each of a few tokens, and meets four elements of one weight row,
// repeated. So a weight is widened once for a whole band of tokens, and a load feeds several FMAs.
#pragma once

#include "team.h"
#include "tile.h"

namespace torch_pypto {
namespace {

constexpr int kWovenRows = 6;
constexpr int kVectorTokens = kLanes / 4;
constexpr int kBandVectors = kTileTokens, kBandTokens = kBandVectors * kVectorTokens;

// Whether it beats the tiles of tile.h, which have no widening to save where bf16 is multiplied.
constexpr bool is_woven(Dtype dtype, Index tokens) {
#if defined(__AVX512BF16__)
  if (dtype == Dtype::kBFloat16) return false;
#endif
  return kLanes == 16 && dtype != Dtype::kInt8 && tokens > 8;
}

// Activations as fp32 [bands, quads, kBandTokens, 4], the elements in the order that `widen` gives.
struct Woven {
  Quad* data = nullptr;
  Index tokens = 0, quads = 0;

  Woven() = default;
  Woven(Index count, Index width, Arena& arena)
      : tokens(count), quads(ceil_div(width, kBlock) * kBlock / 4) {
    data = arena.take<Quad>(ceil_div(tokens, kBandTokens) * quads * kBandTokens);
  }

  Quad* of(Index token) const {
    return data + token / kBandTokens * quads * kBandTokens + token % kBandTokens;
  }

  template <class T>
  void fill(Index token, const float* from, Index width) const {
    Quad* to = of(token);
    in_rounded_blocks<T>(from, width, [&](const T* block) {
      Quad wide[kBlock / 4];
      write(wide, widen(block));
      for (const Quad quad : wide) *to = quad, to += kBandTokens;
    });
    // Spare lanes are multiplied too, and a subnormal left there would make every FMA slow.
    for (Index spare = token + 1; spare >= tokens && spare % kBandTokens; ++spare) {
      for (Index i = 0; i < quads; ++i) of(spare)[i * kBandTokens] = Quad{};
    }
  }
};

// out[tokens, rows] = x[tokens] @ weight[rows].T, for up to kWovenRows rows and a band of tokens.
// On its way it requests the rows that come next.
template <class T, int kVectors = kBandVectors>
NEVER_INLINE void woven_tile(const Matrix& weight, Range rows, const Woven& x, Range tokens,
                             const Matrix& out) {
  if constexpr (kVectors > 2) {
    if (tokens.size() <= (kVectors - 1) * kVectorTokens) {
      return woven_tile<T, kVectors - 1>(weight, rows, x, tokens, out);
    }
  }
  constexpr int kQuads = kBlock / 4;
  const Index width = weight.cols, lead = kWovenRows * weight.stride;
  const Quad* quads = x.of(tokens.first);
  const T* from[kWovenRows];
  Vec sums[kVectors][kWovenRows];
#pragma GCC unroll 32
  for (int i = 0; i < kVectors * kWovenRows; ++i) sums[i / kWovenRows][i % kWovenRows] = Vec{};
#pragma GCC unroll 8
  for (int r = 0; r < kWovenRows; ++r)
    from[r] = row<T>(weight, smaller(rows.first + r, rows.last - 1));
  const auto step = [&](auto block_of) __attribute__((always_inline)) {
    alignas(kCacheLine) Quad wide[kWovenRows][kQuads];
#pragma GCC unroll 8
    for (int r = 0; r < kWovenRows; ++r) {
      const Pair pair = block_of(from[r]);
      write(wide[r], pair.a);
      write(wide[r] + kQuads / 2, pair.b);
    }
#pragma GCC unroll 2
    for (int q = 0; q < kQuads; ++q, quads += kBandTokens) {
#pragma GCC unroll 8
      for (int r = 0; r < kWovenRows; ++r) {
        const Vec factor = repeat(&wide[r][q]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          sums[v][r] += factor * read<Vec>(quads + v * kVectorTokens);
      }
    }
  };
  Index at = 0;
  for (; at + kBlock <= width; at += kBlock) {
    step([&](const T* first) {
      request(std::uintptr_t(first) + (lead + at) * sizeof(T), kBlock * sizeof(T));
      return widen(first + at);
    });
  }
  if (__builtin_expect(at < width, 0)) {
    step([&](const T* first) { return widen(Tail<T>(first + at, width - at).elements); });
  }
  Quad totals[2][kVectors * kVectorTokens];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    const auto& [a, b, c, d, e, f] = sums[v];
    write(totals[0] + v * kVectorTokens, sum_quads(a, b, c, d));
    write(totals[1] + v * kVectorTokens, sum_quads(e, f, e, f));
  }
  for (Index i = 0; i < tokens.size(); ++i) {
    float* to = row<float>(out, tokens.first + i) + rows.first;
    const Quad both[] = {totals[0][i], totals[1][i]};
    rows.size() == kWovenRows ? __builtin_memcpy(to, both, kWovenRows * sizeof(float))
                              : __builtin_memcpy(to, both, rows.size() * sizeof(float));
  }
}

}  // namespace
}  // namespace torch_pypto
