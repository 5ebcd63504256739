// The table of weight formats. No layer tells them apart.
#pragma once

#include "products/float.h"
#include "products/grouped.h"
#include "products/int8.h"

namespace torch_pypto {
namespace {

struct FormatTraits {
  Reading (*reading)(const Weight&, Dtype model, bool is_precise);
  void (*multiply)(const Panel&);
};

template <class Codes>
constexpr FormatTraits kGrouped{grouped_reading<Codes>, multiply_grouped<Codes>};

// In the order of `Format`.
constexpr FormatTraits kFormats[] = {
    {float_reading, multiply_float},
    {int8_reading, multiply_int8},
    kGrouped<Fp8>,
    kGrouped<Fp4>,
    kGrouped<Int4>,
    kGrouped<Uint4>,
    kGrouped<Uint8>,
};
static_assert(sizeof kFormats / sizeof *kFormats == sizeof kFormatLayouts / sizeof *kFormatLayouts);

inline const FormatTraits& traits(const Weight& weight) { return kFormats[int(weight.format)]; }

}  // namespace
}  // namespace torch_pypto
