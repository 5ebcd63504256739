// One validated call, as the kernels see it: plain data, shared by every instruction set.
#pragma once

#include <cstdint>

namespace torch_pypto {

using Index = std::int64_t;

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

// Rows of contiguous elements, `stride` elements apart. `data` is null for an absent argument.
struct Matrix {
  void* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;

  explicit operator bool() const { return data != nullptr; }
};

struct Projection {
  Matrix weight;  // [out, in]
  Matrix bias;    // [1, out]
  Matrix scale;   // fp32 [out, 1]; present if the weight is int8
};

struct Norm {
  Matrix weight, bias;

  explicit operator bool() const { return bool(weight); }
};

// [page, token, kv_head, head_dim], with any strides on the first three axes.
struct Cache {
  void* data = nullptr;
  Index page_stride = 0;
  Index token_stride = 0;
  Index head_stride = 0;
};

// Where the tokens of a call live. Every value has been checked against the cache's size.
struct Paging {
  const Index* slots = nullptr;      // [tokens]
  const Index* lengths = nullptr;    // [tokens]
  const Index* sequences = nullptr;  // [tokens], each token's row of the block table
  const Index* table = nullptr;      // [sequences, table_width]
  Index table_width = 0;
  Index page_size = 0;
  Index window = 0;  // 0 for none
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
  Matrix cos, sin;  // fp32 [tokens, head_dim]
  Matrix mask;      // fp32 [tokens, context]
  Cache keys, values;
  Paging paging;

  // [tokens, heads * head_dim]. Each is an input, an output or scratch, depending on the op.
  Matrix query, attended;
  Matrix out;
  bool out_is_fp32 = false;
};

// Scratch memory of the calling thread, aligned to a cache line and valid until its next call.
void* scratch_memory(Index bytes);

// One entry point for each instruction set.
void run_portable(const Call& call, int threads);
void run_avx2(const Call& call, int threads);
void run_avx512(const Call& call, int threads);
void run_avx512_vnni(const Call& call, int threads);
void run_avx512_bf16(const Call& call, int threads);

}  // namespace torch_pypto
