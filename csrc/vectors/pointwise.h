// Norms, RoPE and activations on one fp32 row, in place.
#pragma once

#include "vectors/rows.h"

namespace torch_pypto {
namespace {

NEVER_INLINE float inverse_rms(const float* x, Index width, float eps) {
  Vec squares{};
  for (Index at = 0; at < width; at += kLanes) {
    const Vec v = load(x + at, width - at);
    squares += v * v;
  }
  return 1.0f / __builtin_sqrtf(reduce(squares, kAdd) / width + eps);
}

inline void scale_row(float* x, Index width, float factor) {
  for (Index at = 0; at < width; ++at) x[at] *= factor;
}

// An absent norm changes nothing.
NEVER_INLINE float* rms_norm(float* x, const Norm& norm, float eps) {
  if (!norm) return x;
  const Index width = norm.weight.cols;
  const float scale = inverse_rms(x, width, eps), centre = norm.zero_centered;
  combine(x, elements(norm.weight, 0), width,
          [=](Vec v, Vec gain) { return v * scale * (gain + centre); });
  if (norm.bias) add(x, elements(norm.bias, 0), width);
  return x;
}

inline float* layer_norm(float* x, const Norm& norm, float eps) {
  const Index width = norm.weight.cols;
  Vec sum{};
  for (Index at = 0; at < width; at += kLanes) sum += load(x + at, width - at);
  const float mean = reduce(sum, kAdd) / width;
  for (Index at = 0; at < width; ++at) x[at] -= mean;
  return rms_norm(x, norm, eps);
}

// RoPE's tables at one token's position.
struct Angles {
  const float *cos, *sin;
  Index width;

  Angles(const Matrix& cosines, const Matrix& sines, Index token)
      : cos(row<float>(cosines, token)), sin(row<float>(sines, token)), width(cosines.cols) {}
};

// Rotates element i with element i + width / 2.
NEVER_INLINE void rotate_halves(float* x, Angles angles) {
  const auto [cos, sin, width] = angles;
  const Index half = width / 2;
  for (Index low = 0, high = half; low < half; low += kLanes, high += kLanes) {
    const Index count = half - low;
    const Vec a = load(x + low, count), b = load(x + high, count);
    store(x + low, a * load(cos + low, count) - b * load(sin + low, count), count);
    store(x + high, b * load(cos + high, count) + a * load(sin + high, count), count);
  }
}

// Rotates element 2i with element 2i + 1. A `direction` of -1 undoes that.
NEVER_INLINE void rotate_neighbours(float* __restrict x, Angles angles, float direction = 1) {
  const auto [cos, sin, width] = angles;
  for (Index i = 0; i < width; i += 2) {
    const float a = x[i], b = x[i + 1];
    x[i] = a * cos[i] - b * direction * sin[i];
    x[i + 1] = b * cos[i + 1] + a * direction * sin[i + 1];
  }
}

// Rotates neighbours among the last elements of a head.
inline void rotate_tail(float* head, Index width, Angles angles, float direction = 1) {
  rotate_neighbours(head + width - angles.width, angles, direction);
}

ALWAYS_INLINE Vec silu(Vec x) { return x / (1.0f + exponential(-x)); }

NEVER_INLINE float* swiglu(float* gate, const float* up, Index width, float limit) {
  fill(gate, width, [=](Index at, Index n) {
    Vec g = load(gate + at, n), u = load(up + at, n);
    g = g > limit ? splat(limit) : g;
    u = u > limit ? splat(limit) : u < -limit ? splat(-limit) : u;
    return silu(g) * u;
  });
  return gate;
}

inline float sigmoid(float x) { return 1 / (1 + __builtin_expf(-x)); }

NEVER_INLINE float* sigmoid(float* x, Index width) {
  fill(x, width, [=](Index at, Index n) { return 1.0f / (1.0f + exponential(-load(x + at, n))); });
  return x;
}

inline float softplus(float x) {
  constexpr float kLinearFrom = 20;  // as in PyTorch
  return x > kLinearFrom ? x : __builtin_log1pf(__builtin_expf(x));
}

NEVER_INLINE void softmax(float* x, Index width) {
  float peak = kMinusInfinity, total = 0;
  for (Index at = 0; at < width; ++at) peak = larger(x[at], peak);
  for (Index at = 0; at < width; ++at) total += x[at] = __builtin_expf(x[at] - peak);
  scale_row(x, width, 1 / total);
}

// What to subtract from scores before exponentiating them, where all may be -inf.
ALWAYS_INLINE Vec finite_peak(Vec peak) { return peak > kMinusInfinity ? peak : Vec{}; }

}  // namespace
}  // namespace torch_pypto
