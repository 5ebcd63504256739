// The product for many tokens, where arithmetic is a limit as well as memory.
//
// A vector holds a quad of each of a few tokens, and meets one quad of a weight row, repeated. A
// quad is 16 bytes of a Block. So a weight is read and widened once for a whole band of tokens.
#pragma once

#include "products/tile.h"
#include "threads/team.h"

namespace torch_pypto {
namespace {

constexpr int kGemmRows = 6;
constexpr int kVectorTokens = kLanes / 4;
constexpr int kBandVectors = kTileTokens, kBandTokens = kBandVectors * kVectorTokens;
template <class T>
constexpr int kQuads = sizeof(Block<T>) / sizeof(Quad);

// Whether it beats the tiles of tile.h.
constexpr bool uses_gemm(Index tokens) { return kLanes == 16 && tokens > 8; }

// Activations as [bands, quads, kBandTokens].
struct Interleaved {
  Quad* data = nullptr;
  Index tokens = 0, quads = 0;

  Interleaved() = default;
  Interleaved(Dtype dtype, Index count, Index width, Arena& arena) : tokens(count) {
    with_type(dtype, [&](auto x) { quads = ceil_div(width, kBlock) * kQuads<decltype(x)>; });
    data = arena.take<Quad>(ceil_div(tokens, kBandTokens) * quads * kBandTokens);
  }

  Quad* of(Index token) const {
    return data + token / kBandTokens * quads * kBandTokens + token % kBandTokens;
  }

  template <class T>
  void fill(Index token, const float* from, Index width) const {
    Quad* to = of(token);
    in_rounded_blocks<T>(from, width, [&](const T* elements) {
      Quad block[kQuads<T>];
      write(block, Block<T>::from(elements));
      for (const Quad quad : block) *to = quad, to += kBandTokens;
    });
    // Spare lanes are multiplied too, and a subnormal left there would make every FMA slow.
    for (Index spare = token + 1; spare >= tokens && spare % kBandTokens; ++spare) {
      for (Index i = 0; i < quads; ++i) of(spare)[i * kBandTokens] = Quad{};
    }
  }
};

// The bytes of a Block: the elements where they lie or, if they have to be widened, `room`.
template <class T>
ALWAYS_INLINE const char* block_bytes(const T* elements, Pair& room) {
  if constexpr (sizeof(Block<T>) == kBlock * sizeof(T)) {
    return reinterpret_cast<const char*>(elements);
  }
  room = widen(elements);
  return reinterpret_cast<const char*>(&room);
}

// out[tokens, rows] = x[tokens] @ weight[rows].T, for up to kGemmRows rows and a band of tokens.
// On its way it prefetches the rows that come next.
template <class T, int kVectors = kBandVectors>
NEVER_INLINE void gemm_tile(const Matrix& weight, Range rows, const Interleaved& x, Range tokens,
                            const Matrix& out) {
  if constexpr (kVectors > 2) {
    if (tokens.size() <= (kVectors - 1) * kVectorTokens) {
      return gemm_tile<T, kVectors - 1>(weight, rows, x, tokens, out);
    }
  }
  const Index width = weight.cols, ahead = kGemmRows * weight.stride;
  const bool once = prefetch_for_one_use().level == Level::kOnlyL1;
  const Quad* quads = x.of(tokens.first);
  const T* from[kGemmRows];
  Vec sums[kVectors][kGemmRows];
#pragma GCC unroll 32
  for (int i = 0; i < kVectors * kGemmRows; ++i) sums[i / kGemmRows][i % kGemmRows] = Vec{};
#pragma GCC unroll 8
  for (int r = 0; r < kGemmRows; ++r) {
    from[r] = row<T>(weight, smaller(rows.first + r, rows.last - 1));
  }
  const auto step = [&](auto elements_of) __attribute__((always_inline)) {
    Pair room[kGemmRows];
    const char* blocks[kGemmRows];
#pragma GCC unroll 8
    for (int r = 0; r < kGemmRows; ++r) blocks[r] = block_bytes(elements_of(r), room[r]);
#pragma GCC unroll 2
    for (int q = 0; q < kQuads<T>; ++q, quads += kBandTokens) {
#pragma GCC unroll 8
      for (int r = 0; r < kGemmRows; ++r) {
        const Vec factor = repeat(read<Quad>(blocks[r] + q * sizeof(Quad)));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Vec lanes = read<Vec>(quads + v * kVectorTokens);
          sums[v][r] = Block<T>::add_products(factor, lanes, sums[v][r]);
        }
      }
    }
  };
  Index at = 0;
  for (; at + kBlock <= width; at += kBlock) {
    step([&](int r) __attribute__((always_inline)) {
      const std::uintptr_t next = std::uintptr_t(from[r]) + (ahead + at) * sizeof(T);
      once ? prefetch<Level::kOnlyL1>(next, kBlock * sizeof(T))
           : prefetch(next, kBlock * sizeof(T));
      return from[r] + at;
    });
  }
  if (__builtin_expect(at < width, 0)) {
    T tails[kGemmRows][kBlock] = {};
    for (int r = 0; r < kGemmRows; ++r) {
      for (Index i = at; i < width; ++i) tails[r][i - at] = from[r][i];
    }
    step([&](int r) { return tails[r]; });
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
    rows.size() == kGemmRows ? __builtin_memcpy(to, both, kGemmRows * sizeof(float))
                             : __builtin_memcpy(to, both, rows.size() * sizeof(float));
  }
}

}  // namespace
}  // namespace torch_pypto
