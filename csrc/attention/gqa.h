// Grouped-query attention with an online softmax, split over tokens and over the context.
#pragma once

#include "attention/kv_block.h"
#include "attention/paged.h"
#include "products/tile.h"
#include "threads/team.h"

namespace torch_pypto {
namespace {

constexpr Index kGroupTokens = 16;  // tokens of one sequence that share a pass over its cache
constexpr Index kLeastSplit = 64;   // positions
constexpr Index kTasksPerThread = 2;

// Some tokens of one sequence against a part of its context, for all heads.
struct AttentionTask {
  Range tokens;
  Range positions;
  Index first_state;  // the running softmax of its rows, ordered [kv_head, token, group]
};

template <class T>
class GqaAttention {
 public:
  GqaAttention(const Call& call, Index chunk, int threads, Arena& arena)
      : call_(call),
        group_(call.heads / call.kv_heads),
        blocks_(ceil_div(call.head_dim, kBlock)),
        thread_rows_(smaller(chunk, kGroupTokens) * call.heads),
        wanted_tasks_(threads > 1 ? threads * kTasksPerThread : 1) {
    // Splitting adds fewer than wanted_tasks_ tasks to those of the groups.
    const Index states = chunk * call.heads + wanted_tasks_ * thread_rows_;
    tasks_ = arena.take<AttentionTask>(chunk + wanted_tasks_);
    task_count_ = arena.take<Index>(1);
    tasks_of_ = arena.take<Range>(chunk);
    peaks_ = arena.take<float>(states);
    totals_ = arena.take<float>(states);
    sums_ = arena.take<Pair>(states * blocks_);
    queries_ = {arena.take<Block<T>>(threads * thread_rows_ * blocks_), blocks_};
    scores_ = arena.take<float>(threads * thread_rows_ * kKvBlockSize);
  }

  // attended[tokens] = attention of query[tokens]. With `q_gated` it holds the gates until then.
  void run(Team& team, Range tokens, const Matrix& query, const Matrix& attended) const {
    if (team.rank() == 0) plan(tokens);
    team.barrier();
    // Later tasks of a prefill are longer, so they go first.
    team.deal(*task_count_, [&](Index i) { attend(tasks_[i], query, team.rank()); });
    team.split(tokens.size() * call_.heads, [&](Index i) {
      const Index token = tokens.first + i / call_.heads, head = i % call_.heads;
      merge(tasks_of_[token - tokens.first], token, head,
            row<T>(attended, token) + head * call_.head_dim);
    });
  }

 private:
  // The tokens from `first` that can share a pass, and all that they see. What they see has no
  // gaps, since block ids are checked only where some token sees them.
  AttentionTask group_from(Index first, Index last) const {
    AttentionTask group{{first, first + 1}, visible(call_.paging, first), 0};
    for (Index& next = group.tokens.last; next < smaller(first + kGroupTokens, last); ++next) {
      const Range seen = visible(call_.paging, next);
      Range& all = group.positions;
      if (call_.paging.sequences[next] != call_.paging.sequences[first]) break;
      if (seen.first > all.last || seen.last < all.first) break;
      all = {smaller(all.first, seen.first), larger(all.last, seen.last)};
    }
    return group;
  }

  void plan(Range tokens) const {
    Index work = 0;
    for (Index token = tokens.first; token < tokens.last;) {
      const AttentionTask group = group_from(token, tokens.last);
      work += group.positions.size();
      token = group.tokens.last;
    }
    const Index split =
        ceil_div(larger(ceil_div(work, wanted_tasks_), kLeastSplit), kKvBlockSize) * kKvBlockSize;
    Index count = 0, states = 0;
    for (Index token = tokens.first; token < tokens.last;) {
      const AttentionTask group = group_from(token, tokens.last);
      const Index first_task = count;
      for (Index at = group.positions.first; at < group.positions.last; at += split) {
        tasks_[count++] = {group.tokens, {at, smaller(at + split, group.positions.last)}, states};
        states += group.tokens.size() * call_.heads;
      }
      for (; token < group.tokens.last; ++token)
        tasks_of_[token - tokens.first] = {first_task, count};
    }
    *task_count_ = count;
  }

  Index row_in(const AttentionTask& task, Index token, Index head) const {
    return (head / group_ * task.tokens.size() + token - task.tokens.first) * group_ +
           head % group_;
  }

