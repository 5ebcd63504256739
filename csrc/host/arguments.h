// From an op's positional arguments to a Call. Shapes and dtypes were checked in Python, once for
// the signature.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <string>
#include <vector>

#include "call.h"
#include "indices.h"
#include "values.h"

namespace torch_pypto {

// clang-format off
#define TORCH_PYPTO_ARGUMENTS(X)                                                                  \
  X(hidden) X(query) X(attended) X(cos) X(sin) X(mask)                                            \
  X(attn_norm) X(q_norm) X(k_norm) X(mlp_norm) X(final_norm)                                      \
  X(q_weight) X(k_weight) X(v_weight) X(o_weight) X(gate_weight) X(up_weight) X(down_weight)      \
  X(q_bias) X(k_bias) X(v_bias) X(o_bias) X(gate_bias) X(up_bias) X(down_bias)                    \
  X(head_weight) X(head_bias) X(linear_weight) X(linear_bias)                                     \
  X(q_weight_scale) X(k_weight_scale) X(v_weight_scale) X(o_weight_scale) X(gate_weight_scale)    \
  X(up_weight_scale) X(down_weight_scale) X(head_weight_scale) X(linear_weight_scale)             \
  X(attn_norm_bias) X(mlp_norm_bias) X(final_norm_bias)                                           \
  X(key_cache) X(value_cache) X(slots) X(block_table) X(lengths) X(query_starts)                  \
  X(eps) X(qk_eps) X(scale) X(window) X(interleaved) X(residual)                                  \
  X(q_down_weight) X(q_down_weight_scale) X(q_down_bias) X(q_down_norm) X(q_up_weight)            \
  X(q_up_weight_scale) X(kv_down_weight) X(kv_down_weight_scale) X(kv_down_bias) X(kv_norm)       \
  X(kv_up_weight) X(latent_cache) X(rope_cache) X(selected) X(heads) X(deinterleave)              \
  X(index_q_weight) X(index_q_weight_scale) X(index_k_weight) X(index_k_weight_scale)             \
  X(index_norm) X(index_norm_bias) X(index_head_weight) X(index_cache) X(index_slots)             \
  X(index_lengths) X(index_mask) X(index_positions) X(top_k) X(index_eps)                         \
  X(router_weight) X(choice_bias) X(chosen) X(experts_in_weight) X(experts_out_weight)            \
  X(experts_in_weight_scale) X(experts_out_weight_scale) X(top_experts) X(scoring) X(normalize)   \
  X(routed_scale) X(groups) X(top_groups) X(first_expert) X(swiglu_limit)                         \
  X(streams) X(mix_weight) X(mix_base) X(mix_scale) X(block_norm) X(mix_eps) X(sinkhorn_steps)    \
  X(sinks) X(o_down_weight) X(o_up_weight) X(counts) X(entry_cos) X(entry_sin) X(entry_table)     \
  X(state_table) X(state_lengths) X(pool_kv_weight) X(pool_gate_weight) X(pool_offsets)           \
  X(pool_norm) X(state_cache) X(entry_cache) X(index_pool_kv_weight) X(index_pool_gate_weight)    \
  X(index_pool_offsets) X(index_pool_norm) X(index_state_cache) X(index_entry_cache)
// clang-format on

// Knows where each argument stands in one op's schema.
class ArgumentReader {
 public:
  // `defaults` holds a value for every name: the dispatcher leaves trailing defaults out.
  ArgumentReader(const TensorReader& tensors, const std::vector<std::string>& names,
                 pybind11::tuple defaults);

  CheckedIndices indices(const Values& values) const;
  Call call(const Values& values, pybind11::handle out) const;

 private:
  enum Name {
#define X(name) name,
    TORCH_PYPTO_ARGUMENTS(X)
#undef X
        kNames,
    kAbsent = kNames
  };

  class ByName;

  TensorReader tensors_;
  pybind11::tuple defaults_;
  std::array<std::size_t, kNames + 1> positions_;
};

}  // namespace torch_pypto
