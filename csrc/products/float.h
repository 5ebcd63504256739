// The product of weights in bf16, fp16 or fp32.
#pragma once

#include "products/panel.h"

namespace torch_pypto {
namespace {

template <class T>
void multiply_interleaved(const Panel& panel) {
  const Range rows = panel.rows_together();
  in_chunks(panel.tokens, kBandTokens, [&](Range tokens) {
    for (Index first = rows.first; first < rows.last; first += kGemmRows) {
      gemm_tile<T>(panel.weight.values, {first, smaller(first + kGemmRows, rows.last)},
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
