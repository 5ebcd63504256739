// DeepSeek V4's attention, over a window of recent tokens and over compressed entries.
#pragma once

#include "attention/indexer.h"
#include "layers/deepseek_v4/compressor.h"
#include "layers/mla/queries.h"

namespace torch_pypto {
namespace {

class CompressedAttention {
 public:
  explicit CompressedAttention(const Setup& setup)
      : call_(setup.call),
        latent_(call_.latent),
        groups_(call_.heads * call_.head_dim / latent_.o_down.inputs),
        normed_(setup.input(latent_.kv_down, call_.compressed.compressor.kv,
                            call_.compressed.compressor.gate, call_.compressed.index_compressor.kv,
                            call_.compressed.index_compressor.gate)),
        kv_(setup.product(latent_.kv_down)),
        compressor_(setup, call_.compressed.compressor),
        index_compressor_(setup, call_.compressed.index_compressor),
        queries_(setup),
        indexer_(setup, call_.compressed.index_compressor.entries, call_.compressed.entries),
        attention_(setup),
        attended_(setup.arena.matrix(setup.chunk, call_.heads * call_.head_dim)),
        grouped_(call_.dtype, setup.chunk * groups_, setup.arena, latent_.o_down),
        low_(setup.input(latent_.o_up)),
        o_down_(setup.product(latent_.o_down)),
        o_up_(setup.product(latent_.o_up)) {}

  // For each token, before `remember` or `run`.
  void take(Index i, float* normed) const {
    normed_.fill(i, normed);
    queries_.take(i, normed);
  }

  // Writes the window's rows and the compressors' states.
  void remember(Team& team, Range tokens) const {
    project(team, normed_, tokens.size(),
            {&kv_, compressor_.kv(), compressor_.gate(), index_compressor_.kv(),
             index_compressor_.gate()});
    team.split(tokens.size(), [&](Index i) {
      const Index token = tokens.first + i;
      float* kv = rms_norm(kv_.result(i), latent_.kv_norm, call_.eps);
      rotate_tail(kv, call_.head_dim, angles(token));
      write_cache(latent_.cache, call_.paging, token, kv);
      compressor_.keep(i, token);
      index_compressor_.keep(i, token);
    });
  }

  // Once every token of the call is remembered.
  void close_groups(Team& team) const {
    team.split(call_.tokens, [&](Index token) {
      compressor_.close(team, token);
      index_compressor_.close(team, token);
    });
  }

  void run(Team& team, Range tokens) const {
    const Index count = tokens.size(), width = call_.head_dim;
    queries_.run(team, count);
    for_heads(team, count, queries_.heads(), width, [&](Index i, float* x, Index) {
      scale_row(x, width, inverse_rms(x, width, call_.eps));
      rotate_tail(x, width, angles(tokens.first + i));
      round_row(x, width, call_.dtype);
    });
    const Source window{latent_.cache, {}, call_.paging, {}, call_.mask};
    const Source entries{call_.compressed.compressor.entries,
                         {},
                         call_.compressed.entries,
                         select(team, tokens),
                         {}};
    attention_.run(team, tokens, {window, entries}, queries_.heads(), attended_);
    for_heads(team, count, attended_, width, [&](Index i, float* x, Index) {
      rotate_tail(x, width, angles(tokens.first + i), -1);
    });

    const Weight& down = latent_.o_down;
    team.split(groups_ * count, [&](Index item) {
      grouped_.fill(item, row<float>(attended_, item % count) + item / count * down.inputs);
    });
    project_groups(team, grouped_, count, down, groups_, down.outputs / groups_, o_down_.out);
    team.split(count, [&](Index i) { low_.fill(i, o_down_.result(i)); });
    project(team, low_, count, {&o_up_});
  }

  // Once for each token, after `run`.
  void add_result(Index i, float* sum) const { add(sum, floats(o_up_.result(i)), o_up_.out.cols); }

 private:
  Angles angles(Index token) const { return {call_.cos, call_.sin, token}; }

  Unchecked select(Team& team, Range tokens) const {
    const Cache& keys = call_.compressed.index_compressor.entries;
    if (!call_.stages.indexer) return {};
    for_heads(
        team, tokens.size(), queries_.index_heads(), keys.width,
        [&](Index i, float* x, Index) { rotate_tail(x, keys.width, angles(tokens.first + i)); });
    indexer_.run(team, tokens, queries_.index_heads(), queries_.index_weights());
    return indexer_.selected();
  }

  const Call& call_;
  const LatentArguments& latent_;
  const Index groups_;  // of the output projection
  const Input normed_;
  const Product kv_;
  const Compressor compressor_, index_compressor_;
  const Queries queries_;
  const Indexer indexer_;
  const MqaAttention attention_;
  const Matrix attended_;
  const Input grouped_, low_;
  const Product o_down_, o_up_;
};

}  // namespace
}  // namespace torch_pypto
