// Which experts a token goes to, and with what weights.
#pragma once

#include "stage.h"
#include "vectors/top_k.h"

namespace torch_pypto {
namespace {

class Router {
 public:
  explicit Router(const Setup& setup)
      : moe_(setup.call.moe),
        experts_(moe_.router.outputs),
        choice_(setup.staging(experts_)),
        group_scores_(setup.staging(moe_.groups)),
        best_groups_(setup.arena.matrix(setup.threads, moe_.top_groups, Dtype::kInt32)) {}

  // Overwrites `logits`, and fills `top` elements of `chosen` and of `weights`.
  void route(const Team& team, Index token, float* logits, std::int32_t* chosen,
             float* weights) const {
    const Index top = moe_.top;
    score(logits);
    if (moe_.chosen) {
      for (Index j = 0; j < top; ++j) chosen[j] = moe_.chosen[token * top + j];
    } else {
      float* choice = load_row(own_row(choice_, team), floats(logits), experts_);
      if (moe_.choice_bias) add(choice, elements(moe_.choice_bias, 0), experts_);
      if (moe_.top_groups < moe_.groups) keep_best_groups(team, choice);
      for (Index j = select_largest(choice, experts_, top, chosen); j < top; ++j) chosen[j] = 0;
    }
    float total = 0;
    for (Index j = 0; j < top; ++j) total += weights[j] = logits[chosen[j]];
    for (Index j = 0; j < top; ++j) {
      weights[j] = (moe_.normalize ? weights[j] / (total + 1e-20f) : weights[j]) * moe_.scale;
    }
  }

 private:
  void score(float* x) const {
    if (moe_.scoring == Scoring::kSoftmax) return softmax(x, experts_);
    for (Index e = 0; e < experts_; ++e) {
      if (moe_.scoring == Scoring::kSigmoid) {
        x[e] = sigmoid(x[e]);
      } else {
        x[e] = __builtin_sqrtf(softplus(x[e]));
      }
    }
  }

  // A group is ranked by its best score, or the sum of its best two.
  void keep_best_groups(const Team& team, float* choice) const {
    const Index size = experts_ / moe_.groups;
    float* scores = own_row(group_scores_, team);
    for (Index group = 0; group < moe_.groups; ++group) {
      float first = kMinusInfinity, second = kMinusInfinity;
      for (Index e = group * size; e < (group + 1) * size; ++e) {
        second = larger(smaller(first, choice[e]), second);
        first = larger(first, choice[e]);
      }
      scores[group] = moe_.ranked_by == 1 ? first : first + second;
    }
    std::int32_t* best = row<std::int32_t>(best_groups_, team.rank());
    const Index kept = select_largest(scores, moe_.groups, moe_.top_groups, best);
    for (Index group = 0, next = 0; group < moe_.groups; ++group) {
      if (next < kept && best[next] == group) {
        ++next;
      } else {
        set(choice + group * size, size, kMinusInfinity);
      }
    }
  }

  const MoeArguments& moe_;
  const Index experts_;
  const Matrix choice_, group_scores_, best_groups_;
};

}  // namespace
}  // namespace torch_pypto
