// Where the threads of a team wait for each other.
#pragma once

#include "threads/weight_prefetcher.h"

namespace torch_pypto {
namespace {

// One thread's view of it. OpenMP's barrier makes a system call each time, which takes longer than
// most waits of a decode step. So a small team spins first. If one thread tires of that, they all
// go on to OpenMP's, which knows whether to sleep.
class Barrier {
 public:
  // Counts arrivals in its low half, and in its high half the waits that were handed to OpenMP.
  struct alignas(kCacheLine) State {
    std::uint64_t counts = 0;
  };

  explicit Barrier(State* state) : counts_(&state->counts) {}

  NEVER_INLINE void wait(int threads, WeightPrefetcher& meanwhile) {
    if (threads == 1 || (threads <= kMostSpinning && spin(threads, meanwhile))) return;
#pragma omp barrier
    ++handed_over_;
  }

 private:
  static constexpr int kMostSpinning = 8, kSpins = 256;

  // Whether all have arrived. The answer is the same for every thread.
  bool spin(int threads, WeightPrefetcher& meanwhile) {
    expected_ += threads;
    std::uint64_t seen = __atomic_add_fetch(counts_, 1, __ATOMIC_ACQ_REL);
    for (int spins = 0;; seen = __atomic_load_n(counts_, __ATOMIC_ACQUIRE)) {
      const std::uint32_t arrived = seen;
      if (arrived > expected_) return true;  // another thread is at the next barrier already
      if (seen >> 32 > handed_over_) return false;
      if (arrived == expected_) return true;
      if (meanwhile.step()) continue;
      if (spins++ >= kSpins &&
          __atomic_compare_exchange_n(counts_, &seen, seen + (std::uint64_t(1) << 32), false,
                                      __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
        return false;
      }
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  std::uint64_t* counts_;
  std::uint32_t expected_ = 0, handed_over_ = 0;
};

}  // namespace
}  // namespace torch_pypto
