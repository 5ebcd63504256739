// One validated call, as the kernels see it: plain data, shared by every instruction set.
#pragma once

#include <cstdint>

namespace torch_pypto {

using Index = std::int64_t;

enum class Dtype { kFloat32, kBFloat16, kFloat16, kInt8, kInt32 };

// Rows of contiguous elements, `stride` elements apart. `data` is null for an absent argument.
struct Matrix {
  void* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;
  Dtype dtype = Dtype::kFloat32;

  explicit operator bool() const { return data != nullptr; }
};

// How a weight is stored. products/formats.h has a row for each.
enum class Format { kFloat, kInt8, kFp8, kFp4, kInt4, kUint4, kUint8 };

// As Python's `Format` has them.
struct FormatLayout {
  const char* name;
  Index per_element;  // inputs in an element of `values`
};
constexpr FormatLayout kFormatLayouts[] = {{"float", 1}, {"int8", 1},  {"fp8", 1},  {"fp4", 2},
                                           {"int4", 2},  {"uint4", 2}, {"uint8", 1}};

// LoRA: scale * b @ a is added to a weight. Each is in the model's dtype or fp32.
struct Adapter {
  Matrix a;  // [rank, inputs]
  Matrix b;  // [outputs, rank]
  float scale = 0;

  explicit operator bool() const { return bool(a); }
};

// A projection. Only the format's product knows what `values` and `scale` mean.
struct Weight {
  Format format = Format::kFloat;
  Index outputs = 0;
  Index inputs = 0;
  Matrix values;  // a row for each output
  Matrix scale;
  Matrix bias;                          // [1, outputs]
  const std::int32_t* order = nullptr;  // the input that each column multiplies; unchecked
  Adapter adapter;

  explicit operator bool() const { return bool(values); }
};

// A weight for each expert.
struct Stack {
  Weight first;
  Index values_stride = 0;
  Index scale_stride = 0;
  Index order_stride = 0;
};

struct Norm {
  Matrix weight, bias;
  bool zero_centered = false;  // it multiplies by one more than `weight`

  explicit operator bool() const { return bool(weight); }
};

// Indices that nothing has checked, to be tested where they are used.
struct Unchecked {
  const void* data = nullptr;
  Index cols = 0;
  Index row_stride = 0;
  Index col_stride = 0;
  bool is_int32 = true;

  explicit operator bool() const { return data != nullptr; }
};

// [page, token, kv_head, width] or [page, token, width], with any strides but the last.
struct Cache {
  void* data = nullptr;
  Index page_stride = 0;
  Index token_stride = 0;
  Index head_stride = 0;
  Index width = 0;
  Dtype dtype = Dtype::kFloat32;

