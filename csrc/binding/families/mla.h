// The ops of multi-head latent attention and of the lightning indexer.
#pragma once

#include "binding/families/gqa.h"

namespace torch_pypto::mla {

// What leads to the queries of attention and of the indexer.
inline void read_query_input(Arguments& args, Call& call) {
  gqa::read_qk_eps(args, call);
  gqa::read_rope(args, call);
  args.read_with_bias(call.latent.q_down, "q_down");
  args.read(call.latent.q_norm, "q_down_norm");
}

inline void read_latent(Arguments& args, Call& call) {
  args.read(call.latent.q_up, "q_up");
  args.read_with_bias(call.latent.kv_down, "kv_down");
  args.read(call.latent.kv_norm, "kv_norm");
}

inline void read_index_queries(Arguments& args, Call& call) {
  args.read(call.indexer.q, "index_q");
  args.read(call.indexer.head, "index_head");
  args.read(call.indexer.top_k, "top_k");
}

inline void read_caches(Arguments& args, Call& call) {
  args.read(call.latent.cache, "latent_cache");
  args.read(call.latent.rope_cache, "rope_cache");
}

inline void input(Arguments& args, Call& call) {
  gqa::read_hidden(args, call);
  args.read(call.attn_norm, "attn_norm");
  args.read(call.rope_interleaved, "interleaved");
  read_query_input(args, call);
}

inline void prolog(Arguments& args, Call& call) {
  call.stages.qkv = true;
  read_latent(args, call);
  read_caches(args, call);
  args.read(call.latent.deinterleave, "deinterleave");
  args.read(call.heads, "heads");
  call.head_dim = call.latent.q_up.outputs / call.heads;
}

inline void indexer(Arguments& args, Call& call) {
  call.stages.indexer = args.has("index_cache");  // optional before attention
  read_index_queries(args, call);
  args.read(call.indexer.k, "index_k");
  args.read(call.indexer.norm, "index_norm");
  args.read(call.indexer.eps, "index_eps");
  args.read(call.indexer.deinterleave, "index_deinterleave");
  args.read(call.indexer.cache, "index_cache");
  args.read(call.indexer.mask, "index_mask");
  args.read(call.indexer.positions, "index_positions");
}

inline void attention(Arguments& args, Call& call) {
  call.stages.attention = true;
  if (!call.stages.qkv) {
    args.read(call.query, "query");
    read_caches(args, call);
    call.heads = args.tensor("query").shape[1];
    call.head_dim = call.query.cols / call.heads;
  }
  args.read(call.latent.selected, "selected");
  args.read_float(call.latent.kv_up, "kv_up");
  args.read(call.latent.kv_up.adapter, "kv_up");
  args.read(call.mask, "mask");
  args.read_score_scale();
}

inline IndexCheck pages(Schema& schema) { return check_pages(schema, "latent_cache"); }

// The index cache has the latent cache's slots and lengths, unless it is given its own.
inline IndexCheck index_pages(Schema& schema) {
  return [paged = Paged(schema, "index_cache"), slots = schema["slots"],
          own_slots = schema["index_slots"], lengths = schema["lengths"],
          own_lengths = schema["index_lengths"], mask = schema["index_mask"],
          positions = schema["index_positions"]](const Values& values, CheckedIndices& checked) {
    if (!paged.cache.tensor(values)) return;
    checked.index = paged.paging(values);
    checked.index.read_slots((own_slots.tensor(values) ? own_slots : slots).indices(values));
    checked.index.read_lengths((own_lengths.tensor(values) ? own_lengths : lengths).indices(values),
                               0, {mask.indices(values), positions.indices(values)});
  };
}

inline std::vector<Definition> ops() {
  constexpr Kernel kLayer = Kernel::kMlaLayer;
  return {
      {"mla_prolog", kLayer, {input, prolog}, {pages}},
      {"lightning_indexer", kLayer, {input, indexer}, {index_pages}},
      {"latent_attention", kLayer, {attention}, {pages}},
      {"mla_front", kLayer, {input, prolog, indexer, attention}, {pages, index_pages}},
      {"mla_block", kLayer, {input, prolog, indexer, attention, gqa::output}, {pages, index_pages}},
  };
}

}  // namespace torch_pypto::mla
