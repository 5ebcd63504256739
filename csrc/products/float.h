// The product of weights in bf16, fp16 or fp32.
#pragma once

#include "products/panel.h"

namespace torch_pypto {
namespace {

template <class T>
void multiply_interleaved(const Panel& panel) {
  constexpr Index kSize = sizeof(T), kSliceBlocks = kSliceBytes / (kBandTokens * sizeof(Block<T>));
  const Matrix& weight = panel.weight.values;
  const Range rows = panel.rows_together();
  const Index blocks = ceil_div(weight.cols, kBlock), bands = ceil_div(panel.tokens, kBandTokens);
  const bool sliced = is_sliced(weight, panel.tokens);
  const Index steps = sliced ? ceil_div(blocks, ceil_div(blocks, kSliceBlocks)) : blocks;
  in_chunks(weight.cols, steps * kBlock, [&](Range columns) {
    // A tile prefetches the next one's rows, or else its part of the next slice at an even pace.
    Ahead ahead{prefetch_for_one_use().level, kGemmRows * weight.stride * kSize, kBlock * kSize};
    if (sliced) {
      const Index next = columns.last < weight.cols ? columns.last : rows.size() * weight.stride;
      ahead = {Level::kL2, (next - columns.first) * kSize, ceil_div(kBlock * kSize, bands)};
    }
    in_chunks(panel.tokens, kBandTokens, [&](Range tokens) {
      for (Index first = rows.first; first < rows.last; first += kGemmRows) {
        gemm_tile<T>(weight, {first, smaller(first + kGemmRows, rows.last)}, columns,
                     *panel.x.interleaved, tokens, panel.out, ahead);
      }
      if (sliced) ahead.offset += steps * ahead.pace;
    });
  });
}

inline void multiply_float(const Panel& panel) {
  with_type(panel.weight.values.dtype, [&](auto element) {
    using T = decltype(element);
    if (panel.x.interleaved) return multiply_interleaved<T>(panel);
    multiply_packed(panel, Packed<T>{static_cast<Block<T>*>(panel.x.blocks), panel.x.stride},
                    [](const Index*) { return [](Index, Quad sums) { return sums; }; });
  });
}

}  // namespace
}  // namespace torch_pypto
