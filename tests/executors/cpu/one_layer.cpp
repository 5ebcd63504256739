// Runs a made-up prefill layer in each dtype on the portable kernels, and prints the results.
#include <cmath>
#include <cstdio>
#include <deque>
#include <type_traits>
#include <vector>

#include "layers/run.h"

using namespace torch_pypto;

template <class T>
constexpr Dtype kDtype = std::is_same_v<T, float>      ? Dtype::kFloat32
                         : std::is_same_v<T, BFloat16> ? Dtype::kBFloat16
                                                       : Dtype::kFloat16;

template <class T>
Matrix wave(Index rows, Index cols, float size) {
  static std::deque<std::vector<T>> kept;
  std::vector<T>& values = kept.emplace_back(rows * cols);
  for (Index i = 0; i < rows * cols; ++i) {
    store(&values[i], splat(size * std::sin(double(i) * i + kept.size())), 1);
  }
  return {values.data(), rows, cols, cols, kDtype<T>};
}

template <class T>
Weight weight(Index outputs, Index inputs) {
  return {Format::kFloat, outputs, inputs, wave<T>(outputs, inputs, 0.3f)};
}

template <class T>
void print_layer() {
  constexpr Index kTokens = 7, kHidden = 50, kHeads = 6, kHeadDim = 22, kInner = 77, kPage = 40;
  const Index slots[] = {33, 34, 35, 36, 37, 38, 39}, lengths[] = {34, 35, 36, 37, 38, 39, 40};
  const Index zeros[kTokens] = {};
  Call call{Kernel::kGqaLayer, {}, kDtype<T>, kTokens, kHeads, 2, kHeadDim, 1e-6f, 1e-6f, 0.2f};
  call.stages.qkv = call.stages.attention = call.stages.output = call.stages.mlp = true;
  for (Matrix* rows : {&call.hidden, &call.out}) *rows = wave<T>(kTokens, kHidden, 1);
  for (Norm* norm : {&call.attn_norm, &call.mlp_norm}) norm->weight = wave<T>(1, kHidden, 1);
  for (Matrix* table : {&call.cos, &call.sin}) *table = wave<float>(kTokens, kHeadDim, 1);
  for (Weight* p : {&call.k, &call.v}) *p = weight<T>(2 * kHeadDim, kHidden);
  for (Weight* p : {&call.gate, &call.up}) *p = weight<T>(kInner, kHidden);
  call.q = weight<T>(kHeads * kHeadDim, kHidden);
  call.o = weight<T>(kHidden, kHeads * kHeadDim);
  call.down = weight<T>(kHidden, kInner);
  for (Cache* cache : {&call.keys, &call.values}) {
    *cache = {wave<T>(kPage, 2 * kHeadDim, 1).data, 0, 2 * kHeadDim, kHeadDim, kHeadDim, kDtype<T>};
  }
  call.paging = {slots, lengths, zeros, zeros, 1, kPage, 0};
  const Call* calls[] = {&call};
  run(calls, 1, 2);
  for (Index i = 0; i < kTokens * kHidden; ++i) {
    std::printf("%.9g ", load(row<T>(call.out, 0) + i, 1)[0]);
  }
  std::printf("\n");
}

int main() {
  print_layer<float>();
  print_layer<BFloat16>();
  print_layer<Float16>();
}