  void attend(const AttentionTask& task, const Matrix& query, int rank) const {
    const Packed<T> queries = queries_.from_row(rank * thread_rows_);
    float* scores = scores_ + rank * thread_rows_ * kKvBlockSize;
    for (Index token = task.tokens.first; token < task.tokens.last; ++token) {
      for (Index head = 0; head < call_.heads; ++head) {
        const Index index = row_in(task, token, head), state = task.first_state + index;
        queries.copy(index, row<T>(query, token) + head * call_.head_dim, call_.head_dim);
        peaks_[state] = kMinusInfinity;
        totals_[state] = 0;
        for (Index block = 0; block < blocks_; ++block) sums_[state * blocks_ + block] = Pair{};
      }
    }
    const Index rows = task.tokens.size() * group_;
    const Index sequence = call_.paging.sequences[task.tokens.first];
    KvBlock kv_blocks[2];
    kv_blocks[0].locate(call_, sequence, task.positions);
    for (int turn = 0; kv_blocks[turn].positions.size() > 0; turn ^= 1) {
      const KvBlock& now = kv_blocks[turn];
      kv_blocks[turn ^ 1].locate(call_, sequence, {now.positions.last, task.positions.last});
      for (Index head = 0; head < call_.kv_heads; ++head) {
        const Index state = task.first_state + head * rows;
        KvPrefetcher<T> ahead(call_, kv_blocks[turn ^ 1], head);
        score(now, head, queries.from_row(head * rows), rows, scores, ahead);
        for (Index token = task.tokens.first, i = 0; token < task.tokens.last; ++token) {
          for (const Index last = i + group_; i < last; ++i) {
            weigh(token, now.positions, state + i, scores + i * kKvBlockSize);
          }
        }
        mix(now, head, scores, {0, rows}, sums_ + state * blocks_, ahead);
      }
    }
  }

  // scores[rows, kKvBlockSize] = queries @ keys.T
  void score(const KvBlock& now, Index head, Packed<T> queries, Index rows, float* scores,
             KvPrefetcher<T>& ahead) const {
    const T* keys = head_of<T>(call_.keys, head);
    const Index width = call_.head_dim;
    for (Index first = 0; first < now.positions.size(); first += kTileRows) {
      const T* tile_rows[kTileRows];
      for (int r = 0; r < kTileRows; ++r) {
        tile_rows[r] = keys + now.keys[first + r];
        ahead.step();
      }
      tiles(
          tile_rows, width, queries, 0, rows, [] {},
          [&](Index i, Quad sums) { write(scores + i * kKvBlockSize + first, sums); });
    }
  }

  // Turns one row of scores into weights, and rescales the row's running softmax to match.
  ALWAYS_INLINE void weigh(Index token, Range positions, Index state, float* scores) const {
    const Range seen = visible(call_.paging, token);
    const Index from = seen.first - positions.first;
    const Index to = smaller(seen.last, positions.last) - positions.first;
    const float* mask = call_.mask ? row<float>(call_.mask, token) + positions.first : nullptr;
    Vec lane, scaled[kKvBlockSize / kLanes], top = splat(peaks_[state]);
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    for (Index at = 0; at < kKvBlockSize; at += kLanes, lane += float(kLanes)) {
      Vec v = load(scores + at) * call_.scale;  // lanes from `to` on may hold anything
      if (mask && at < to) v += load(mask + at, to - at);
      v = lane < float(to) ? v : splat(kMinusInfinity);
      v = lane < float(from) ? splat(kMinusInfinity) : v;
      scaled[at / kLanes] = v;
      top = kMax(v, top);
    }
    const float peak = reduce(top, kMax);
    if (peak > peaks_[state]) {
      const Vec shrink = exponential(splat(peaks_[state] - peak));
      Pair* sums = sums_ + state * blocks_;
      for (Index i = 0; i < blocks_; ++i) sums[i] = {sums[i].a * shrink, sums[i].b * shrink};
      totals_[state] *= shrink[0];
      peaks_[state] = peak;
    }
    Vec total{};
    for (Index at = 0; at < kKvBlockSize; at += kLanes) {
      const Vec weights = exponential(scaled[at / kLanes] - (peak > kMinusInfinity ? peak : 0.0f));
      store(scores + at, weights);
      total += weights;
    }
    totals_[state] += reduce(total, kAdd);
  }

