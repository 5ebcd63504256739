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
  struct Shared {
    alignas(kCacheLine) Index claimed[2] = {};
  };

  explicit Team(Shared& shared) : shared_(shared) {}

  int rank() const { return rank_; }
  int size() const { return size_; }

  // For small items of equal cost.
  template <class Work>
  void split(Index count, Work work) {
    for (Index i = count * rank_ / size_; i < count * (rank_ + 1) / size_; ++i) work(i);
    barrier();
  }

  // Threads claim runs of items that shrink towards the end, so that streams are long and a
  // thread that was held up does not hold up the rest.
  template <class Work>
  void share(Index count, Index least, Work work) {
    Index* claimed = &shared_.claimed[turn_];
    turn_ ^= 1;
    if (rank_ == 0) shared_.claimed[turn_] = 0;
    for (;;) {
      const Index left = count - __atomic_load_n(claimed, __ATOMIC_RELAXED);
      const Index run = larger(left / (2 * size_), least);
      const Index first = __atomic_fetch_add(claimed, run, __ATOMIC_RELAXED);
      if (first >= count) break;
      work(Range{first, smaller(first + run, count)});
    }
    barrier();
  }

  void barrier() {
#pragma omp barrier
  }

 private:
  Shared& shared_;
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
