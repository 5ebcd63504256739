// A few consecutive positions of a sequence in the paged cache, and prefetching them.
#pragma once

#include "threads/team.h"
#include "vectors/prefetch.h"

namespace torch_pypto {
namespace {

constexpr Index kKvBlockSize = 32;  // positions between updates of the softmax

template <class T>
ALWAYS_INLINE const T* head_of(const Cache& cache, Index head) {
  return static_cast<const T*>(cache.data) + head * cache.head_stride;
}

struct KvBlock {
  Range positions;
  // Offsets into a head of each cache. Past the end, the last position repeats.
  Index keys[kKvBlockSize];
  Index values[kKvBlockSize];

  // Becomes the start of `wanted`.
  void locate(const Call& call, Index sequence, Range wanted) {
    const Paging& paging = call.paging;
    const Index* pages = paging.table + sequence * paging.table_width;
    positions = {wanted.first, smaller(wanted.first + kKvBlockSize, wanted.last)};
    Index page = wanted.first / paging.page_size, offset = wanted.first % paging.page_size;
    for (Index i = 0; i < kKvBlockSize && positions.size() > 0; ++i) {
      keys[i] = pages[page] * call.keys.page_stride + offset * call.keys.token_stride;
      values[i] = pages[page] * call.values.page_stride + offset * call.values.token_stride;
      if (i + 1 < positions.size() && ++offset == paging.page_size) ++page, offset = 0;
    }
  }
};

// Prefetches the `part`th of kv_heads equal parts of a block, in the order of memory, a head's row
// at each step. Requests in bursts would stall the core instead of overlapping its arithmetic.
template <class T>
class KvPrefetcher {
 public:
  KvPrefetcher(const Call& call, const KvBlock& next, Index part)
      : count_(next.positions.size() > 0 ? 2 * kKvBlockSize : 0),
        bytes_(call.head_dim * sizeof(T)) {
    const bool by_token = call.keys.head_stride < call.keys.token_stride;
    Index position = by_token ? part * kKvBlockSize / call.kv_heads : 0;
    Index head = by_token ? part * kKvBlockSize % call.kv_heads : part;
    for (Index i = 0; i < count_; i += 2) {
      rows_[i] = head_of<T>(call.keys, head) + next.keys[position];
      rows_[i + 1] = head_of<T>(call.values, head) + next.values[position];
      if (!by_token) {
        ++position;
      } else if (++head == call.kv_heads) {
        ++position, head = 0;
      }
    }
  }

  ALWAYS_INLINE void step() {
    if (count_ > done_) prefetch(std::uintptr_t(rows_[done_++]), bytes_);
  }

 private:
  const int count_, bytes_;
  int done_ = 0;
  const T* rows_[2 * kKvBlockSize];
};

}  // namespace
}  // namespace torch_pypto
