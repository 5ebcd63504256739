// The lightning indexer's choice: the positions with the largest weighted sums, over its heads, of
// relu(query . key).
#pragma once

#include "attention/mqa.h"
#include "vectors/top_k.h"

namespace torch_pypto {
namespace {

class Indexer {
 public:
  // Without a cache of `keys` it reserves nothing, and must not run.
  Indexer(const Setup& setup, const Cache& keys, const Paging& paging)
      : call_(setup.call),
        keys_(keys),
        paging_(paging),
        heads_(call_.indexer.head.outputs),
        context_(keys ? most_visible(paging) : 0),
        queries_(setup.arena.matrix(setup.chunk * (keys.width + 1), heads_)),
        rows_(setup.arena.matrix(setup.threads * kGathered, keys.width)),
        products_(setup.arena.matrix(setup.threads * kGathered, heads_)),
        scores_(setup.arena.matrix(setup.chunk, context_)),
        selected_(setup.arena.matrix(setup.chunk, smaller(call_.indexer.top_k, context_),
                                     Dtype::kInt32)) {}

  // For each token of the chunk, the positions chosen and then -1. It may be narrower than top_k.
  Unchecked selected() const { return {selected_.data, selected_.cols, selected_.stride, 1, true}; }

  // `queries` are rotated already, and are overwritten.
  NEVER_INLINE void run(Team& team, Range tokens, const Matrix& queries,
                        const Matrix& weights) const {
    constexpr Index kSpan = 8 * kGathered;
    const Index vectors = ceil_div(heads_, kLanes), spans = ceil_div(context_, kSpan),
                width = keys_.width;
    team.split(tokens.size() * vectors, [&](Index item) {
      const Index i = item / vectors, head = item % vectors * kLanes;
      if (takes_all(tokens.first + i)) return;
      const Matrix query = query_of(i);
      round_row(row<float>(queries, i) + head * width,
                smaller<Index>(kLanes, heads_ - head) * width, call_.dtype);
      heads_to_lanes(query, width, row<float>(queries, i), width, head);
      store(row<float>(query, width) + head, load(row<float>(weights, i) + head, heads_ - head));
    });
    team.deal(tokens.size() * spans, [&](Index item) {
      const Index i = item / spans, first = item % spans * kSpan, token = tokens.first + i;
      const Index last = takes_all(token) ? 0 : smaller(first + kSpan, paging_.lengths[token]);
      for (Index at = first; at < last; at += kGathered)
        score(team, i, token, {at, smaller(at + kGathered, last)});
    });
    team.split(tokens.size(), [&](Index i) { choose(i, tokens.first + i); });
  }

 private:
  static constexpr Index kRowsAhead = 16;

  bool takes_all(Index token) const { return paging_.lengths[token] <= call_.indexer.top_k; }

  // A column for each head: its query, and then its weight.
  Matrix query_of(Index i) const { return from_row(queries_, i * (keys_.width + 1)); }

  void score(const Team& team, Index i, Index token, Range positions) const {
    const Matrix rows = from_row(rows_, team.rank() * kGathered), query = query_of(i);
    const Matrix products = from_row(products_, team.rank() * kGathered);
    const Index last = paging_.lengths[token] - 1;
    for (Index r = 0; r < positions.size(); ++r) {
      const Index position = positions.first + r;
      prefetch_row(row_at(keys_, paging_, token, smaller(position + kRowsAhead, last)),
                   keys_.width);
      load_row(row<float>(rows, r), row_at(keys_, paging_, token, position), keys_.width);
    }
    clear(products, positions.size());
    multiply_add(products, positions.size(), by_row(rows), query, keys_.width);
    const float* weights = row<float>(query, keys_.width);
    for (Index r = 0; r < positions.size(); ++r) {
      Vec sum{};
      for (Index head = 0; head < heads_; head += kLanes) {
        const Vec product = load(row<float>(products, r) + head);
        sum += (product < 0 ? Vec{} : product) * load(weights + head);
      }
      row<float>(scores_, i)[positions.first + r] = reduce(sum, kAdd);
    }
  }

  void choose(Index i, Index token) const {
    const IndexerArguments& indexer = call_.indexer;
    const Index length = paging_.lengths[token];
    float* scores = row<float>(scores_, i);
    std::int32_t* selected = row<std::int32_t>(selected_, i);
    if (takes_all(token)) set(scores, length, 0);
    if (indexer.mask) {
      const float* mask = row<float>(indexer.mask, token);
      // What is masked stays out even if its key is NaN.
      for (Index at = 0; at < length; ++at)
        scores[at] = mask[at] + (mask[at] == kMinusInfinity ? 0 : scores[at]);
    }
    const Index count = select_largest(scores, length, indexer.top_k, selected);
    for (Index j = 0; indexer.positions && j < count; ++j) {
      const Index position = index_at(indexer.positions, paging_.sequences[token], selected[j]);
      selected[j] = position == std::int32_t(position) ? position : -1;
    }
    for (Index j = count; j < selected_.cols; ++j) selected[j] = -1;
  }

  const Call& call_;
  const Cache& keys_;
  const Paging& paging_;
  const Index heads_, context_;
  const Matrix queries_, rows_, products_, scores_, selected_;
};

}  // namespace
}  // namespace torch_pypto
