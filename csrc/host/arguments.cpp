#include "arguments.h"

#include <algorithm>
#include <cmath>

namespace py = pybind11;

namespace torch_pypto {
namespace {

Dtype dtype_of(const Tensor& tensor) {
  if (tensor.code == Tensor::kInt) return tensor.bits == 8 ? Dtype::kInt8 : Dtype::kInt32;
  if (tensor.code == Tensor::kBFloat) return Dtype::kBFloat16;
  return tensor.bits == 16 ? Dtype::kFloat16 : Dtype::kFloat32;
}

// All axes after the first, as one; a vector is one row.
Matrix as_matrix(const Tensor& tensor) {
  if (!tensor) return {};
  if (tensor.rank == 1) return {tensor.start(), 1, tensor.shape[0], 0, dtype_of(tensor)};
  const Index cols = tensor.shape[1] * (tensor.rank == 3 ? tensor.shape[2] : 1);
  return {tensor.start(), tensor.shape[0], cols, tensor.strides[0], dtype_of(tensor)};
}

Matrix first_of(const Tensor& stack) {
  if (!stack) return {};
  return {stack.start(), stack.shape[1], stack.shape[2], stack.strides[1], dtype_of(stack)};
}

}  // namespace

ArgumentReader::ArgumentReader(const TensorReader& tensors, const std::vector<std::string>& names,
                               py::tuple defaults)
    : tensors_(tensors), defaults_(std::move(defaults)) {
#define X(name) positions_[name] = std::find(names.begin(), names.end(), #name) - names.begin();
  TORCH_PYPTO_ARGUMENTS(X)
#undef X
  positions_[kAbsent] = names.size();
}

// The arguments of one call, by name.
class ArgumentReader::ByName {
 public:
  ByName(const ArgumentReader& reader, const Values& values) : reader_(reader), values_(values) {}

  bool has(Name name) const { return !get(name).is_none(); }
  Tensor tensor(Name name) const { return values_.tensor(reader_.positions_[name]); }
  Matrix matrix(Name name) const { return as_matrix(tensor(name)); }

  template <class T>
  T scalar(Name name, T otherwise = {}) const {
    return has(name) ? get(name).cast<T>() : otherwise;
  }

  Norm norm(Name weight, Name bias = kAbsent) const { return {matrix(weight), matrix(bias)}; }

  Projection projection(Name weight, Name scale = kAbsent, Name bias = kAbsent) const {
    return {matrix(weight), matrix(bias), matrix(scale)};
  }

  Stack stack(Name weight, Name scale) const {
    const Tensor weights = tensor(weight), scales = tensor(scale);
    return {{first_of(weights), {}, first_of(scales)},
            weights.strides[0],
            scales ? scales.strides[0] : 0};
  }

  Cache cache(Name name) const {
    const Tensor t = tensor(name);
    if (!t) return {};
    return {t.start(), t.strides[0], t.strides[1], t.strides[2], t.shape[t.rank - 1], dtype_of(t)};
  }

  Unchecked unchecked(Name name) const {
    const Tensor t = tensor(name);
    if (!t) return {};
    return {t.start(), t.shape[1], t.strides[0], t.strides[1], t.bits == 32};
  }

  Named named(Name name) const {
#define X(name) #name,
    static constexpr const char* kSpellings[] = {TORCH_PYPTO_ARGUMENTS(X)};
#undef X
    return {tensor(name), kSpellings[name]};
  }

