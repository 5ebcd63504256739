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

struct Projection {
  Matrix weight;  // [out, in]
  Matrix bias;    // [1, out]
  Matrix scale;   // fp32 [out, 1]; present if the weight is int8

  explicit operator bool() const { return bool(weight); }
};

struct Norm {
  Matrix weight, bias;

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
  Projection q_down, q_up, kv_down, kv_up, o_down, o_up;
  Norm q_norm, kv_norm;
  Cache cache, rope_cache;
  Unchecked selected;
  Matrix sinks;
  bool deinterleave = false;
};

struct IndexerArguments {
  Projection q, k, head;
  Norm norm;
  Cache cache;
  Paging paging;
  Matrix mask;
  Unchecked positions;
  Index top_k = 0;
  float eps = 0;
};

struct PoolArguments {
  Projection kv, gate;
  Matrix offsets;
  Norm norm;
  Cache states, entries;
};

// A token's slot among the entries is that of the group which it closes, if it closes one.
struct CompressorArguments {
  PoolArguments pool, index_pool;
  Paging states, entries;
  Matrix cos, sin;
};

// One projection for each expert.
struct Stack {
  Projection first;
  Index weight_stride = 0;
  Index scale_stride = 0;
};

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

struct MixtureArguments {
  Projection router;
  Matrix choice_bias;
  const Index* chosen = nullptr;  // [tokens, top], checked
  Stack in, out;
  Index first = 0;
  Index held = 0;
  Index top = 0;
  Index groups = 1;
  Index top_groups = 1;
  Scoring scoring = Scoring::kSoftmax;
  bool normalize = false;
  float scale = 1;
};

struct HyperArguments {
  Matrix streams;  // [tokens, count * hidden]
  Index count = 0;
  Projection mix;
  Matrix base, scale;
  Norm norm;
  Index sinkhorn_steps = 0;
  float eps = 0;
};

// An op is the set of stages whose arguments are present.
struct Call {
  Dtype dtype = Dtype::kFloat32;
  Index tokens = 0;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_dim = 0;
  float eps = 0;
  float qk_eps = 0;
  float scale = 0;
  bool interleaved = false;

  Matrix hidden;
  Norm attn_norm, q_norm, k_norm, mlp_norm, final_norm;
  Projection q, k, v, o, gate, up, down, head;
  Matrix cos, sin;  // fp32 [tokens, rope_dim]
  Matrix mask;      // fp32 [tokens, context]
  Cache keys, values;
  Paging paging;

  // [tokens, heads * head_dim]. Each is an input, an output or scratch, depending on the op.
  Matrix query, attended;
  Matrix out;
  bool residual = true;
  float swiglu_limit = __builtin_inff();

  LatentArguments latent;
  IndexerArguments indexer;
  CompressorArguments compressor;
  MixtureArguments mixture;
  HyperArguments hyper;
};

// Scratch memory of the calling thread, aligned to a cache line and valid until its next call.
void* scratch_memory(Index bytes);

// Runs calls in order. There is one entry point for each instruction set.
using Kernels = void(const Call* const* calls, Index count, int threads);
Kernels run_portable, run_avx2, run_avx512, run_avx512_vnni, run_avx512_bf16;

}  // namespace torch_pypto
