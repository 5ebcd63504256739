// One projection of the hidden state, after a norm if there is one.
#pragma once

#include "stage.h"

namespace torch_pypto {
namespace {

class Head {
 public:
  explicit Head(const Setup& setup)
      : call_(setup.call),
        chunk_(setup.chunk),
        normed_(setup.input(call_.head)),
        head_(setup.product(call_.head)),
        staging_(setup.staging(call_.hidden.cols)) {}

  static Index most_tokens(const Call& call) {
    constexpr Index kChunkBytes = 32 << 20;
    return smaller(kChunkTokens, ceil_div(kChunkBytes, call.head.weight.rows * sizeof(float)));
  }

  void run(Team& team) const {
    in_chunks(call_.tokens, chunk_, [&](Range tokens) {
      team.split(tokens.size(), [&](Index i) {
        float* hidden = stage_row(staging_, team, call_.hidden, tokens.first + i);
        normed_.fill(i, rms_norm(hidden, call_.final_norm, call_.eps));
      });
      project(team, normed_, tokens.size(), {&head_});
      team.split(tokens.size(), [&](Index i) {
        store_row(elements(call_.out, tokens.first + i), head_.result(i), call_.out.cols);
      });
    });
  }

 private:
  const Call& call_;
  const Index chunk_;
  const Input normed_;
  const Product head_;
  const Matrix staging_;
};

}  // namespace
}  // namespace torch_pypto
