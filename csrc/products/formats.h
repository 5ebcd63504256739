// The table of weight formats. No layer tells them apart.
#pragma once

#include "products/float.h"
#include "products/grouped.h"
#include "products/int8.h"

namespace torch_pypto {
namespace {

struct FormatTraits {
  Dtype (*input_dtype)(const Weight&, Dtype model);  // in which the product reads activations
  bool has_gemm;                                     // whether it can read them interleaved
  void (*multiply)(const Panel&);
};

template <class Codes>
constexpr FormatTraits kGrouped{[](const Weight&, Dtype) { return Dtype::kFloat32; }, false,
                                multiply_grouped<Codes>};

// In the order of `Format`.
constexpr FormatTraits kFormats[] = {
    {[](const Weight& weight, Dtype) { return weight.values.dtype; }, true, multiply_float},
    {[](const Weight&, Dtype) { return Dtype::kInt8; }, false, multiply_int8},
    kGrouped<Fp8>,
    kGrouped<Fp4>,
    kGrouped<Integers<4, false>>,
    kGrouped<Integers<4, true>>,
    kGrouped<Integers<8, true>>,
};
static_assert(sizeof kFormats / sizeof *kFormats == sizeof kFormatLayouts / sizeof *kFormatLayouts);

inline const FormatTraits& traits(const Weight& weight) { return kFormats[int(weight.format)]; }

}  // namespace
}  // namespace torch_pypto
