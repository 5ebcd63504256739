// What follows attention: the output projection, the feed-forward block, or both, with residuals.
#pragma once

#include "layers/feed_forward.h"

namespace torch_pypto {
namespace {

class PostAttention {
 public:
  explicit PostAttention(const Setup& setup)
      : call_(setup.call),
        attended_(setup.input(call_.o)),
        o_(setup.product(call_.o)),
        feed_forward_(setup),
        sums_(setup.arena.matrix(is_needed(call_.stages) ? setup.chunk : 0, call_.out.cols)),
        staging_(setup.staging(larger(call_.hidden.cols, call_.o.inputs))) {}

  static bool is_needed(Stages stages) { return stages.output || FeedForward::is_needed(stages); }

  // `attended` starts at the chunk's first token.
  NEVER_INLINE void run(Team& team, Range tokens, const Matrix& attended) const {
    const Index width = call_.out.cols;
    const bool projects = call_.stages.output, feeds_forward = FeedForward::is_needed(call_.stages);
    if (projects) {
      team.split(tokens.size(),
                 [&](Index i) { attended_.fill(i, stage_row(staging_, team, attended, i)); });
      team.prefetch(call_.gate);
      project(team, attended_, tokens.size(), {&o_});
    }
    team.split(tokens.size(), [&](Index i) {
      float* sum = set(row<float>(sums_, i), width, 0);
      if (call_.residual) load_row(sum, elements(call_.hidden, tokens.first + i), width);
      if (projects) add(sum, floats(o_.result(i)), width);
      if (!feeds_forward) return store_row(elements(call_.out, tokens.first + i), sum, width);
      float* x = projects ? stage_row(staging_, team, sums_, i)
                          : stage_row(staging_, team, call_.hidden, tokens.first + i);
      feed_forward_.take(i, rms_norm(x, call_.mlp_norm, call_.eps));
    });
    if (!feeds_forward) return;
    feed_forward_.run(team, tokens);
    team.split(tokens.size(), [&](Index i) {
      feed_forward_.add_result(i, row<float>(sums_, i));
      store_row(elements(call_.out, tokens.first + i), row<float>(sums_, i), width);
    });
  }

 private:
  const Call& call_;
  const Input attended_;
  const Product o_;
  const FeedForward feed_forward_;
  const Matrix sums_, staging_;
};

}  // namespace
}  // namespace torch_pypto
