// One projection of the hidden state, after a norm if there is one.
#pragma once

#include "stage.h"

namespace torch_pypto {
namespace {

class Linear {
 public:
  explicit Linear(const Setup& setup)
      : call_(setup.call),
        chunk_(setup.chunk),
        normed_(setup.input(call_.linear)),
        results_(setup.arena.matrix(is_direct(call_) ? 0 : chunk_, call_.out.cols)),
        low_(low_rows(call_.linear, chunk_, setup.arena)),
        staging_(setup.staging(call_.hidden.cols)) {}

  static Index most_tokens(const Call& call) {
    constexpr Index kChunkBytes = 32 << 20;
    if (is_direct(call)) return kChunkTokens;
    return smaller(kChunkTokens, ceil_div(kChunkBytes, call.linear.outputs * sizeof(float)));
  }

  void run(Team& team) const {
    in_chunks(call_.tokens, chunk_, [&](Range tokens) {
      team.split(tokens.size(), [&](Index i) {
        float* hidden = stage_row(staging_, team, call_.hidden, tokens.first + i);
        normed_.fill(i, rms_norm(hidden, call_.final_norm, call_.eps));
      });
      const Product product(call_.linear,
                            is_direct(call_) ? from_row(call_.out, tokens.first) : results_, low_);
      project(team, normed_, tokens.size(), {&product});
      team.split(tokens.size(), [&](Index i) {
        const float* result = product.result(i);
        if (!is_direct(call_))
          store_row(elements(call_.out, tokens.first + i), result, call_.out.cols);
      });
    });
  }

 private:
  // Logits are fp32, as products are, and so need no scratch memory.
  static bool is_direct(const Call& call) { return call.out.dtype == Dtype::kFloat32; }

  const Call& call_;
  const Index chunk_;
  const Input normed_;
  const Matrix results_, low_, staging_;
};

}  // namespace
}  // namespace torch_pypto
