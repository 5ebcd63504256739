// RMSNorm, RoPE and SwiGLU on one row.
#pragma once

#include "tile.h"

namespace torch_pypto {
namespace {

// to[0, width) = value(start, count)
template <class T, class Value>
ALWAYS_INLINE void fill(T* to, Index width, Value value) {
  for (Index at = 0; at < width; at += kLanes) store(to + at, value(at, width - at), width - at);
}

// The normalised row, as a value for `fill`.
template <class T, class Source>
ALWAYS_INLINE auto rms_norm(const Source* x, const Norm& norm, float eps) {
  const Index width = norm.weight.cols;
  Vec squares{};
  for (Index at = 0; at < width; at += kLanes) {
    const Vec v = load(x + at, width - at);
    squares += v * v;
  }
  const float scale = 1.0f / __builtin_sqrtf(reduce(squares, kAdd) / width + eps);
  const T *gain = row<T>(norm.weight, 0), *bias = row<T>(norm.bias, 0);
  return [=](Index at, Index count) {
    const Vec normed = load(x + at, count) * scale * load(gain + at, count);
    return bias ? normed + load(bias + at, count) : normed;
  };
}

// Rotates element i with element i + width / 2, in place.
inline void rotate_halves(float* x, const float* cos, const float* sin, Index width) {
  const Index half = width / 2;
  for (Index low = 0, high = half; low < half; low += kLanes, high += kLanes) {
    const Index count = half - low;
    const Vec a = load(x + low, count), b = load(x + high, count);
    store(x + low, a * load(cos + low, count) - b * load(sin + low, count), count);
    store(x + high, b * load(cos + high, count) + a * load(sin + high, count), count);
  }
}

// Rotates element 2i with element 2i + 1, in place.
inline void rotate_neighbours(float* __restrict x, const float* cos, const float* sin,
                              Index width) {
  for (Index i = 0; i < width; i += 2) {
    const float a = x[i], b = x[i + 1];
    x[i] = a * cos[i] - b * sin[i];
    x[i + 1] = b * cos[i + 1] + a * sin[i + 1];
  }
}

ALWAYS_INLINE Vec swiglu(Vec gate, Vec up) { return gate / (1.0f + exponential(-gate)) * up; }

}  // namespace
}  // namespace torch_pypto
