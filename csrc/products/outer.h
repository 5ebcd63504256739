// The product for rows that many heads share. A lane holds a head, so that nothing is ever
// summed across lanes and a softmax is taken for a vector of heads at once.
#pragma once

#include "products/tile.h"
#include "vectors/rows.h"

namespace torch_pypto {
namespace {

// Factors that are read one at a time, and so may lie either way round.
struct Scalars {
  const float* data;
  Index row_stride, depth_stride;
};

inline Scalars by_row(const Matrix& matrix) { return {row<float>(matrix, 0), matrix.stride, 1}; }
inline Scalars by_column(const Matrix& matrix) { return {row<float>(matrix, 0), 1, matrix.stride}; }

template <int kRows, int kVectors>
ALWAYS_INLINE void outer_tile(float* sums, Index sums_stride, Scalars a, const float* b,
                              Index b_stride, Index depth) {
  Vec held[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    held[i / kVectors][i % kVectors] =
        load(sums + i / kVectors * sums_stride + i % kVectors * kLanes);
  }
  for (Index k = 0; k < depth; ++k, a.data += a.depth_stride, b += b_stride) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(a.data[r * a.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) held[r][v] += factor * load(b + v * kLanes);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(sums + i / kVectors * sums_stride + i % kVectors * kLanes,
          held[i / kVectors][i % kVectors]);
  }
}

// Covers the columns from `at` with the widest tiles that fit.
template <int kVectors>
ALWAYS_INLINE void outer_tiles(const Matrix& sums, Index rows, Scalars a, const Matrix& b,
                               Index depth, Index at) {
  constexpr int kRows = kVectors == kTileTokens ? 4 : 8;
  constexpr Index kDepth = 64;  // so much of `b` stays in L1 while the rows pass over it
  for (; at + (kVectors - 1) * kLanes < b.cols; at += kVectors * kLanes) {
    for (Index k = 0; k < depth; k += kDepth) {
      const float* panel = row<float>(b, k) + at;
      const Index steps = smaller(kDepth, depth - k);
      const auto from = [&](Index r) {
        return Scalars{a.data + r * a.row_stride + k * a.depth_stride, a.row_stride,
                       a.depth_stride};
      };
      Index r = 0;
      for (; r + kRows <= rows; r += kRows) {
        outer_tile<kRows, kVectors>(row<float>(sums, r) + at, sums.stride, from(r), panel, b.stride,
                                    steps);
      }
      for (; r < rows; ++r) {
        outer_tile<1, kVectors>(row<float>(sums, r) + at, sums.stride, from(r), panel, b.stride,
                                steps);
      }
    }
  }
  if constexpr (kVectors > 1) outer_tiles<kVectors / 2>(sums, rows, a, b, depth, at);
}

// sums[rows, b.cols] += a[rows, depth] @ b[depth, b.cols], in fp32 and by whole vectors.
NEVER_INLINE void multiply_add(Matrix sums, Index rows, Scalars a, Matrix b, Index depth) {
  outer_tiles<kTileTokens>(sums, rows, a, b, depth, 0);
}

inline void clear(const Matrix& matrix, Index rows) {
  set(row<float>(matrix, 0), rows * matrix.stride, 0);
}

// Makes columns of the vector of heads that starts at `first`, with zeros past the last head.
// to: [width, heads]; `heads` holds them `stride` apart.
NEVER_INLINE void heads_to_lanes(const Matrix& to, Index width, const float* heads, Index stride,
                                 Index first) {
  const Index count = smaller<Index>(kLanes, to.cols - first);
  for (Index d = 0; d < width; ++d) {
    float* lanes = row<float>(to, d) + first;
    store(lanes, Vec{});
    for (Index lane = 0; lane < count; ++lane) lanes[lane] = heads[(first + lane) * stride + d];
  }
}

}  // namespace
}  // namespace torch_pypto
