// The threads that walk one call together, and the scratch memory that they share.
#pragma once

#include <omp.h>

#include "vector.h"

namespace torch_pypto {
namespace {

struct Range {
  Index first, last;

  Index size() const { return last - first; }
};

// One thread's view of the team. Every thread calls the same loops in the same order, and each
// loop ends with a barrier.
class Team {
 public:
  // How much of one thread's share is taken. Loops use the two counts in turn.
  struct alignas(kCacheLine) Progress {
    Index taken[2];
  };

  // `progress` starts as zeros, with an entry for each thread.
  explicit Team(Progress* progress) : progress_(progress) {}

  int rank() const { return rank_; }
  int size() const { return size_; }

  // For small items of equal cost.
  template <class Work>
  void split(Index count, Work work) {
    for (Index i = count * rank_ / size_; i < count * (rank_ + 1) / size_; ++i) work(i);
    barrier();
  }

  // work(owner, i) for i in [0, each), for every thread as the owner. A thread goes through its own
  // share in order, so that its streams of memory are long, and then helps with the others', so
  // that one which was held up does not hold up the rest.
  template <class Work>
  void share(Index each, Work work) {
    const int turn = turn_;
    turn_ ^= 1;
    progress_[rank_].taken[turn_] = 0;
    for (int helped = 0; helped < smaller(size_, kMostHelped); ++helped) {
      const int owner = (rank_ + helped) % size_;
      Index* taken = &progress_[owner].taken[turn];
      for (Index i; (i = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < each;) work(owner, i);
    }
    barrier();
  }

  void barrier() {
#pragma omp barrier
  }

 private:
  static constexpr int kMostHelped =
      8;  // asking every thread of a large team costs more than it saves

  Progress* progress_;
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
    used_ += ceil_div(count * Index(sizeof(T)), kCacheLine) * kCacheLine;
    return piece;
  }

  template <class T>
  Matrix matrix(Index rows, Index cols) {
    const Index stride = (ceil_div(cols * Index(sizeof(T)), kCacheLine) | 1) * kCacheLine;
    return {take<char>(rows * stride), rows, cols, stride / Index(sizeof(T))};
  }

 private:
  char* base_;
  Index used_ = 0;
};

}  // namespace
}  // namespace torch_pypto