  explicit operator bool() const { return data != nullptr; }
};

// Where the tokens of a call live. Every value has been checked against the cache's size.
struct Paging {
  const Index* slots = nullptr;      // [tokens]
  const Index* lengths = nullptr;    // [tokens]
  const Index* sequences = nullptr;  // [tokens], each token's row of the block table
  const Index* table = nullptr;      // [sequences, table_width]
  Index table_width = 0;             // the pages of the greatest length
  Index page_size = 0;
  Index window = 0;  // 0 for none
};

// The attention of DeepSeek, whose heads share one cached row for each position.
struct LatentArguments {
  Weight q_down, q_up, kv_down, o_up;
  Weight kv_up, o_down;  // cut into groups of rows, and so always kFloat
  Norm q_norm, kv_norm;
  Cache cache, rope_cache;
  Unchecked selected;
  Matrix sinks;
  bool deinterleave = false;
};

struct IndexerArguments {
  Weight q, k, head;
  Norm norm;
  Cache cache;
  Paging paging;
  Matrix mask;
  Unchecked positions;
  Index top_k = 0;
  float eps = 0;
  bool deinterleave = false;
};

struct CompressorArguments {
  Weight kv, gate;
  Matrix offsets;
  Norm norm;
  Cache states, entries;
};

// A token's slot among the entries is that of the group which it closes, if it closes one.
struct CompressedArguments {
  CompressorArguments compressor, index_compressor;
  Paging states, entries;
  Matrix cos, sin;
};

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

struct MoeArguments {
  Weight router, shared_gate;
  Matrix choice_bias;
  const Index* chosen = nullptr;  // [tokens, top], checked
  Stack in, out;
  Index first = 0;
  Index held = 0;
  Index top = 0;
  Index groups = 1;
  Index top_groups = 1;
  Index ranked_by = 2;
  Scoring scoring = Scoring::kSoftmax;
  bool normalize = false;
  float scale = 1;
};

struct HyperArguments {
  Matrix streams;  // [tokens, count * hidden]
  Index count = 0;
  Weight mix;
  Matrix base, scale;
  Norm norm;
  Index sinkhorn_steps = 0;
  float eps = 0;
};

// Where the sequences of a call keep their recurrent states. Every value has been checked, and a
// slot that one sequence writes is neither read nor written by another. -1 is no slot.
struct StateSlots {
  const Index* sequences = nullptr;  // [tokens]
  const Index* starts = nullptr;     // [sequences + 1]
  const Index* from = nullptr;       // [sequences]
  const Index* to = nullptr;         // [sequences, kept], counting back from the last token
  Index kept = 0;
};

// The call's `heads` and `head_dim` are those of the values, and `kv_heads` counts the key heads.
struct DeltaArguments {
  Weight qkv, z, b, a;
  Matrix token_mask;  // fp32 [1, tokens]
  Matrix projected;   // for an op that lacks the stage which would make it
  Matrix conv_kernel, a_log, dt_bias;
  Norm norm;
  Cache conv, recurrent;  // a page is a slot
  StateSlots slots;
  Index key_dim = 0;
  bool packed = false;
};

// layers/run.h has a case for each.
enum class Kernel {
  kLinear,
  kGqaLayer,
  kMlaLayer,
  kHyperAttention,
  kHyperMoe,
  kHyperBlock,
  kHyperWrite,
  kHyperHead,
  kDeltaLayer,
};

// The parts of a decoder layer that an op runs.
struct Stages {
  bool qkv = false;  // the projections, RoPE and the writes to the cache
  bool indexer = false;
  bool attention = false;  // or the delta rule
  bool output = false;     // the projection after attention
  bool mlp = false;        // beside experts, the shared one
  bool experts = false;
};

// An op is a kernel and some of its stages. binding/families/ says which.
struct Call {
  Kernel kernel = Kernel::kLinear;
  Stages stages;
  Dtype dtype = Dtype::kFloat32;
  Index tokens = 0;
  Index heads = 0;
  Index kv_heads = 1;
  Index head_dim = 0;
  float eps = 0;
  float qk_eps = 0;
  float scale = 0;
  bool rope_interleaved = false;
  bool q_gated = false;

  Matrix hidden;
  Norm attn_norm, q_norm, k_norm, mlp_norm, final_norm;
  Weight q, k, v, o, gate, up, down, linear;
  Matrix cos, sin;  // fp32 [tokens, rope_dim]
  Matrix mask;      // fp32 [tokens, context]
  Cache keys, values;
  Paging paging;

  // [tokens, heads * head_dim], for an op that lacks the stage which would make them.
  Matrix query, attended;
  Matrix out;
  bool residual = true;
  float swiglu_limit = __builtin_inff();

  LatentArguments latent;
  IndexerArguments indexer;
  CompressedArguments compressed;
  MoeArguments moe;
  HyperArguments hyper;
  DeltaArguments delta;
};

// Scratch memory of the calling thread, aligned to a cache line and valid until its next call.
void* scratch_memory(Index bytes);

// Runs calls in order. There is one entry point for each instruction set.
using Kernels = void(const Call* const* calls, Index count, int threads);
Kernels run_portable, run_avx2, run_avx512, run_avx512_vnni, run_avx512_bf16, run_neon_dot;

}  // namespace torch_pypto
