// A Gated DeltaNet layer, or some of its stages.
#pragma once

#include "layers/gated_delta/rule.h"
#include "layers/post_attention.h"

namespace torch_pypto {
namespace {

// The norm, and the projections side by side in the model's dtype.
class DeltaInputs {
 public:
  explicit DeltaInputs(const Setup& setup)
      : call_(setup.call),
        delta_(call_.delta),
        // The delta rule magnifies an error in its inputs.
        normed_(Input::precise(setup.call.dtype, setup.chunk, setup.arena, delta_.qkv, delta_.z,
                               delta_.b, delta_.a)),
        qkv_(setup.product(delta_.qkv)),
        z_(setup.product(delta_.z)),
        b_(setup.product(delta_.b)),
        a_(setup.product(delta_.a)),
        staging_(setup.staging(call_.hidden.cols)) {}

  Index width() const { return qkv_.out.cols + z_.out.cols + b_.out.cols + a_.out.cols; }

  // `projected` starts at the chunk's first token.
  NEVER_INLINE void run(Team& team, Range tokens, const Matrix& projected) const {
    team.split(tokens.size(), [&](Index i) {
      const Index token = tokens.first + i;
      float* x =
          rms_norm(stage_row(staging_, team, call_.hidden, token), call_.attn_norm, call_.eps);
      if (delta_.token_mask) scale_row(x, staging_.cols, row<float>(delta_.token_mask, 0)[token]);
      normed_.fill(i, x);
    });
    team.prefetch(call_.o);
    const Product* const products[] = {&qkv_, &z_, &b_, &a_};
    project(team, normed_, tokens.size(), products);
    team.split(tokens.size(), [&](Index i) {
      Elements to = elements(projected, i);
      for (const Product* product : products) {
        if (product->weight) store_row(to, product->result(i), product->out.cols);
        to = to + product->out.cols;
      }
    });
  }

 private:
  const Call& call_;
  const DeltaArguments& delta_;
  const Input normed_;
  const Product qkv_, z_, b_, a_;
  const Matrix staging_;
};

class DeltaLayer {
 public:
  explicit DeltaLayer(const Setup& setup)
      : call_(setup.call),
        stages_(call_.stages),
        chunk_(setup.chunk),
        inputs_(setup),
        projected_(
            setup.arena.matrix(stages_.attention ? chunk_ : 0, inputs_.width(), call_.dtype)),
        rule_(setup),
        read_(setup.arena.matrix(chunk_, call_.o.inputs, call_.dtype)),
        post_attention_(setup) {}

  static Index most_tokens(const Call&) { return kChunkTokens; }

  void run(Team& team) const {
    in_chunks(call_.tokens, chunk_, [&](Range tokens) {
      const Matrix out = from_row(call_.out, tokens.first);
      if (stages_.qkv) inputs_.run(team, tokens, stages_.attention ? projected_ : out);
      if (!stages_.attention) return;
      rule_.run(team, tokens,
                stages_.qkv ? projected_ : from_row(call_.delta.projected, tokens.first),
                stages_.output ? read_ : out);
      if (stages_.output) post_attention_.run(team, tokens, read_);
    });
  }

 private:
  const Call& call_;
  const Stages stages_;
  const Index chunk_;
  const DeltaInputs inputs_;
  const Matrix projected_;
  const DeltaRule rule_;
  const Matrix read_;
  const PostAttention post_attention_;
};

}  // namespace
}  // namespace torch_pypto