  // sums[kRows, kBlocks] += weights[kRows, positions] @ values[positions, kBlocks]
  template <int kRows, int kBlocks, class Widen>
  ALWAYS_INLINE void mix_tile(const KvBlock& now, const T* values, const float* weights, Pair* sums,
                              KvPrefetcher<T>& ahead, Widen widen_block) const {
    Pair held[kRows][kBlocks];
    for (int r = 0; r < kRows; ++r) {
      for (int b = 0; b < kBlocks; ++b) held[r][b] = sums[r * blocks_ + b];
    }
    for (Index i = 0; i < now.positions.size(); ++i) {
      ahead.step();
#pragma GCC unroll 4
      for (int b = 0; b < kBlocks; ++b) {
        const Pair value = widen_block(values + now.values[i] + b * kBlock);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          held[r][b].a += value.a * weights[r * kKvBlockSize + i];
          held[r][b].b += value.b * weights[r * kKvBlockSize + i];
        }
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int b = 0; b < kBlocks; ++b) sums[r * blocks_ + b] = held[r][b];
    }
  }

  // Covers a head from element `at` with the widest tiles that fit.
  template <int kRows, int kBlocks>
  ALWAYS_INLINE void mix_rows(const KvBlock& now, const T* values, const float* weights, Pair* sums,
                              Index at, KvPrefetcher<T>& ahead) const {
    const Index width = call_.head_dim;
    for (; at + kBlocks * kBlock <= width; at += kBlocks * kBlock) {
      mix_tile<kRows, kBlocks>(now, values + at, weights, sums + at / kBlock, ahead,
                               [](const T* from) { return widen(from); });
    }
    if constexpr (kBlocks > 1) {
      mix_rows<kRows, kBlocks / 2>(now, values, weights, sums, at, ahead);
    } else if (at < width) {
      mix_tile<kRows, 1>(now, values + at, weights, sums + at / kBlock, ahead,
                         [=](const T* from) { return widen(Tail<T>(from, width - at).elements); });
    }
  }

  template <int kRows = kTileTokens>
  void mix(const KvBlock& now, Index head, const float* scores, Range rows, Pair* sums,
           KvPrefetcher<T>& ahead) const {
    constexpr int kBlocks = kRows <= kTileTokens / 2 ? 4 : 2;
    for (; rows.size() >= kRows; rows.first += kRows) {
      mix_rows<kRows, kBlocks>(now, head_of<T>(call_.values, head),
                               scores + rows.first * kKvBlockSize, sums + rows.first * blocks_, 0,
                               ahead);
    }
    if constexpr (kRows > 1) mix<kRows - 1>(now, head, scores, rows, sums, ahead);
  }

  // Joins the parts of one head's context. A token that sees nothing gets zeros.
  void merge(Range tasks, Index token, Index head, T* out) const {
    const auto state_in = [&](Index i) {
      return tasks_[i].first_state + row_in(tasks_[i], token, head);
    };
    float peak = kMinusInfinity, total = 0;
    for (Index i = tasks.first; i < tasks.last; ++i) peak = larger(peaks_[state_in(i)], peak);
    for (Index i = tasks.first; i < tasks.last; ++i) {
      float& share = peaks_[state_in(i)];  // from here on, the part's weight in the whole
      share = peak > kMinusInfinity ? exponential(splat(share - peak))[0] : 0.0f;
      total += share * totals_[state_in(i)];
    }
    const float scale = total == 0 ? 0.0f : 1.0f / total;
    for (Index block = 0; block < blocks_; ++block) {
      Pair sum{};
      for (Index i = tasks.first; i < tasks.last; ++i) {
        const Index state = state_in(i);
        sum.a += sums_[state * blocks_ + block].a * peaks_[state];
        sum.b += sums_[state * blocks_ + block].b * peaks_[state];
      }
      const Index at = block * kBlock, count = smaller<Index>(kBlock, call_.head_dim - at);
      if (call_.q_gated) {
        const Pair gate = widen(Tail<T>(out + at, count).elements);
        sum = {sum.a * gate.a, sum.b * gate.b};
      }
      T rounded[kBlock];
      narrow(rounded, Pair{sum.a * scale, sum.b * scale});
      __builtin_memcpy(out + at, rounded, count * sizeof(T));
    }
  }

  const Call& call_;
  const Index group_;        // query heads for each KV head
  const Index blocks_;       // in a head
  const Index thread_rows_;  // the most query rows in a task
  const Index wanted_tasks_;
  AttentionTask* tasks_;
  Index* task_count_;
  Range* tasks_of_;  // for each token of the chunk
  float* peaks_;
  float* totals_;
  Pair* sums_;
  Packed<T> queries_;
  float* scores_;
};

}  // namespace
}  // namespace torch_pypto
