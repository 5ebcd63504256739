// From an op's positional arguments to a Call. Shapes and dtypes were checked in Python, once for
// the signature.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <string>
#include <vector>

#include "call.h"
#include "paging.h"
#include "tensor.h"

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
  X(eps) X(qk_eps) X(scale) X(window) X(interleaved)
// clang-format on

// Knows where each argument stands in one op's schema.
class ArgumentReader {
 public:
  // `defaults` holds a value for every name: the dispatcher leaves trailing defaults out.
  ArgumentReader(const TensorReader& tensors, const std::vector<std::string>& names,
                 pybind11::tuple defaults);

  CheckedPaging paging(const pybind11::tuple& args) const;
  Call call(const pybind11::tuple& args, pybind11::handle out) const;

 private:
  enum Name {
#define X(name) name,
    TORCH_PYPTO_ARGUMENTS(X)
#undef X
        kNames
  };

  pybind11::handle get(const pybind11::tuple& args, Name name) const;
  Tensor tensor(const pybind11::tuple& args, Name name) const;

  template <class T>
  T scalar(const pybind11::tuple& args, Name name, T otherwise) const {
    const pybind11::handle value = get(args, name);
    return value.is_none() ? otherwise : value.cast<T>();
  }

  TensorReader tensors_;
  pybind11::tuple defaults_;
  std::array<std::size_t, kNames> positions_;
};

}  // namespace torch_pypto
