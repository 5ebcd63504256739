// What a thread does while it waits for the others.
#pragma once

#include "tile.h"

namespace torch_pypto {
namespace {

// Requests the first bytes that this thread will read of the next weight. A core can keep only so
// many requests in flight, so time in which it makes none is lost for good.
class HeadStart {
 public:
  HeadStart() = default;

  // The streams are those of `project_panel`.
  HeadStart(const Matrix& weight, int rank, int threads) {
    stream_bytes_ =
        ceil_div(weight.rows, kTileRows * threads) * weight.stride * size_of(weight.dtype);
    next_ = std::uintptr_t(weight.data) + rank * kTileRows * stream_bytes_;
    end_ = next_ + smaller(stream_bytes_, kMostBytes);
  }

  // False if there is nothing left to request.
  bool step() {
    if (next_ >= end_) return false;
    for (int r = 0; r < kTileRows; ++r) request(next_ + r * stream_bytes_, kCacheLine);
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
