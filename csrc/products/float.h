// The product of weights in bf16, fp16 or fp32.
#pragma once

#include "products/panel.h"

namespace torch_pypto {
namespace {

template <class T>
void multiply_interleaved(const Panel& panel) {
  const Index start = panel.rows.first + panel.steps.first * kTileRows;
  const Index end = smaller(start + panel.steps.size() * kTileRows, panel.rows.last);
  in_chunks(panel.tokens, kBandTokens, [&](Range tokens) {
    for (Index first = start; first < end; first += kGemmRows) {
      gemm_tile<T>(panel.weight.values, {first, smaller(first + kGemmRows, end)},
                   *panel.x.interleaved, tokens, panel.out);
    }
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