  void read_dense(Call& call) const {
    call.hidden = matrix(hidden);
    call.attn_norm = norm(attn_norm, attn_norm_bias);
    call.q_norm = norm(q_norm);
    call.k_norm = norm(k_norm);
    call.mlp_norm = norm(mlp_norm, mlp_norm_bias);
    call.final_norm = norm(final_norm, final_norm_bias);
    call.q = projection(q_weight, q_weight_scale, q_bias);
    call.k = projection(k_weight, k_weight_scale, k_bias);
    call.v = projection(v_weight, v_weight_scale, v_bias);
    call.o = projection(o_weight, o_weight_scale, o_bias);
    call.gate = projection(gate_weight, gate_weight_scale, gate_bias);
    call.up = projection(up_weight, up_weight_scale, up_bias);
    call.down = projection(down_weight, down_weight_scale, down_bias);
    // A projection on its own is a head without a norm.
    call.head = has(linear_weight) ? projection(linear_weight, linear_weight_scale, linear_bias)
                                   : projection(head_weight, head_weight_scale, head_bias);
    call.cos = matrix(cos);
    call.sin = matrix(sin);
    call.mask = matrix(mask);
    call.keys = cache(key_cache);
    call.values = cache(value_cache);
    call.query = matrix(query);
    call.attended = matrix(attended);
    call.eps = scalar<float>(eps);
    call.qk_eps = scalar(qk_eps, call.eps);
    call.interleaved = scalar<bool>(interleaved);
    call.residual = scalar(residual, true);
    call.swiglu_limit = scalar(swiglu_limit, call.swiglu_limit);
  }

  void read_heads(Call& call) const {
    const Tensor keys = tensor(key_cache), queries = tensor(query);
    const Index width = call.query.cols + call.q.weight.rows + call.latent.q_up.weight.rows;
    call.kv_heads = keys ? keys.shape[2] : 1;
    call.head_dim = keys         ? keys.shape[3]
                    : queries    ? queries.shape[2]
                    : has(heads) ? width / scalar<Index>(heads)
                    : has(sinks) ? call.latent.cache.width
                                 : 1;
    call.heads = width / call.head_dim;
    call.scale = scalar<float>(scale, 1 / std::sqrt(double(call.head_dim)));
  }

  void read(LatentArguments& latent) const {
    latent.q_down = projection(q_down_weight, q_down_weight_scale, q_down_bias);
    latent.q_up = projection(q_up_weight, q_up_weight_scale);
    latent.kv_down = projection(kv_down_weight, kv_down_weight_scale, kv_down_bias);
    latent.kv_up = projection(kv_up_weight);
    latent.o_down = projection(o_down_weight);
    latent.o_up = projection(o_up_weight);
    latent.q_norm = norm(q_down_norm);
    latent.kv_norm = norm(kv_norm);
    latent.cache = cache(latent_cache);
    latent.rope_cache = cache(rope_cache);
    latent.selected = unchecked(selected);
    latent.sinks = matrix(sinks);
    latent.deinterleave = scalar<bool>(deinterleave);
  }

  void read(IndexerArguments& indexer) const {
    indexer.q = projection(index_q_weight, index_q_weight_scale);
    indexer.k = projection(index_k_weight, index_k_weight_scale);
    indexer.head = projection(index_head_weight);
    indexer.norm = norm(index_norm, index_norm_bias);
    indexer.cache = cache(index_cache);
    indexer.mask = matrix(index_mask);
    indexer.positions = unchecked(index_positions);
    indexer.top_k = scalar<Index>(top_k);
    indexer.eps = scalar<float>(index_eps);
  }

  void read(CompressorArguments& compressor) const {
    compressor.pool = {projection(pool_kv_weight), projection(pool_gate_weight),
                       matrix(pool_offsets),       norm(pool_norm),
                       cache(state_cache),         cache(entry_cache)};
    compressor.index_pool = {projection(index_pool_kv_weight), projection(index_pool_gate_weight),
                             matrix(index_pool_offsets),       norm(index_pool_norm),
                             cache(index_state_cache),         cache(index_entry_cache)};
    compressor.cos = matrix(entry_cos);
    compressor.sin = matrix(entry_sin);
  }

  void read(MixtureArguments& mixture) const {
    const auto name = scalar<std::string_view>(scoring);
    mixture.router = projection(router_weight);
    mixture.choice_bias = matrix(choice_bias);
    mixture.in = stack(experts_in_weight, experts_in_weight_scale);
    mixture.out = stack(experts_out_weight, experts_out_weight_scale);
    mixture.first = scalar<Index>(first_expert);
    mixture.held = tensor(experts_in_weight).shape[0];
    mixture.top = scalar<Index>(top_experts);
    mixture.groups = scalar<Index>(groups);
    mixture.top_groups = scalar<Index>(top_groups);
    mixture.scoring = name == "softmax"   ? Scoring::kSoftmax
                      : name == "sigmoid" ? Scoring::kSigmoid
                                          : Scoring::kSqrtSoftplus;
    mixture.normalize = scalar<bool>(normalize);
    mixture.scale = scalar<float>(routed_scale);
  }

