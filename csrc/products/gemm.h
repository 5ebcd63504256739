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

// Whether the activations are too many to stay in L2 beside a panel. The panel then has more rows,
// so that they are fetched less often, and goes by in slices of columns.
constexpr Index kSlicedRows = 8 * kGemmRows, kSliceBytes = 96 << 10;  // of a band
inline bool is_sliced(const Matrix& weight, Index tokens) {
  return tokens > kBandTokens && tokens * weight.cols * size_of(weight.dtype) > 4 * kSliceBytes;
}

// Activations as [vectors of tokens, quads, kVectorTokens].
struct Interleaved {
  Quad* data = nullptr;
  Index tokens = 0, quads = 0;

  Interleaved() = default;
  Interleaved(Dtype dtype, Index count, Index width, Arena& arena) : tokens(count) {
    with_type(dtype, [&](auto x) { quads = ceil_div(width, kBlock) * kQuads<decltype(x)>; });
    quads |= 1;  // keeps a band's vectors out of each other's cache sets
    data = arena.take<Quad>(ceil_div(tokens, kBandTokens) * quads * kBandTokens);
  }

  Quad* of(Index token) const {
    return data + token / kVectorTokens * quads * kVectorTokens + token % kVectorTokens;
  }

  template <class T>
  const Quad* of(Index token, Index column) const {
    return of(token) + column / kBlock * kQuads<T> * kVectorTokens;
  }

  template <class T>
  void fill(Index token, const float* from, Index width) const {
    Quad* to = of(token);
    in_rounded_blocks<T>(from, width, [&](const T* elements) {
      Quad block[kQuads<T>];
      write(block, Block<T>::from(elements));
      for (const Quad quad : block) *to = quad, to += kVectorTokens;
    });
    // Spare lanes are multiplied too, and a subnormal left there would make every FMA slow.
    for (Index spare = token + 1; spare >= tokens && spare % kBandTokens; ++spare) {
      for (Index i = 0; i < quads; ++i) of(spare)[i * kVectorTokens] = Quad{};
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

// What a tile prefetches at each of its steps.
struct Ahead {
  Level level;
  Index offset;  // in bytes, from the tile's first column of each row
  Index pace;    // by which each step moves it
};

// out[tokens, rows] = x[tokens, columns] @ weight[rows, columns].T, for up to kGemmRows rows and a
// band of tokens. Columns that are not the first add to it.
template <class T, int kVectors = kBandVectors>
NEVER_INLINE void gemm_tile(const Matrix& weight, Range rows, Range columns, const Interleaved& x,
                            Range tokens, const Matrix& out, Ahead ahead) {
  if constexpr (kVectors > 2) {
    if (tokens.size() <= (kVectors - 1) * kVectorTokens) {
      return gemm_tile<T, kVectors - 1>(weight, rows, columns, x, tokens, out, ahead);
    }
  }
  const Index width = columns.size();
  const Quad* quads = x.of<T>(tokens.first, columns.first);
  for (Index i = tokens.first; i < tokens.last; ++i) {
    prefetch<Level::kL1>(std::uintptr_t(row<float>(out, i) + rows.last - 1), 1);
  }
  const T* from[kGemmRows];
  Vec sums[kVectors][kGemmRows];
#pragma GCC unroll 32
  for (int i = 0; i < kVectors * kGemmRows; ++i) sums[i / kGemmRows][i % kGemmRows] = Vec{};
#pragma GCC unroll 8
  for (int r = 0; r < kGemmRows; ++r) {
    from[r] = row<T>(weight, smaller(rows.first + r, rows.last - 1)) + columns.first;
  }
  const auto step = [&](auto elements_of) __attribute__((always_inline)) {
    Pair room[kGemmRows];
    const char* blocks[kGemmRows];
#pragma GCC unroll 8
    for (int r = 0; r < kGemmRows; ++r) blocks[r] = block_bytes(elements_of(r), room[r]);
#pragma GCC unroll 2
    for (int q = 0; q < kQuads<T>; ++q, quads += kVectorTokens) {
#pragma GCC unroll 8
      for (int r = 0; r < kGemmRows; ++r) {
        const Vec factor = repeat(read<Quad>(blocks[r] + q * sizeof(Quad)));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Vec lanes = read<Vec>(quads + v * x.quads * kVectorTokens);
          sums[v][r] = Block<T>::add_products(factor, lanes, sums[v][r]);
        }
      }
    }
  };
  Index at = 0;
  for (; at + kBlock <= width; at += kBlock) {
    step([&](int r) __attribute__((always_inline)) {
      const std::uintptr_t next = std::uintptr_t(from[r]) + ahead.offset;
      ahead.level == Level::kOnlyL1 ? prefetch<Level::kOnlyL1>(next, kBlock * sizeof(T))
                                    : prefetch(next, kBlock * sizeof(T));
      return from[r] + at;
    });
    ahead.offset += ahead.pace;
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
    Quad low = totals[0][i], high = totals[1][i];
    if (rows.size() < kGemmRows) {
      for (Index r = 0; r < rows.size(); ++r) {
        to[r] = (columns.first ? to[r] : 0) + totals[r / 4][i][r % 4];
      }
      continue;
    }
    if (columns.first) low += read<Quad>(to), high += Quad{to[4], to[5]};
    write(to, low);
    to[4] = high[0], to[5] = high[1];
  }
}

}  // namespace
}  // namespace torch_pypto
