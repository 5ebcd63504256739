// The ops of a Gated DeltaNet layer.
#pragma once

#include "binding/families/gqa.h"

namespace torch_pypto::gated_delta {

inline void inputs(Arguments& args, Call& call) {
  call.stages.qkv = true;
  gqa::read_hidden(args, call);
  gqa::read_model_norm(args, call.attn_norm, "attn_norm");
  args.read(call.delta.token_mask, "token_mask");
  args.read(call.delta.qkv, "in_qkv");
  args.read(call.delta.z, "in_z");
  args.read(call.delta.b, "in_b");
  args.read(call.delta.a, "in_a");
}

inline void rule(Arguments& args, Call& call) {
  DeltaArguments& delta = call.delta;
  call.stages.attention = true;
  if (!call.stages.qkv) {
    args.read(delta.projected, "projected");
    call.residual = false;
  }
  args.read(call.eps, "eps");
  gqa::read_qk_eps(args, call);
  args.read(delta.packed, "packed");
  args.read(delta.conv_kernel, "conv_kernel");
  args.read(delta.a_log, "a_log");
  args.read(delta.dt_bias, "dt_bias");
  args.read(delta.norm, "gated_norm");
  args.read(delta.conv, "conv_cache");
  args.read(delta.recurrent, "recurrent_cache");
  const Tensor states = args.tensor("recurrent_cache");
  call.heads = states.shape[1];
  delta.key_dim = states.shape[2];
  call.head_dim = states.shape[3];
  call.kv_heads = (delta.conv_kernel.rows - call.heads * call.head_dim) / (2 * delta.key_dim);
}

inline IndexCheck slots(Schema& schema) {
  return [cache = schema["conv_cache"], from = schema["states_from"], to = schema["states_to"],
          query_starts = schema["query_starts"]](const Values& values, CheckedIndices& checked) {
    checked.state_slots = {cache.tensor(values).shape[0], from.indices(values), to.indices(values),
                           query_starts.indices(values), values.tensor(0).shape[0]};
  };
}

inline std::vector<Definition> ops() {
  return {
      {"delta_layer", Kernel::kDeltaLayer, {inputs, rule, gqa::output, gqa::mlp}, {slots}},
      {"delta_front", Kernel::kDeltaLayer, {inputs, rule}, {slots}},
      {"delta_inputs", Kernel::kDeltaLayer, {inputs}},
      {"delta_output", Kernel::kDeltaLayer, {rule, gqa::output}, {slots}},
  };
}

}  // namespace torch_pypto::gated_delta
