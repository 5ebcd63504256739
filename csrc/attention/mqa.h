// Multi-query attention in which one row for each position is both key and value. It has an online
// softmax, and is split over tokens and over the rows that each sees.
#pragma once

#include "attention/paged.h"
#include "products/outer.h"
#include "stage.h"

namespace torch_pypto {
namespace {

constexpr Index kMqaChunkTokens = 64;  // a token's queries and sums take hundreds of KB
constexpr Index kGathered = 64;        // rows between updates of the softmax

// Where one position lies.
struct Found {
  Elements row, key_tail;
};

// Rows that tokens attend to: all that they see of a cache, or those among them that are selected.
struct Source {
  Cache cache;
  Cache key_tail;  // the rest of the key, where that is wider than the value
  Paging paging;
  Unchecked selected;  // from the chunk's first token
  Matrix mask;

  Index candidates(Index token) const {
    return !cache ? 0 : selected ? selected.cols : visible(paging, token).size();
  }

  // -1 where the candidate is not seen.
  Index position(Range tokens, Index i, Index candidate) const {
    const Range seen = visible(paging, tokens.first + i);
    const Index at = selected ? index_at(selected, i, candidate) : seen.first + candidate;
    return at >= seen.first && at < seen.last ? at : -1;
  }

  Found find(Index token, Index position) const {
    return {row_at(cache, paging, token, position), row_at(key_tail, paging, token, position)};
  }
};

class MqaAttention {
 public:
  using Sources = Source[2];

  explicit MqaAttention(const Setup& setup)
      : call_(setup.call),
        chunk_(call_.stages.attention ? setup.chunk : 0),
        value_width_(call_.latent.cache.width),
        key_width_(value_width_ + call_.latent.rope_cache.width),
        wanted_tasks_(setup.threads),
        first_tasks_(setup.arena.take<Index>(chunk_ + 1)),
        queries_(setup.arena.matrix(chunk_ * key_width_, call_.heads)),
        // Splitting adds fewer than wanted_tasks_ tasks to those of the tokens.
        states_(setup.arena.matrix((chunk_ + wanted_tasks_) * state_rows(), call_.heads)),
        rows_(setup.arena.matrix(setup.threads * kGathered, key_width_)),
        scores_(setup.arena.matrix(setup.threads * kGathered, call_.heads)) {}

  // Both are fp32, and have a row for each token of the chunk, which its heads divide equally.
  NEVER_INLINE void run(Team& team, Range tokens, const Sources& sources, const Matrix& query,
                        const Matrix& out) const {
    const Index vectors = ceil_div(call_.heads, kLanes);
    if (team.rank() == 0) plan(tokens, sources);
    team.split(tokens.size() * vectors, [&](Index item) {
      const Index i = item / vectors;
      heads_to_lanes(from_row(queries_, i * key_width_), key_width_, row<float>(query, i),
                     query.cols / call_.heads, item % vectors * kLanes);
    });
    team.deal(first_tasks_[tokens.size()],
              [&](Index task) { attend(team, tokens, sources, task); });
    team.split(tokens.size() * vectors, [&](Index item) {
      merge(item / vectors, item % vectors * kLanes, row<float>(out, item / vectors));
    });
  }

 private:
  // The running softmax of one task, with a column for each head.
  struct State {
    float *peaks, *totals;
    Matrix sums;
  };

  Index state_rows() const { return 2 + value_width_; }

  State state_of(Index task) const {
    const Index first = task * state_rows();
    return {row<float>(states_, first), row<float>(states_, first + 1),
            from_row(states_, first + 2)};
  }

  static Index candidates(const Sources& sources, Index token) {
    return sources[0].candidates(token) + sources[1].candidates(token);
  }

  void plan(Range tokens, const Sources& sources) const {
    Index work = 0;
    for (Index token = tokens.first; token < tokens.last; ++token)
      work += candidates(sources, token);
    const Index split = larger(ceil_div(work, wanted_tasks_), kGathered);
    first_tasks_[0] = 0;
    for (Index i = 0; i < tokens.size(); ++i) {
      first_tasks_[i + 1] =
          first_tasks_[i] + ceil_div(candidates(sources, tokens.first + i), split);
    }
  }

