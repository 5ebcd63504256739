// The threads that walk one call together, and the scratch memory that they share.
#pragma once

#include <omp.h>
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include "threads/barrier.h"

namespace torch_pypto {
namespace {

struct Range {
  Index first, last;

  Index size() const { return last - first; }
};

// work(chunk) for each run of at most `size` tokens.
template <class Work>
ALWAYS_INLINE void in_chunks(Index tokens, Index size, Work work) {
  for (Index first = 0; first < tokens; first += size)
    work(Range{first, smaller(first + size, tokens)});
}

// One thread's view of the team. Every thread calls the same loops in the same order, and each
// loop ends with a barrier.
class Team {
 public:
  // How much of one thread's share is taken. Loops use the two counts in turn.
  struct alignas(kCacheLine) Progress {
    Index taken[2];
  };

  // `progress` starts as zeros, with an entry for each thread.
  Team(Progress* progress, Barrier::State* state) : progress_(progress), barrier_(state) {}

  int rank() const { return rank_; }
  int size() const { return size_; }

  // For small items of equal cost.
  template <class Work>
  void split(Index count, Work work) {
    for (Index i = count * rank_ / size_; i < count * (rank_ + 1) / size_; ++i) work(i);
    barrier();
  }

  // work(owner, i) for i in [0, per_thread), for every thread as the owner. A thread goes through
  // its own share in order, so that its streams of memory are long, and then helps with the
  // others', so that one which was held up does not hold up the rest.
  template <class Work>
  void share(Index per_thread, Work work) {
    const int turn = turn_;
    turn_ ^= 1;
    progress_[rank_].taken[turn_] = 0;
    for (int helped = 0; helped < smaller(size_, kMostHelped); ++helped) {
      const int owner = (rank_ + helped) % size_;
      Index* taken = &progress_[owner].taken[turn];
      for (Index i; (i = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < per_thread;)
        work(owner, i);
    }
    barrier();
  }

  // work(i) for i in [0, count), for items of uneven cost. They are dealt round, the last first.
  template <class Work>
  void deal(Index count, Work work) {
    share(ceil_div(count, size_), [&](int owner, Index turn) {
      const Index i = count - 1 - turn * size_ - owner;
      if (i >= 0) work(i);
    });
  }

  void barrier() { barrier_.wait(size_, prefetcher_); }

  // Names the projection to prefetch at the coming barriers. It may be absent.
  void prefetch(const Weight& next) { prefetcher_ = {next.values, rank_, size_}; }

  // The call after the current one, or null.
  void set_next_call(const Call* call) { next_call_ = call; }
  void prefetch_next_call() {
    if (!next_call_) return;
    const Call& next = *next_call_;
    prefetch(next.linear ? next.linear : next.delta.qkv ? next.delta.qkv : next.q);
  }

 private:
  // Asking every thread of a large team costs more than it saves.
  static constexpr int kMostHelped = 8;

  Progress* progress_;
  Barrier barrier_;
  WeightPrefetcher prefetcher_;
  const Call* next_call_ = nullptr;
  const int rank_ = omp_get_thread_num();
  const int size_ = omp_get_num_threads();
  int turn_ = 0;
};

// Hands out pieces of one allocation. With no base it only measures.
class Arena {
 public:
  explicit Arena(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  Index used() const { return used_; }

  template <class T>
  T* take(Index count) {
    T* piece = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    const Index bytes = ceil_div(count * Index(sizeof(T)), kCacheLine) * kCacheLine;
    used_ += bytes;
#if defined(__SANITIZE_ADDRESS__)
    // To the sanitizer the arena is one block, so each piece is followed by a gap that it guards.
    constexpr Index kGap = 4 * kCacheLine;
    if (base_) {
      ASAN_UNPOISON_MEMORY_REGION(piece, bytes);
      ASAN_POISON_MEMORY_REGION(base_ + used_, kGap);
    }
    used_ += kGap;
#endif
    return piece;
  }

  // Rows are whole cache lines, so a vector that starts within one lies within it.
  NEVER_INLINE Matrix matrix(Index rows, Index cols, Dtype dtype = Dtype::kFloat32) {
    const Index stride = (ceil_div(cols * size_of(dtype), kCacheLine) | 1) * kCacheLine;
    return {take<char>(rows * stride), rows, cols, stride / size_of(dtype), dtype};
  }

 private:
  char* base_;
  Index used_ = 0;
};

}  // namespace
}  // namespace torch_pypto
