// The product of int8 weights, with a scale for each output, and activations quantised by the row.
#pragma once

#include "products/gemm.h"

namespace torch_pypto {
namespace {

template <>
struct Packed<Int8> {
  const Block<Int8>* blocks;
  Index stride;
  const Int8Header* headers;

  ALWAYS_INLINE Ints start(Index index) const { return headers[index].start; }
};

inline Reading int8_reading(const Weight&, Dtype, bool) {
  return {Packing::kInt8, Packing::kInt8, kBandTokens - 1};
}

// Turns the int32 sums that the product for many tokens leaves into results.
inline void scale_sums(const Panel& panel) {
  constexpr Index kRows = 256;
  const Range rows = panel.rows_together();
  for (Index first = rows.first; first < rows.last; first += kRows) {
    const Index count = smaller(kRows, rows.last - first);
    float scales[kRows] = {};
    for (Index r = 0; r < count; ++r) scales[r] = *row<float>(panel.weight.scale, first + r);
    for (Index token = 0; token < panel.tokens; ++token) {
      const std::uint32_t start = panel.x.headers[token].total_start;
      const float scale = panel.x.headers[token].scale;
      float* out = row<float>(panel.out, token) + first;
      fill(out, count, [&](Index at, Index n) {
        return as_floats(Bits(load(out + at, n)) + start) * scale * load(scales + at);
      });
    }
  }
}

inline void multiply_int8(const Panel& panel) {
  if (panel.x.interleaved) {
    multiply_as_stored<Int8>(panel, kRaisesWeights);
    return scale_sums(panel);
  }
  const Packed<Int8> x{reinterpret_cast<const Block<Int8>*>(panel.x.data),
                       panel.x.row_bytes / Index(sizeof(Block<Int8>)), panel.x.headers};
  const Matrix& scale = panel.weight.scale;
  multiply_packed(panel, x, [&scale, headers = x.headers](const Index* rows) {
    Quad scales{};
    for (int r = 0; r < kTileRows; ++r) scales[r] = *row<float>(scale, rows[r]);
    return [=](Index token, Quad sums) { return sums * headers[token].scale * scales; };
  });
}

}  // namespace
}  // namespace torch_pypto
