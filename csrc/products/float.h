// The product of weights in bf16, fp16 or fp32.
#pragma once

#include "products/gemm.h"

namespace torch_pypto {
namespace {

constexpr Index kMostFewFloats = kLanes == 16 ? 8 : kBandTokens - 1;

inline Reading float_reading(const Weight& weight, Dtype, bool) {
  return {packing_of(weight.values.dtype), packing_of(weight.values.dtype), kMostFewFloats};
}

inline void multiply_float(const Panel& panel) {
  with_type(panel.weight.values.dtype, [&](auto element) {
    using T = decltype(element);
    if (!panel.x.interleaved) {
      multiply_packed(panel, panel.x.packed<T>(),
                      [](const Index*) { return [](Index, Quad sums) { return sums; }; });
    } else if constexpr (sizeof(Block<T>) == kBlock * sizeof(T)) {
      multiply_as_stored<T>(panel);
    } else {
      // One tile's tokens use each weight once, so a pass of its own to widen it would show.
      if constexpr (kOneTileTokens > kMostFewFloats) {
        if (panel.tokens <= kOneTileTokens && panel.weight.inputs % kBlock == 0) {
          return Gemm(panel, kGemm<float, T>, nullptr).run();
        }
      }
      Gemm(panel, kGemm<float>, convert_rows<T>).run();
    }
  });
}

}  // namespace
}  // namespace torch_pypto
