// A gated MLP, routed experts, or both.
#pragma once

#include "layers/moe/experts.h"

namespace torch_pypto {
namespace {

class FeedForward {
 public:
  explicit FeedForward(const Setup& setup)
      : call_(setup.call),
        normed_(setup.input(call_.gate, call_.up, call_.moe.router, call_.moe.shared_gate)),
        activated_(setup.input(call_.down)),
        gate_(setup.product(call_.gate)),
        up_(setup.product(call_.up)),
        logits_(setup.product(call_.moe.router)),
        shared_gate_(setup.product(call_.moe.shared_gate)),
        down_(setup.product(call_.down)),
        experts_(setup) {}

  static bool is_needed(Stages stages) { return stages.mlp || stages.experts; }

  // For each token, before `run`.
  void take(Index i, float* normed) const {
    normed_.fill(i, normed);
    if (call_.stages.experts) experts_.take(i, normed);
  }

  NEVER_INLINE void run(Team& team, Range tokens) const {
    team.prefetch(call_.down);
    project(team, normed_, tokens.size(), {&gate_, &up_, &logits_, &shared_gate_});
    if (call_.stages.mlp) {
      team.split(tokens.size(), [&](Index i) {
        activated_.fill(i,
                        swiglu(gate_.result(i), up_.result(i), up_.out.cols, call_.swiglu_limit));
      });
      if (!call_.stages.experts) team.prefetch_next_call();
      project(team, activated_, tokens.size(), {&down_});
    }
    if (call_.stages.experts) experts_.run(team, tokens, logits_);
  }

  // Once for each token, after `run`.
  void add_result(Index i, float* sum) const {
    const float share = call_.moe.shared_gate ? sigmoid(*shared_gate_.result(i)) : 1;
    if (call_.stages.mlp) add(sum, floats(down_.result(i)), down_.out.cols, share);
    if (call_.stages.experts) experts_.add_result(i, sum);
  }

 private:
  const Call& call_;
  const Input normed_, activated_;
  const Product gate_, up_, logits_, shared_gate_, down_;
  const Experts experts_;
};

}  // namespace
}  // namespace torch_pypto
