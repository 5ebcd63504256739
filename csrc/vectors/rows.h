// Moving rows between a tensor's dtype and fp32. Stages work on fp32 rows through these, so that
// they are compiled once and not for each dtype.
#pragma once

#include "vectors/prefetch.h"

namespace torch_pypto {
namespace {

// An address in a tensor.
struct Elements {
  void* data;
  Dtype dtype;

  Elements operator+(Index count) const {
    return {static_cast<char*>(data) + count * size_of(dtype), dtype};
  }
};

inline Elements elements(const Matrix& matrix, Index index) {
  return Elements{matrix.data, matrix.dtype} + index * matrix.stride;
}

inline Elements floats(float* x) { return {x, Dtype::kFloat32}; }

inline void prefetch_row(Elements from, Index width) {
  prefetch(std::uintptr_t(from.data), width * size_of(from.dtype));
}

inline Matrix from_row(Matrix matrix, Index first) {
  if (matrix) matrix.data = elements(matrix, first).data, matrix.rows -= first;
  return matrix;
}

// to[0, width) = value(start, count)
template <class T, class Value>
ALWAYS_INLINE void fill(T* to, Index width, Value value) {
  Index at = 0;
  for (; at + kLanes <= width; at += kLanes) store(to + at, value(at, kLanes));
  if (at < width) store(to + at, value(at, width - at), width - at);
}

// x = join(x, other), for each element.
template <class Join>
ALWAYS_INLINE void combine(float* x, Elements other, Index width, Join join) {
  with_type(other.dtype, [=](auto element) {
    const auto* from = static_cast<const decltype(element)*>(other.data);
    fill(x, width, [=](Index at, Index n) { return join(load(x + at, n), load(from + at, n)); });
  });
}

NEVER_INLINE float* load_row(float* to, Elements from, Index width) {
  combine(to, from, width, [](Vec, Vec other) { return other; });
  return to;
}

NEVER_INLINE void store_row(Elements to, const float* x, Index width) {
  with_type(to.dtype, [=](auto element) {
    fill(static_cast<decltype(element)*>(to.data), width,
         [=](Index at, Index n) { return load(x + at, n); });
  });
}

// To the values that `dtype` can hold.
NEVER_INLINE void round_row(float* x, Index width, Dtype dtype) {
  with_type(dtype, [=](auto element) {
    fill(x, width, [=](Index at, Index n) {
      decltype(element) rounded[kLanes];
      store(rounded, load(x + at, n));
      return load(rounded);
    });
  });
}

// x += factor * other
NEVER_INLINE void add(float* x, Elements other, Index width, float factor = 1) {
  combine(x, other, width, [=](Vec a, Vec b) { return a + factor * b; });
}

inline float* set(float* x, Index width, float value) {
  for (Index at = 0; at < width; ++at) x[at] = value;
  return x;
}

inline float element_of(Elements at) {
  float value = 0;
  return *load_row(&value, at, 1);
}

}  // namespace
}  // namespace torch_pypto
