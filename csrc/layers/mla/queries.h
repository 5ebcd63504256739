// The projections that give the queries of latent attention and of its indexer.
#pragma once

#include "stage.h"

namespace torch_pypto {
namespace {

class Queries {
 public:
  explicit Queries(const Setup& setup)
      : call_(setup.call),
        normed_(setup.input(call_.latent.q_down, call_.indexer.head)),
        low_(setup.input(call_.latent.q_up, call_.indexer.q)),
        down_(setup.product(call_.latent.q_down)),
        index_weights_(setup.product(call_.indexer.head)),
        up_(setup.product(call_.latent.q_up)),
        index_(setup.product(call_.indexer.q)) {}

  // For each token, before `run`.
  void take(Index i, const float* normed) const {
    normed_.fill(i, normed);
    if (!call_.latent.q_down) low_.fill(i, normed);
  }

  NEVER_INLINE void run(Team& team, Index tokens) const {
    project(team, normed_, tokens, {&down_, &index_weights_});
    if (call_.latent.q_down) {
      team.split(tokens, [&](Index i) {
        low_.fill(i, rms_norm(down_.result(i), call_.latent.q_norm, call_.qk_eps));
      });
    }
    project(team, low_, tokens, {&up_, &index_});
  }

  // In fp32, not yet rotated.
  const Matrix& heads() const { return up_.out; }
  const Matrix& index_heads() const { return index_.out; }
  const Matrix& index_weights() const { return index_weights_.out; }

 private:
  const Call& call_;
  const Input normed_, low_;
  const Product down_, index_weights_, up_, index_;
};

// work(i, head's elements, head) for each head of the chunk's tokens.
template <class Work>
void for_heads(Team& team, Index tokens, const Matrix& heads, Index width, Work work) {
  const Index count = heads.cols / width;
  team.split(tokens * count, [&](Index item) {
    work(item / count, row<float>(heads, item / count) + item % count * width, item % count);
  });
}

}  // namespace
}  // namespace torch_pypto
