#include "arguments.h"

#include <algorithm>
#include <cmath>

namespace py = pybind11;

namespace torch_pypto {
namespace {

// All axes after the first, as one; a vector is one row.
Matrix as_matrix(const Tensor& tensor) {
  if (!tensor) return {};
  if (tensor.rank == 1) return {tensor.start(), 1, tensor.shape[0], 0};
  const Index cols = tensor.shape[1] * (tensor.rank == 3 ? tensor.shape[2] : 1);
  return {tensor.start(), tensor.shape[0], cols, tensor.strides[0]};
}

Cache as_cache(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.start(), tensor.strides[0], tensor.strides[1], tensor.strides[2]};
}

}  // namespace

ArgumentReader::ArgumentReader(const TensorReader& tensors, const std::vector<std::string>& names,
                               py::tuple defaults)
    : tensors_(tensors), defaults_(std::move(defaults)) {
#define X(name) positions_[name] = std::find(names.begin(), names.end(), #name) - names.begin();
  TORCH_PYPTO_ARGUMENTS(X)
#undef X
}

py::handle ArgumentReader::get(const py::tuple& args, Name name) const {
  const std::size_t position = positions_[name];
  if (position >= defaults_.size()) return Py_None;
  return PyTuple_GET_ITEM((position < args.size() ? args : defaults_).ptr(), position);
}

Tensor ArgumentReader::tensor(const py::tuple& args, Name name) const {
  const py::handle value = get(args, name);
  return value.is_none() ? Tensor{} : tensors_(value);
}

CheckedPaging ArgumentReader::paging(const py::tuple& args) const {
  return CheckedPaging({tensor(args, key_cache), tensor(args, slots), tensor(args, block_table),
                        tensor(args, lengths), tensor(args, query_starts), tensor(args, mask),
                        scalar<Index>(args, window, 0)});
}

Call ArgumentReader::call(const py::tuple& args, py::handle out) const {
  const auto matrix = [&](Name name) { return as_matrix(tensor(args, name)); };
  const Tensor first = tensors_(PyTuple_GET_ITEM(args.ptr(), 0)), keys = tensor(args, key_cache);
  Call call;
  call.dtype = first.code == Tensor::kBFloat ? Dtype::kBFloat16
               : first.bits == 16            ? Dtype::kFloat16
                                             : Dtype::kFloat32;
  call.tokens = first.shape[0];
  call.hidden = matrix(hidden);
  call.attn_norm = {matrix(attn_norm), matrix(attn_norm_bias)};
  call.q_norm.weight = matrix(q_norm);
  call.k_norm.weight = matrix(k_norm);
  call.mlp_norm = {matrix(mlp_norm), matrix(mlp_norm_bias)};
  call.final_norm = {matrix(final_norm), matrix(final_norm_bias)};
  call.q = {matrix(q_weight), matrix(q_bias), matrix(q_weight_scale)};
  call.k = {matrix(k_weight), matrix(k_bias), matrix(k_weight_scale)};
  call.v = {matrix(v_weight), matrix(v_bias), matrix(v_weight_scale)};
  call.o = {matrix(o_weight), matrix(o_bias), matrix(o_weight_scale)};
  call.gate = {matrix(gate_weight), matrix(gate_bias), matrix(gate_weight_scale)};
  call.up = {matrix(up_weight), matrix(up_bias), matrix(up_weight_scale)};
  call.down = {matrix(down_weight), matrix(down_bias), matrix(down_weight_scale)};
  call.head = {matrix(head_weight), matrix(head_bias), matrix(head_weight_scale)};
  call.out_is_fp32 = bool(call.head.weight);
  // A projection on its own is a head without a norm.
  if (const Matrix weight = matrix(linear_weight)) {
    call.head = {weight, matrix(linear_bias), matrix(linear_weight_scale)};
  }
  call.cos = matrix(cos);
  call.sin = matrix(sin);
  call.mask = matrix(mask);
  call.keys = as_cache(keys);
  call.values = as_cache(tensor(args, value_cache));
  call.query = matrix(query);
  call.attended = matrix(attended);

  const bool ends_the_layer = call.o.weight || call.head.weight;
  (ends_the_layer  ? call.out
   : call.q.weight ? call.query
                   : call.attended) = as_matrix(tensors_(out));

  call.kv_heads = keys ? keys.shape[2] : 1;
  call.head_dim = keys ? keys.shape[3] : 1;
  call.heads = (call.q.weight ? call.q.weight.rows : call.query.cols) / call.head_dim;
  call.eps = scalar(args, eps, 0.0f);
  call.qk_eps = scalar(args, qk_eps, call.eps);
  call.scale = scalar<float>(args, scale, 1 / std::sqrt(double(call.head_dim)));
  call.interleaved = scalar(args, interleaved, false);
  return call;
}

}  // namespace torch_pypto