  void read(HyperArguments& hyper) const {
    hyper.streams = matrix(streams);
    hyper.count = tensor(streams).shape[1];
    hyper.mix = projection(mix_weight);
    hyper.base = matrix(mix_base);
    hyper.scale = matrix(mix_scale);
    hyper.norm = norm(block_norm);
    hyper.sinkhorn_steps = scalar<Index>(sinkhorn_steps);
    hyper.eps = scalar<float>(mix_eps);
  }

  // The most positions that one entry pools.
  Index pooled_positions() const {
    const auto groups = [&](Name offsets, Name norm) {
      return has(offsets) ? matrix(offsets).cols / matrix(norm).cols : 0;
    };
    return matrix(pool_offsets).rows *
           std::max(groups(pool_offsets, pool_norm), groups(index_pool_offsets, index_pool_norm));
  }

 private:
  py::handle get(Name name) const {
    const std::size_t position = reader_.positions_[name];
    if (position < values_.size()) return values_.object(position);
    if (position >= reader_.defaults_.size()) return Py_None;
    return PyTuple_GET_ITEM(reader_.defaults_.ptr(), position);
  }

  const ArgumentReader& reader_;
  const Values& values_;
};

CheckedIndices ArgumentReader::indices(const Values& values) const {
  const ByName given(*this, values);
  const auto either = [&](Name first, Name second) { return given.has(first) ? first : second; };
  const auto pages = [&](Name cache, Name table) {
    return CheckedPaging(given.tensor(cache), given.named(table), given.tensor(query_starts),
                         values.tensor(0).shape[0]);
  };
  CheckedIndices checked;
  if (const Name cache = either(key_cache, latent_cache); given.has(cache)) {
    checked.paging = pages(cache, block_table);
    checked.paging.read_slots(given.named(slots));
    checked.paging.read_lengths(given.named(lengths), given.scalar<Index>(window),
                                {given.named(mask)});
  }
  if (given.has(index_cache)) {
    checked.index = pages(index_cache, block_table);
    checked.index.read_slots(given.named(either(index_slots, slots)));
    checked.index.read_lengths(given.named(either(index_lengths, lengths)), 0,
                               {given.named(index_mask), given.named(index_positions)});
  }
  if (given.has(counts)) {
    const Index rate = given.matrix(pool_offsets).rows;
    checked.entries = pages(entry_cache, entry_table);
    checked.entries.read_entries(given.named(counts), rate);
    checked.states = pages(state_cache, state_table);
    checked.states.read_states(given.named(state_lengths), given.named(counts), rate,
                               given.pooled_positions());
  }
  if (given.has(chosen)) checked.read_chosen(given.named(chosen), given.matrix(router_weight).rows);
  return checked;
}

Call ArgumentReader::call(const Values& values, py::handle out) const {
  const ByName given(*this, values);
  const Tensor first = values.tensor(0);
  Call call;
  call.dtype = dtype_of(first);
  call.tokens = first.shape[0];
  given.read_dense(call);
  if (given.has(latent_cache) || given.has(index_cache)) given.read(call.latent);
  if (given.has(index_q_weight)) given.read(call.indexer);
  if (given.has(counts)) given.read(call.compressor);
  if (given.has(router_weight)) given.read(call.mixture);
  if (given.has(streams)) given.read(call.hyper);
  given.read_heads(call);

  // An op that stops short of the output projection returns what its last stage makes.
  const bool attends = given.has(lengths) && call.heads > 0;
  const bool stops_short = call.heads > 0 && !call.o && !call.latent.o_up;
  (!stops_short ? call.out : attends ? call.attended : call.query) = as_matrix(tensors_(out));
  return call;
}

}  // namespace torch_pypto
