// The ops of a layer with grouped-query attention, and of the head.
#pragma once

#include "binding/definition.h"

namespace torch_pypto::gqa {

// What a block that begins with a norm of the hidden state needs.
inline void read_hidden(Arguments& args, Call& call) {
  args.read(call.hidden, "hidden");
  args.read(call.eps, "eps");
  args.read(call.residual, "residual");
}

// One of those that `zero_centered` applies to.
inline void read_model_norm(Arguments& args, Norm& norm, const char* name) {
  args.read(norm, name);
  args.read(norm.zero_centered, "zero_centered");
}

inline void read_rope(Arguments& args, Call& call) {
  args.read(call.cos, "cos");
  args.read(call.sin, "sin");
}

// After `eps`, which is its default.
inline void read_qk_eps(Arguments& args, Call& call) {
  call.qk_eps = call.eps;
  args.read(call.qk_eps, "qk_eps");
}

// `width` is that of a token's queries.
inline void read_caches(Arguments& args, Call& call, Index width) {
  args.read(call.keys, "key_cache");
  args.read(call.values, "value_cache");
  call.kv_heads = args.tensor("key_cache").shape[2];
  call.head_dim = call.keys.width;
  call.heads = width / call.head_dim;
}

inline void qkv(Arguments& args, Call& call) {
  call.stages.qkv = true;
  read_hidden(args, call);
  read_model_norm(args, call.attn_norm, "attn_norm");
  args.read_with_bias(call.q, "q");
  args.read_with_bias(call.k, "k");
  args.read_with_bias(call.v, "v");
  read_model_norm(args, call.q_norm, "q_norm");
  read_model_norm(args, call.k_norm, "k_norm");
  read_qk_eps(args, call);
  read_rope(args, call);
  args.read(call.rope_interleaved, "interleaved");
  args.read(call.q_gated, "q_gated");
  read_caches(args, call, call.q.outputs / (call.q_gated ? 2 : 1));
}

inline void attention(Arguments& args, Call& call) {
  call.stages.attention = true;
  if (!call.stages.qkv) {
    args.read(call.query, "query");
    read_caches(args, call, call.query.cols);
  }
  args.read(call.mask, "mask");
  args.read_score_scale();
}

inline void output(Arguments& args, Call& call) {
  call.stages.output = true;
  read_hidden(args, call);
  if (!call.stages.attention) args.read(call.attended, "attended");
  args.read_with_bias(call.o, "o");
}

inline void read_mlp(Arguments& args, Call& call) {
  read_hidden(args, call);
  read_model_norm(args, call.mlp_norm, "mlp_norm");
  args.read_with_bias(call.gate, "gate");
  args.read_with_bias(call.up, "up");
  args.read_with_bias(call.down, "down");
}

inline void mlp(Arguments& args, Call& call) {
  call.stages.mlp = true;
  read_mlp(args, call);
}

inline void head(Arguments& args, Call& call) {
  read_hidden(args, call);
  read_model_norm(args, call.final_norm, "final_norm");
  args.read_with_bias(call.linear, "head");
}

inline void linear(Arguments& args, Call& call) {
  args.read(call.hidden, "hidden");
  args.read_with_bias(call.linear, "linear");
}

inline IndexCheck pages(Schema& schema) { return check_pages(schema, "key_cache"); }

inline std::vector<Definition> ops() {
  return {
      {"decode_layer", Kernel::kGqaLayer, {qkv, attention, output, mlp}, {pages}},
      {"prefill_layer", Kernel::kGqaLayer, {qkv, attention, output, mlp}, {pages}},
      {"qkv_rope_cache", Kernel::kGqaLayer, {qkv}, {pages}},
      {"paged_attention", Kernel::kGqaLayer, {attention}, {pages}},
      {"output_mlp", Kernel::kGqaLayer, {output, mlp}},
      {"attention_front", Kernel::kGqaLayer, {qkv, attention}, {pages}},
      {"attention_block", Kernel::kGqaLayer, {qkv, attention, output}, {pages}},
      {"mlp_block", Kernel::kGqaLayer, {mlp}},
      {"lm_head", Kernel::kLinear, {head}},
      {"int8_linear", Kernel::kLinear, {linear}},
  };
}

}  // namespace torch_pypto::gqa
