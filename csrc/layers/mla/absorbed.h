// Latent attention with the up-projections absorbed: queries go down into the cache's space, and
// only the attended rows come up.
#pragma once

#include "attention/mqa.h"

namespace torch_pypto {
namespace {

class Absorbed {
 public:
  explicit Absorbed(const Setup& setup)
      : call_(setup.call),
        up_(call_.latent.kv_up.values),
        adapter_(call_.latent.kv_up.adapter),
        chunk_(up_ ? setup.chunk : 0),
        rank_(call_.latent.cache.width),
        rope_dim_(call_.latent.rope_cache.width),
        plain_dim_(call_.head_dim - rope_dim_),
        value_dim_(up_ ? up_.rows / call_.heads - plain_dim_ : 0),
        head_stride_(ceil_div(rank_ + rope_dim_, kLanes) * kLanes),
        key_up_(setup.arena.matrix(setup.threads * kWidened, larger(rank_, adapter_.a.rows))),
        low_(low_rows(call_.latent.kv_up, chunk_ * call_.heads, setup.arena)),
        absorbed_(setup.arena.matrix(chunk_, call_.heads * head_stride_)),
        mixed_(setup.arena.matrix(chunk_, call_.heads * rank_)),
        values_(setup.arena.matrix(chunk_, call_.heads * value_dim_)),
        packed_(call_.dtype, chunk_ * call_.heads, setup.arena, call_.latent.kv_up),
        attention_(setup) {}

  Index width() const { return values_.cols; }

  // All three start at the chunk's first token. `query` is fp32.
  NEVER_INLINE void run(Team& team, Range tokens, const Matrix& query, const Unchecked& selected,
                        const Matrix& attended) const {
    const Index count = tokens.size(), heads = call_.heads;
    const Index per_thread = ceil_div(heads, team.size());
    team.share(per_thread, [&](int owner, Index turn) {
      if (owner * per_thread + turn < heads) absorb(team, count, query, owner * per_thread + turn);
    });
    const LatentArguments& latent = call_.latent;
    attention_.run(team, tokens,
                   {{latent.cache, latent.rope_cache, call_.paging, selected, call_.mask}, {}},
                   absorbed_, mixed_);
    team.split(heads * count, [&](Index item) {
      packed_.fill(item, row<float>(mixed_, item % count) + item / count * rank_);
    });
    project_groups(team, packed_, count, latent.kv_up, heads, value_dim_, values_, low_);
    team.split(count, [&](Index i) {
      store_row(elements(attended, i), row<float>(values_, i), values_.cols);
    });
  }

 private:
  static constexpr Index kWidened = 4;  // rows of the weight at a time
  static constexpr Index kRowsAhead = 2;

  // sums[tokens] += x[tokens] @ weight[rows]
  NEVER_INLINE void add_product(const Team& team, const Matrix& sums, Index tokens, const Matrix& x,
                                const Matrix& weight, Range rows) const {
    Matrix widened = from_row(key_up_, team.rank() * kWidened);
    widened.cols = weight.cols;
    // Rows far apart make several streams of memory.
    const Index apart = ceil_div(rows.size(), kWidened);
    for (Index first = 0; first < apart; ++first) {
      const Index depth = ceil_div(rows.size() - first, apart);
      for (Index d = 0; d < depth; ++d) {
        const Index index = rows.first + first + d * apart;
        prefetch_row(elements(weight, smaller(index + kRowsAhead, weight.rows - 1)), weight.cols);
        load_row(row<float>(widened, d), elements(weight, index), weight.cols);
      }
      multiply_add(sums, tokens, {row<float>(x, 0) + first, x.stride, apart}, widened, depth);
    }
  }

  void absorb(const Team& team, Index tokens, const Matrix& query, Index head) const {
    const Index first_row = head * (plain_dim_ + value_dim_);
    const Range key_rows{first_row, first_row + plain_dim_};
    Matrix plain = query, sums = absorbed_;
    plain.data = row<float>(query, 0) + head * call_.head_dim;
    sums.data = row<float>(absorbed_, 0) + head * head_stride_;
    for (Index i = 0; i < tokens; ++i) set(row<float>(sums, i), head_stride_, 0);
    add_product(team, sums, tokens, plain, up_, key_rows);
    if (adapter_) {
      const Matrix low = from_row(low_, head * tokens);
      clear(low, tokens);
      add_product(team, low, tokens, plain, adapter_.b, key_rows);
      for (Index i = 0; i < tokens; ++i) scale_row(row<float>(low, i), low.cols, adapter_.scale);
      add_product(team, sums, tokens, low, adapter_.a, {0, low.cols});
    }
    for (Index i = 0; i < tokens; ++i) {
      round_row(row<float>(sums, i), rank_, call_.dtype);
      load_row(row<float>(sums, i) + rank_,
               elements(query, i) + (head * call_.head_dim + plain_dim_), rope_dim_);
    }
  }

  const Call& call_;
  const Matrix& up_;
  const Adapter& adapter_;
  const Index chunk_, rank_, rope_dim_, plain_dim_, value_dim_, head_stride_;
  const Matrix key_up_, low_, absorbed_, mixed_, values_;
  const Input packed_;
  const MqaAttention attention_;
};

}  // namespace
}  // namespace torch_pypto
