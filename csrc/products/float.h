// The product of weights in bf16, fp16 or fp32.
#pragma once

#include "products/gemm.h"

namespace torch_pypto {
namespace {

inline Reading float_reading(const Weight& weight, Dtype, bool) {
  constexpr Index kMostFew = kLanes == 16 ? 8 : kBandTokens - 1;
  return {packing_of(weight.values.dtype), packing_of(weight.values.dtype), kMostFew};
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
      Gemm(panel, kGemm<float>, convert_rows<T>).run();
    }
  });
}

}  // namespace
}  // namespace torch_pypto
