// Where each head lies in a token's rows.
#pragma once

#include "vectors/vector.h"

namespace torch_pypto {
namespace {

// What is convolved has all queries, then all keys, then all values. A projected row starts like
// that or, when packed, has all that belongs to each key head together.
class DeltaColumns {
 public:
  // One head's query, key or value.
  struct Part {
    Index channel, projected, width;
  };

  explicit DeltaColumns(const Call& call)
      : packed_(call.delta.packed),
        key_heads_(call.kv_heads),
        key_dim_(call.delta.key_dim),
        heads_(call.heads),
        value_dim_(call.head_dim),
        group_(heads_ / key_heads_),
        channels_(call.delta.conv_kernel.rows) {}

  Index key_head(Index head) const { return head / group_; }

  Part query(Index key_head) const { return query_or_key(0, key_head); }
  Part key(Index key_head) const { return query_or_key(1, key_head); }
  Part value(Index head) const {
    const Index channel = 2 * key_heads_ * key_dim_ + head * value_dim_;
    const Index within = 2 * key_dim_ + head % group_ * value_dim_;
    return {channel, packed_ ? start_of(key_head(head)) + within : channel, value_dim_};
  }

  // In a projected row.
  Index z(Index head) const {
    return packed_ ? value(head).projected + group_ * value_dim_ : channels_ + head * value_dim_;
  }
  Index b(Index head) const {
    return channels_ + heads_ * value_dim_ + head + (packed_ ? key_head(head) * group_ : 0);
  }
  Index a(Index head) const { return b(head) + (packed_ ? group_ : heads_); }

 private:
  Index start_of(Index key_head) const { return key_head * 2 * (key_dim_ + group_ * value_dim_); }

  Part query_or_key(Index which, Index key_head) const {
    const Index channel = (which * key_heads_ + key_head) * key_dim_;
    return {channel, packed_ ? start_of(key_head) + which * key_dim_ : channel, key_dim_};
  }

  const bool packed_;
  const Index key_heads_, key_dim_, heads_, value_dim_, group_, channels_;
};

}  // namespace
}  // namespace torch_pypto
