// The start of a layer: norm, projections, RoPE, and the writes to the cache.
#pragma once

#include "attention/paged.h"
#include "stage.h"

namespace torch_pypto {
namespace {

class Qkv {
 public:
  explicit Qkv(const Setup& setup)
      : call_(setup.call),
        normed_(setup.input(call_.q, call_.k, call_.v)),
        q_(setup.product(call_.q)),
        k_(setup.product(call_.k)),
        v_(setup.product(call_.v)),
        staging_(setup.staging(call_.q.inputs)) {}

  // `query` has a row for each token of the call, and so has `gates` if the queries have any.
  NEVER_INLINE void run(Team& team, Range tokens, const Matrix& query, const Matrix& gates) const {
    team.split(tokens.size(), [&](Index i) {
      float* hidden = stage_row(staging_, team, call_.hidden, tokens.first + i);
      normed_.fill(i, rms_norm(hidden, call_.attn_norm, call_.eps));
    });
    team.prefetch(call_.o);
    project(team, normed_, tokens.size(), {&q_, &k_, &v_});
    const Index group = call_.heads / call_.kv_heads, width = call_.head_dim;
    team.split(tokens.size() * call_.kv_heads, [&](Index item) {
      const Index i = item / call_.kv_heads, kv = item % call_.kv_heads, token = tokens.first + i;
      for (Index index = kv * group; index < (kv + 1) * group; ++index) {
        const Index at = call_.q_gated ? 2 * index : index;
        store_row(elements(query, token) + index * width,
                  norm_and_rotate(head(q_, i, at), call_.q_norm, token), width);
        if (!call_.q_gated) continue;
        store_row(elements(gates, token) + index * width, sigmoid(head(q_, i, at + 1), width),
                  width);
      }
      const auto write = [&](const Cache& cache, const float* x) {
        write_cache(cache, call_.paging, token, x, kv * cache.head_stride, width);
      };
      write(call_.keys, norm_and_rotate(head(k_, i, kv), call_.k_norm, token));
      write(call_.values, head(v_, i, kv));
    });
  }

 private:
  float* head(const Product& product, Index i, Index index) const {
    return product.result(i, {index * call_.head_dim, (index + 1) * call_.head_dim});
  }

  float* norm_and_rotate(float* x, const Norm& norm, Index token) const {
    rms_norm(x, norm, call_.qk_eps);
    const Angles angles(call_.cos, call_.sin, token);
    call_.rope_interleaved ? rotate_neighbours(x, angles) : rotate_halves(x, angles);
    return x;
  }

  const Call& call_;
  const Input normed_;
  const Product q_, k_, v_;
  const Matrix staging_;
};

}  // namespace
}  // namespace torch_pypto
