// Projections: a weight matrix streamed once against every token of a chunk.
#pragma once

#include "int8.h"
#include "pointwise.h"
#include "team.h"

namespace torch_pypto {
namespace {

constexpr Index kLeadBytes = 2 << 10;
constexpr Index kPanelBytes = 64 << 10;  // the weights that a thread takes on at a time
constexpr Index kPanelTokens = 16;

// A projection, and the fp32 [tokens, out] matrix that receives it.
struct Product {
  const Projection& projection;
  Matrix out;
};

// A chunk's activations, in each form that its projections take. The other has no blocks.
template <class T>
struct Input {
  Packed<T> floats;
  Packed<Int8> codes;
  float* staging;  // a row of this thread's own: no code is known until the row's peak is

  template <class Value>
  ALWAYS_INLINE void fill(Index index, Index width, Value value) const {
    if (floats.blocks) floats.fill(index, width, value);
    if (codes.blocks) quantize(index, width, value);
  }

  ALWAYS_INLINE void copy(Index index, const T* from, Index width) const {
    if (floats.blocks) floats.copy(index, from, width);
    if (codes.blocks) quantize(index, width, [=](Index at, Index n) { return load(from + at, n); });
  }

  template <class Value>
  void quantize(Index index, Index width, Value value) const {
    torch_pypto::fill(staging, width, value);
    codes.quantize(index, staging, width);
  }
};

// A tile takes one row from each quarter of `rows`. Four long streams keep more requests in flight
// than one, and far more than four neighbouring rows do. `steps` counts along a quarter.
template <bool kFromMemory, class T>
void project_panel(const Product& product, Range rows, Range steps, Packed<T> x, Range tokens) {
  constexpr Index kBlockBytes = Block<T>::kSize * sizeof(T);
  constexpr bool kIsInt8 = sizeof(T) == 1;
  const Matrix weight = product.projection.weight, out = product.out;
  const Index quarter = ceil_div(rows.size(), kTileRows);
  // While the tokens pass over one row, the next is requested at an even pace.
  const Index passes = ceil_div(tokens.size(), kTileTokens), pace = ceil_div(kBlockBytes, passes);
  const Index lead =
      passes == 1 ? kLeadBytes : larger<Index>(weight.stride * sizeof(T), kLeadBytes);
  for (Index step = steps.first; step < steps.last; ++step) {
    Index index[kTileRows], offset = lead;
    const T* tile_rows[kTileRows];
    Quad scales{};
    for (int r = 0; r < kTileRows; ++r) {
      index[r] = smaller(rows.first + r * quarter + step, rows.last - 1);
      tile_rows[r] = row<T>(weight, index[r]);
      if constexpr (kIsInt8) scales[r] = *row<float>(product.projection.scale, index[r]);
    }
    const auto ahead = [&]() __attribute__((always_inline)) {
      if constexpr (kFromMemory) {
        for (const T* from : tile_rows) request(std::uintptr_t(from) + offset, kBlockBytes);
        offset += pace;
      }
    };
    tiles(tile_rows, weight.cols, x, tokens.first, tokens.last, ahead, [&](Index token, Quad sums) {
      if constexpr (kIsInt8) sums = sums * x.headers[token].scale * scales;
      for (int r = 0; r < kTileRows; ++r) row<float>(out, token)[index[r]] = sums[r];
    });
  }
}

template <class T>
void project_all_tokens(const Product& product, Range rows, Range steps, Packed<T> x,
                        Index tokens) {
  project_panel<true>(product, rows, steps, x, {0, smaller(kPanelTokens, tokens)});
  for (Index token = kPanelTokens; token < tokens; token += kPanelTokens) {
    project_panel<false>(product, rows, steps, x, {token, smaller(token + kPanelTokens, tokens)});
  }
}

// Runs projections of one input as a single job. Biases are added by whoever reads the result.
template <class T, int kCount>
void project(Team& team, const Product (&products)[kCount], const Input<T>& x, Index tokens) {
  const Index element = x.floats.blocks ? sizeof(T) : sizeof(Int8);
  const Index tile_bytes = kTileRows * products[0].projection.weight.cols * element;
  // A panel stays in L2 while all the tokens pass over it.
  const Index steps = ceil_div(kPanelBytes * (tokens > kPanelTokens ? 4 : 1), tile_bytes);
  Index quarters[kCount], panels[kCount], total = 0;
  for (int p = 0; p < kCount; ++p) {
    quarters[p] = ceil_div(products[p].projection.weight.rows, kTileRows * team.size());
    total += panels[p] = ceil_div(quarters[p], steps);
  }
  team.share(total, [&](int owner, Index panel) {
    int p = 0;
    while (p + 1 < kCount && panel >= panels[p]) panel -= panels[p++];
    const Index share = quarters[p] * kTileRows;
    const Range rows{owner * share,
                     smaller((owner + 1) * share, products[p].projection.weight.rows)};
    const Range part{panel * steps, smaller((panel + 1) * steps, ceil_div(rows.size(), kTileRows))};
    if (products[p].projection.scale) {
      project_all_tokens(products[p], rows, part, x.codes, tokens);
    } else {
      project_all_tokens(products[p], rows, part, x.floats, tokens);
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
