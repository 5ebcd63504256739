// Projections: a weight matrix streamed once against every token of a chunk.
#pragma once

#include "team.h"
#include "tile.h"

namespace torch_pypto {
namespace {

constexpr Index kLeastClaimBytes = 32 << 10;
constexpr Index kPanelBytes = 128 << 10;  // weights that stay in L2 while all tokens pass them
constexpr Index kPanelTokens = 16;

// A projection, and the fp32 [tokens, out] matrix that receives it.
struct Product {
  const Projection& projection;
  Matrix out;
};

// out[tokens, rows] = x @ weight[rows].T, requesting the weights `lead` rows further on.
template <class T>
void project_panel(const Product& product, Range rows, Packed<T> x, Range tokens, Index lead) {
  const Matrix weight = product.projection.weight, out = product.out;
  const Index passes = ceil_div(tokens.size(), kTileTokens);
  const int lines = lead ? ceil_div(kTileRows * kBlock * sizeof(T), kCacheLine * passes) : 0;
  for (Index first = rows.first; first < rows.last; first += kTileRows) {
    const T* tile_rows[kTileRows];
    for (int r = 0; r < kTileRows; ++r) {
      tile_rows[r] = row<T>(weight, smaller(first + r, weight.rows - 1));
    }
    Ahead ahead{std::uintptr_t(tile_rows[0]) + lead * weight.stride * sizeof(T), lines};
    // The rows of `out` are padded, so the last tile may write all four of its sums.
    tiles(tile_rows, weight.cols, x, tokens.first, tokens.last, ahead,
          [&](Index token, Quad sums) { write(row<float>(out, token) + first, sums); });
  }
}

template <class T>
void project_rows(const Product& product, Range rows, Packed<T> x, Index tokens) {
  const Index tile_bytes = kTileRows * product.projection.weight.cols * sizeof(T);
  const Index panel = ceil_div(kPanelBytes, tile_bytes) * kTileRows;
  for (Index first = rows.first; first < rows.last; first += panel) {
    for (Index token = 0; token < tokens; token += kPanelTokens) {
      project_panel(product, {first, smaller(first + panel, rows.last)}, x,
                    {token, smaller(token + kPanelTokens, tokens)}, token == 0 ? kTileRows : 0);
    }
  }
}

// Runs projections of one input as a single job. Biases are added by whoever reads the result.
template <class T, int kCount>
void project(Team& team, const Product (&products)[kCount], Packed<T> x, Index tokens) {
  Index total = 0;
  for (const Product& product : products) {
    total += ceil_div(product.projection.weight.rows, kTileRows);
  }
  const Index tile_bytes = kTileRows * products[0].projection.weight.cols * sizeof(T);
  team.share(total, ceil_div(kLeastClaimBytes, tile_bytes), [&](Range claim) {
    Index before = 0;
    for (const Product& product : products) {
      const Index rows = product.projection.weight.rows;
      const Range mine{larger<Index>(claim.first - before, 0) * kTileRows,
                       smaller((claim.last - before) * kTileRows, rows)};
      project_rows(product, mine, x, tokens);
      before += ceil_div(rows, kTileRows);
    }
  });
}

// Elements [at, at + count) of a token's projection, with its bias.
template <class T>
ALWAYS_INLINE Vec result(const Product& product, Index token, Index at, Index count) {
  const Vec sums = load(row<float>(product.out, token) + at, count);
  const Matrix& bias = product.projection.bias;
  return bias ? sums + load(row<T>(bias, 0) + at, count) : sums;
}

}  // namespace
}  // namespace torch_pypto
