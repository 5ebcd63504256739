// The attention of DeepSeek V2 to V3.2, or some of its stages.
#pragma once

#include "attention/indexer.h"
#include "layers/mla/absorbed.h"
#include "layers/mla/queries.h"
#include "layers/post_attention.h"

namespace torch_pypto {
namespace {

class MlaLayer {
 public:
  explicit MlaLayer(const Setup& setup)
      : call_(setup.call),
        latent_(call_.latent),
        stages_(call_.stages),
        is_given_query_(!stages_.qkv && !stages_.indexer),
        chunk_(setup.chunk),
        normed_(setup.input(latent_.kv_down, call_.indexer.k)),
        kv_(setup.product(latent_.kv_down)),
        index_key_(setup.product(call_.indexer.k)),
        queries_(setup),
        indexer_(setup, call_.indexer.cache, call_.indexer.paging),
        absorbed_(setup),
        given_query_(setup.arena.matrix(is_given_query_ ? chunk_ : 0, call_.query.cols)),
        attended_(setup.arena.matrix(stages_.output ? chunk_ : 0, absorbed_.width(), call_.dtype)),
        post_attention_(setup),
        staging_(setup.staging(larger(call_.hidden.cols, call_.cos.cols))) {}

  static Index most_tokens(const Call&) { return kMqaChunkTokens; }

  void run(Team& team) const {
    // A token may see later tokens of the same call, so the whole cache is written first.
    if (!is_given_query_)
      in_chunks(call_.tokens, chunk_, [&](Range tokens) { write_caches(team, tokens); });
    in_chunks(call_.tokens, chunk_, [&](Range tokens) {
      is_given_query_ ? read_queries(team, tokens) : make_queries(team, tokens);
      if (stages_.indexer) select(team, tokens);
      if (stages_.attention) attend(team, tokens);
    });
  }

 private:
  float* normed(const Team& team, Index token) const {
    return rms_norm(stage_row(staging_, team, call_.hidden, token), call_.attn_norm, call_.eps);
  }

  void rotate(const Team& team, float* x, Index token, bool deinterleave) const {
    const Angles angles(call_.cos, call_.sin, token);
    if (deinterleave) {
      const float* pairs = load_row(own_row(staging_, team), floats(x), angles.width);
      const Index half = angles.width / 2;
      for (Index j = 0; j < half; ++j) x[j] = pairs[2 * j], x[half + j] = pairs[2 * j + 1];
    }
    call_.rope_interleaved ? rotate_neighbours(x, angles) : rotate_halves(x, angles);
  }

  void write_caches(Team& team, Range tokens) const {
    const IndexerArguments& indexer = call_.indexer;
    team.split(tokens.size(), [&](Index i) { normed_.fill(i, normed(team, tokens.first + i)); });
    project(team, normed_, tokens.size(), {&kv_, &index_key_});
    team.split(tokens.size(), [&](Index i) {
      const Index token = tokens.first + i;
      if (stages_.qkv) {
        float *kv = kv_.result(i), *key = kv + latent_.cache.width;
        write_cache(latent_.cache, call_.paging, token,
                    rms_norm(kv, latent_.kv_norm, call_.qk_eps));
        rotate(team, key, token, latent_.deinterleave);
        write_cache(latent_.rope_cache, call_.paging, token, key);
      }
      if (stages_.indexer) {
        float* key = layer_norm(index_key_.result(i), indexer.norm, indexer.eps);
        rotate(team, key, token, indexer.deinterleave);
        write_cache(indexer.cache, indexer.paging, token, key);
      }
    });
  }

  void make_queries(Team& team, Range tokens) const {
    const Index width = call_.head_dim;
    team.split(tokens.size(), [&](Index i) { queries_.take(i, normed(team, tokens.first + i)); });
    queries_.run(team, tokens.size());
    if (!stages_.qkv) return;
    for_heads(team, tokens.size(), queries_.heads(), width, [&](Index i, float* x, Index head) {
      rotate(team, x + width - call_.cos.cols, tokens.first + i, latent_.deinterleave);
      if (!stages_.attention)
        return store_row(elements(call_.out, tokens.first + i) + head * width, x, width);
      round_row(x, width, call_.dtype);
    });
  }

  void read_queries(Team& team, Range tokens) const {
    team.split(tokens.size(), [&](Index i) {
      load_row(row<float>(given_query_, i), elements(call_.query, tokens.first + i),
               call_.query.cols);
    });
  }

  void select(Team& team, Range tokens) const {
    for_heads(team, tokens.size(), queries_.index_heads(), call_.indexer.cache.width,
              [&](Index i, float* x, Index) {
                rotate(team, x, tokens.first + i, call_.indexer.deinterleave);
              });
    indexer_.run(team, tokens, queries_.index_heads(), queries_.index_weights());
    if (stages_.attention) return;
    const Unchecked selected = indexer_.selected();
    team.split(tokens.size(), [&](Index i) {
      std::int32_t* out = row<std::int32_t>(call_.out, tokens.first + i);
      for (Index j = 0; j < call_.out.cols; ++j)
        out[j] = j < selected.cols ? index_at(selected, i, j) : -1;
    });
  }

  void attend(Team& team, Range tokens) const {
    const Matrix attended = stages_.output ? attended_ : from_row(call_.out, tokens.first);
    absorbed_.run(team, tokens, is_given_query_ ? given_query_ : queries_.heads(),
                  stages_.indexer ? indexer_.selected() : from_row(latent_.selected, tokens.first),
                  attended);
    if (stages_.output) post_attention_.run(team, tokens, attended);
  }

  const Call& call_;
  const LatentArguments& latent_;
  const Stages stages_;
  const bool is_given_query_;
  const Index chunk_;
  const Input normed_;
  const Product kv_, index_key_;
  const Queries queries_;
  const Indexer indexer_;
  const Absorbed absorbed_;
  const Matrix given_query_, attended_;
  const PostAttention post_attention_;
  const Matrix staging_;
};

}  // namespace
}  // namespace torch_pypto
