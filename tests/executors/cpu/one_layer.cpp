// Runs a made-up prefill layer in each dtype, and a projection in each quantised format, and prints
// the results. Its first line names the kernels that the processor was found to run.
#include <cmath>
#include <cstdio>
#include <deque>
#include <type_traits>
#include <vector>

#include "binding/instruction_sets.h"
#include "vectors/vector.h"

using namespace torch_pypto;

// On x86 the portable kernels are the yardstick, and the only ones that are built.
InstructionSet kernels() {
#if defined(__x86_64__)
  return {"portable", run_portable};
#else
  return instruction_sets().front();
#endif
}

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
void run_and_print(const Call& call) {
  const Call* calls[] = {&call};
  kernels().run(calls, 1, 2);
  for (Index i = 0; i < call.out.rows * call.out.cols; ++i) {
    std::printf("%.9g ", load(row<T>(call.out, 0) + i, 1)[0]);
  }
  std::printf("\n");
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
  run_and_print<T>(call);
}

// A model in 16 bits multiplies four-bit codes as integers.
template <class T>
void print_projection(Format format, Index tokens) {
  constexpr Index kOutputs = 11, kInputs = 96, kGroups = 2;
  const Index width = kInputs / kFormatLayouts[int(format)].per_element;
  const bool has_zero = format == Format::kUint4 || format == Format::kUint8;
  std::vector<std::uint8_t> codes(kOutputs * width);
  for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = 37 * i;
  Call call{Kernel::kLinear, {}, kDtype<T>, tokens};
  call.hidden = wave<T>(tokens, kInputs, 1);
  call.out = wave<float>(tokens, kOutputs, 1);
  call.linear = {format, kOutputs, kInputs, {codes.data(), kOutputs, width, width, Dtype::kInt8}};
  call.linear.scale = format == Format::kInt8
                          ? wave<float>(kOutputs, 1, 1)
                          : wave<Float16>(kOutputs, kGroups * (1 + has_zero), 1);
  run_and_print<float>(call);
}

int main() {
  std::printf("%s\n", kernels().name.c_str());
  print_layer<float>();
  print_layer<BFloat16>();
  print_layer<Float16>();
  for (Format format :
       {Format::kInt8, Format::kFp8, Format::kFp4, Format::kInt4, Format::kUint4, Format::kUint8}) {
    for (Index tokens : {1, 2, 19}) {
      print_projection<float>(format, tokens);
      print_projection<Float16>(format, tokens);
    }
  }
}
