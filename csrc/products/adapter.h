// The two products of a LoRA adapter: down to its rank, and up again.
#pragma once

#include "threads/team.h"
#include "vectors/rows.h"

namespace torch_pypto {
namespace {

// The first product is a projection like any other. It is absent if the adapter is.
inline Weight down_projection(const Adapter& adapter) {
  Weight down;
  down.outputs = adapter.a.rows, down.inputs = adapter.a.cols, down.values = adapter.a;
  return down;
}

// The lanes of `a` and `b` in turn, from lane kFrom of each.
template <int kFrom, int... kLane>
ALWAYS_INLINE Vec zip(Vec a, Vec b) {
  if constexpr (sizeof...(kLane) < kLanes) {
    return zip<kFrom, kLane..., sizeof...(kLane)>(a, b);
  } else {
    return Vec{(kLane % 2 ? b[kFrom + kLane / 2] : a[kFrom + kLane / 2])...};
  }
}

ALWAYS_INLINE void transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[i + kLanes / 2]);
      zipped[2 * i + 1] = zip<kLanes / 2>(square[i], square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

// A row of `b` is too short to sum across, so a square of it is turned and a lane holds an output.
template <class T>
void add_square(const Adapter& adapter, Range outputs, Index first_rank, const Matrix& low,
                Range tokens, const Matrix& out) {
  constexpr Index kRowsAhead = 64;
  const Matrix& b = adapter.b;
  const Index depth = b.cols - first_rank, count = outputs.size();
  // A whole vector may reach into the next row, whose lanes go unused, but not past the last.
  const bool is_inside = count == kLanes && (b.rows - outputs.last) * b.stride + depth >= kLanes;
  const T* from = row<T>(b, outputs.first) + first_rank;
  T padded[kLanes][kLanes];
  if (!is_inside) {
    __builtin_memset(padded, 0, sizeof padded);
    for (Index r = 0; r < count; ++r) {
      __builtin_memcpy(padded[r], from + r * b.stride, smaller<Index>(depth, kLanes) * sizeof(T));
    }
  }
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int r = 0; r < kLanes; ++r) {
    prefetch<Level::kL1>(std::uintptr_t(from) + (kRowsAhead + r) * b.stride * sizeof(T), 1);
    square[r] = load(is_inside ? from + r * b.stride : padded[r]);
  }
  transpose(square);
  const float scale = adapter.scale;
  for (Index token = tokens.first; token < tokens.last; ++token) {
    const float* factors = row<float>(low, token) + first_rank;
    Vec sums[2] = {};
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k) {
      if (k == depth) break;
      sums[k % 2] += factors[k] * square[k];
    }
    float* to = row<float>(out, token) + outputs.first;
    store(to, load(to, count) + scale * (sums[0] + sums[1]), count);
  }
}

// out[tokens, outputs] += scale * low[tokens] @ b[outputs].T
NEVER_INLINE void add_up_projection(const Adapter& adapter, Range outputs, const Matrix& low,
                                    Index tokens, const Matrix& out) {
  constexpr Index kTokens = 32;  // each row of `out` is a stream of memory
  with_type(adapter.b.dtype, [&](auto element) {
    in_chunks(tokens, kTokens, [&](Range some) {
      for (Index first = outputs.first; first < outputs.last; first += kLanes) {
        const Range lanes{first, smaller(first + kLanes, outputs.last)};
        for (Index rank = 0; rank < adapter.b.cols; rank += kLanes) {
          add_square<decltype(element)>(adapter, lanes, rank, low, some, out);
        }
      }
    });
  });
}

}  // namespace
}  // namespace torch_pypto
