// What a format's product is given, and the walk over it that the formats share.
#pragma once

#include "products/packing.h"

namespace torch_pypto {
namespace {

// How a product reads activations: one by one for up to `most_few` tokens, and else interleaved.
struct Reading {
  Packing few, many;
  Index most_few;
};

// The weights that a thread takes on at a time: out[tokens, outputs] = x @ weight[outputs].T, in
// fp32 and without the bias. Its outputs are `steps` along each quarter of `rows` or, for many
// tokens, as many that lie together.
struct Panel {
  const Weight& weight;
  Range rows, steps;
  Activations x;
  Index tokens;
  const Matrix& out;

  // A tile takes one row from each quarter, so that each is a stream of memory.
  ALWAYS_INLINE void rows_apart(Index step, Index (&index)[kTileRows]) const {
    const Index quarter = ceil_div(rows.size(), kTileRows);
    for (int r = 0; r < kTileRows; ++r) {
      index[r] = smaller(rows.first + r * quarter + step, rows.last - 1);
    }
  }

  Range rows_together() const {
    return {rows.first + steps.first * kTileRows,
            smaller(rows.first + steps.last * kTileRows, rows.last)};
  }
};

constexpr Index kPanelTokens = 16;

template <bool kFromMemory, class T, class Scaling>
void multiply_tiles(const Panel& panel, Packed<T> x, Range tokens, Scaling scaling) {
  constexpr Index kBlockBytes = Block<T>::kSize * sizeof(T);
  const Matrix weight = panel.weight.values, out = panel.out;
  const Range steps = panel.steps;
  // While the tokens pass over one row, the next is prefetched at an even pace.
  const Index passes = ceil_div(tokens.size(), kTileTokens), pace = ceil_div(kBlockBytes, passes);
  const Prefetch next =
      passes == 1 ? prefetch_for_one_use()
                  : Prefetch{kFarPrefetch.level,
                             larger<Index>(weight.stride * sizeof(T), kFarPrefetch.bytes)};
  for (Index step = steps.first; step < steps.last; ++step) {
    Index index[kTileRows], offset = next.bytes;
    const T* tile_rows[kTileRows];
    panel.rows_apart(step, index);
    for (int r = 0; r < kTileRows; ++r) tile_rows[r] = row<T>(weight, index[r]);
    const auto scaled = scaling(index);
    const auto ahead = [&]() __attribute__((always_inline)) {
      if constexpr (kFromMemory) {
        for (const T* from : tile_rows) {
          prefetch(next.level, std::uintptr_t(from) + offset, kBlockBytes);
        }
        offset += pace;
      }
    };
    tiles(tile_rows, weight.cols, x, tokens.first, tokens.last, ahead, [&](Index token, Quad sums) {
      sums = scaled(token, sums);
      for (int r = 0; r < kTileRows; ++r) row<float>(out, token)[index[r]] = sums[r];
    });
  }
}

// `scaling(a tile's rows)` gives a function from (token, that tile's sums) to its results.
template <class T, class Scaling>
void multiply_packed(const Panel& panel, Packed<T> x, Scaling scaling) {
  multiply_tiles<true>(panel, x, {0, smaller(kPanelTokens, panel.tokens)}, scaling);
  for (Index token = kPanelTokens; token < panel.tokens; token += kPanelTokens) {
    multiply_tiles<false>(panel, x, {token, smaller(token + kPanelTokens, panel.tokens)}, scaling);
  }
}

}  // namespace
}  // namespace torch_pypto