  void attend(const Team& team, Range tokens, const Sources& sources, Index task) const {
    Index i = 0;
    while (task >= first_tasks_[i + 1]) ++i;
    const Index token = tokens.first + i, all = candidates(sources, token);
    const Index part = task - first_tasks_[i], parts = first_tasks_[i + 1] - first_tasks_[i];
    const Index in_first = sources[0].candidates(token), last = all * (part + 1) / parts;
    const Matrix rows = from_row(rows_, team.rank() * kGathered);
    const Matrix scores = from_row(scores_, team.rank() * kGathered);
    const State state = state_of(task);
    set(state.peaks, states_.stride, kMinusInfinity);
    set(state.totals, states_.stride, 0);
    clear(state.sums, value_width_);

    for (Index next = all * part / parts; next < last;) {
      float biases[kGathered];
      Found found[kGathered];
      Index count = 0;
      for (; next < last && count < kGathered; ++next) {
        const Source& source = sources[next >= in_first];
        const Index position =
            source.position(tokens, i, next >= in_first ? next - in_first : next);
        if (position < 0) continue;
        biases[count] = source.mask ? row<float>(source.mask, token)[position] : 0;
        if (biases[count] != kMinusInfinity) found[count++] = source.find(token, position);
      }
      gather(found, count, rows);
      clear(scores, count);
      multiply_add(scores, count, by_row(rows), from_row(queries_, i * key_width_), key_width_);
      for (Index head = 0; head < call_.heads; head += kLanes)
        weigh(scores, biases, count, state, head);
      multiply_add(state.sums, value_width_, by_column(rows), scores, count);
    }
  }

  void gather(const Found* found, Index count, const Matrix& rows) const {
    constexpr Index kRowsAhead = 8;  // rows; the processor cannot guess where selected ones lie
    const Index tail_width = key_width_ - value_width_;
    for (Index r = -kRowsAhead; r < count; ++r) {
      if (r + kRowsAhead < count) {
        prefetch_row(found[r + kRowsAhead].row, value_width_);
        prefetch_row(found[r + kRowsAhead].key_tail, tail_width);
      }
      if (r < 0) continue;
      load_row(row<float>(rows, r), found[r].row, value_width_);
      load_row(row<float>(rows, r) + value_width_, found[r].key_tail, tail_width);
    }
  }

  // Turns a vector of heads' scores into weights, and rescales their running softmax to match.
  void weigh(const Matrix& scores, const float* biases, Index count, const State& state,
             Index head) const {
    const Vec before = load(state.peaks + head);
    Vec peak = before, total{};
    for (Index r = 0; r < count; ++r) {
      float* at = row<float>(scores, r) + head;
      const Vec score = load(at) * call_.scale + biases[r];
      store(at, score);
      peak = kMax(score, peak);
    }
    for (Index r = 0; r < count; ++r) {
      float* at = row<float>(scores, r) + head;
      const Vec weight = exponential(load(at) - finite_peak(peak));
      store(at, weight);
      total += weight;
    }
    const Vec shrink = exponential(before - finite_peak(peak));
    store(state.peaks + head, peak);
    store(state.totals + head, load(state.totals + head) * shrink + total);
    float* sums = row<float>(state.sums, 0) + head;
    for (Index d = 0, stride = states_.stride, width = value_width_; d < width;
         ++d, sums += stride) {
      store(sums, load(sums) * shrink);
    }
  }

  // Joins the parts of a vector of heads, and their sinks. A token that sees nothing gets zeros.
  void merge(Index i, Index head, float* out) const {
    const Range tasks{first_tasks_[i], first_tasks_[i + 1]};
    const Index heads = smaller<Index>(kLanes, call_.heads - head);
    float sinks[kLanes];
    set(sinks, kLanes, kMinusInfinity);
    if (call_.latent.sinks) load_row(sinks, elements(call_.latent.sinks, 0) + head, heads);
    Vec peak = load(sinks);
    for (Index task = tasks.first; task < tasks.last; ++task)
      peak = kMax(load(state_of(task).peaks + head), peak);
    Vec total = exponential(load(sinks) - finite_peak(peak));
    for (Index task = tasks.first; task < tasks.last; ++task) {
      const State state = state_of(task);
      const Vec share = exponential(load(state.peaks + head) - finite_peak(peak));
      store(state.peaks + head, share);  // from here on, the part's weight in the whole
      total += share * load(state.totals + head);
    }
    const Vec scale = total == 0 ? Vec{} : 1.0f / total;
    for (Index d = 0; d < value_width_; ++d) {
      Vec sum{};
      for (Index task = tasks.first; task < tasks.last; ++task) {
        const State state = state_of(task);
        sum += load(row<float>(state.sums, d) + head) * load(state.peaks + head);
      }
      sum *= scale;
      for (Index lane = 0; lane < heads; ++lane) out[(head + lane) * value_width_ + d] = sum[lane];
    }
  }

  const Call& call_;
  const Index chunk_, value_width_, key_width_, wanted_tasks_;
  Index* const first_tasks_;  // of each token of the chunk, and then their number
  const Matrix queries_;      // [chunk * key_width, heads]
  const Matrix states_;
  const Matrix rows_, scores_;
};

}  // namespace
}  // namespace torch_pypto
