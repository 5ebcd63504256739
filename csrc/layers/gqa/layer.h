// A layer with grouped-query attention, or some of its stages.
#pragma once

#include "attention/gqa.h"
#include "layers/gqa/qkv.h"
#include "layers/post_attention.h"

namespace torch_pypto {
namespace {

template <class T>
class GqaLayer {
 public:
  explicit GqaLayer(const Setup& setup)
      : call_(setup.call),
        stages_(call_.stages),
        chunk_(setup.chunk),
        qkv_(setup),
        query_(between(stages_.qkv, stages_.attention, call_.query, setup.arena)),
        attended_(between(stages_.attention, stages_.output, call_.attended, setup.arena)),
        attention_(call_, stages_.attention ? chunk_ : 0, setup.threads, setup.arena),
        post_attention_(setup) {}

  static Index most_tokens(const Call&) { return kChunkTokens; }

  void run(Team& team) const {
    // A token may see later tokens of the same call, so the whole cache is written first.
    if (stages_.qkv)
      in_chunks(call_.tokens, chunk_,
                [&](Range tokens) { qkv_.run(team, tokens, query_, attended_); });
    in_chunks(call_.tokens, chunk_, [&](Range tokens) {
      if (stages_.attention) attention_.run(team, tokens, query_, attended_);
      if (PostAttention::is_needed(stages_))
        post_attention_.run(team, tokens, from_row(attended_, tokens.first));
    });
  }

 private:
  // Where heads pass from one stage to the next, of which the op may lack either.
  Matrix between(bool is_made, bool is_used, const Matrix& given, Arena& arena) const {
    if (!is_made) return given;
    if (!is_used) return call_.out;
    return arena.matrix(call_.tokens, call_.heads * call_.head_dim, call_.dtype);
  }

  const Call& call_;
  const Stages stages_;
  const Index chunk_;
  const Qkv qkv_;
  const Matrix query_, attended_;
  const GqaAttention<T> attention_;
  const PostAttention post_attention_;
};

}  // namespace
}  // namespace torch_pypto
