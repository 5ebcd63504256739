// What a thread does while it waits for the others.
#pragma once

#include "vectors/prefetch.h"

namespace torch_pypto {
namespace {

// Prefetches the first bytes that this thread will read of the next weight. A core can keep only so
// many requests in flight, so time in which it makes none is lost for good.
class WeightPrefetcher {
 public:
  WeightPrefetcher() = default;

  WeightPrefetcher(const Matrix& weight, int rank, int threads) {
    stream_bytes_ =
        ceil_div(weight.rows, kMemoryStreams * threads) * weight.stride * size_of(weight.dtype);
    next_ = std::uintptr_t(weight.data) + rank * kMemoryStreams * stream_bytes_;
    end_ = next_ + smaller(stream_bytes_, kMostBytes);
  }

  // False if there is nothing left to prefetch.
  bool step() {
    if (next_ >= end_) return false;
    for (int r = 0; r < kMemoryStreams; ++r) prefetch(next_ + r * stream_bytes_, kCacheLine);
    next_ += kCacheLine;
    return true;
  }

 private:
  static constexpr Index kMostBytes = 64 << 10;  // of a stream: all four fit in L2

  std::uintptr_t next_ = 0, end_ = 0;
  Index stream_bytes_ = 0;
};

}  // namespace
}  // namespace torch_pypto
