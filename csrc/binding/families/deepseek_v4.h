// The ops of DeepSeek V4.
#pragma once

#include "binding/families/mla.h"
#include "binding/families/moe.h"

namespace torch_pypto::deepseek_v4 {

inline void streams(Arguments& args, Call& call) {
  args.read(call.eps, "eps");
  args.read(call.hyper.streams, "streams");
  args.read(call.hyper.mix, "mix");
  args.read(call.hyper.base, "mix_base");
  args.read(call.hyper.scale, "mix_scale");
  args.read(call.hyper.norm, "block_norm");
  args.read(call.hyper.sinkhorn_steps, "sinkhorn_steps");
  args.read(call.hyper.eps, "mix_eps");
  call.hyper.count = args.tensor("streams").shape[1];
}

inline void mlp(Arguments& args, Call& call) {
  gqa::mlp(args, call);
  args.read(call.swiglu_limit, "swiglu_limit");
}

inline void read_compressor(Arguments& args, CompressorArguments& to, const std::string& prefix) {
  args.read(to.kv, prefix + "pool_kv");
  args.read(to.gate, prefix + "pool_gate");
  args.read(to.offsets, prefix + "pool_offsets");
  args.read(to.norm, prefix + "pool_norm");
  args.read(to.states, prefix + "state_cache");
  args.read(to.entries, prefix + "entry_cache");
}

inline void attention(Arguments& args, Call& call) {
  call.stages.attention = true;
  call.stages.indexer = args.has("index_entry_cache");  // optional, as the compressor is
  mla::read_query_input(args, call);
  mla::read_latent(args, call);
  mla::read_index_queries(args, call);
  args.read(call.latent.cache, "latent_cache");
  args.read(call.latent.sinks, "sinks");
  args.read_float(call.latent.o_down, "o_down");
  args.read(call.latent.o_up, "o_up");
  args.read(call.mask, "mask");
  read_compressor(args, call.compressed.compressor, "");
  read_compressor(args, call.compressed.index_compressor, "index_");
  args.read(call.compressed.cos, "entry_cos");
  args.read(call.compressed.sin, "entry_sin");
  call.head_dim = call.latent.cache.width;
  call.heads = call.latent.q_up.outputs / call.head_dim;
  args.read_score_scale();
}

// Both compressors have the same tables, and their caches as many pages.
inline IndexCheck compressor_pages(Schema& schema) {
  return [entries = Paged(schema, "entry_cache", "entry_table"),
          states = Paged(schema, "state_cache", "state_table"), counts = schema["counts"],
          lengths = schema["state_lengths"], offsets = schema["pool_offsets"],
          index_offsets = schema["index_pool_offsets"],
          index_entries = schema["index_entry_cache"]](const Values& values,
                                                       CheckedIndices& checked) {
    if (!counts.tensor(values)) return;
    // How many groups of `rate` positions go into one entry.
    const auto groups = [&](const Argument& inputs, const Argument& cache) {
      return inputs.tensor(values) ? inputs.tensor(values).shape[1] / cache.tensor(values).shape[2]
                                   : 0;
    };
    const Index rate = offsets.tensor(values).shape[0];
    const Index span =
        rate * std::max(groups(offsets, entries.cache), groups(index_offsets, index_entries));
    checked.entries = entries.paging(values);
    checked.entries.read_entries(counts.indices(values), rate);
    checked.states = states.paging(values);
    checked.states.read_states(lengths.indices(values), counts.indices(values), rate, span);
  };
}

inline std::vector<Definition> ops() {
  return {
      {"hyper_attention",
       Kernel::kHyperAttention,
       {streams, attention},
       {mla::pages, compressor_pages}},
      {"hyper_moe", Kernel::kHyperMoe, {streams, moe::experts}, {moe::choices}},
      {"hyper_moe_block", Kernel::kHyperBlock, {streams, moe::experts}, {moe::choices}},
      {"hyper_mlp_block", Kernel::kHyperBlock, {streams, mlp}},
      {"hyper_write", Kernel::kHyperWrite, {streams, gqa::read_hidden}},
      {"hyper_head", Kernel::kHyperHead, {streams}},
  };
}

}  // namespace torch_pypto::deepseek_v4
