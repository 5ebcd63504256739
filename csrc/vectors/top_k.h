// Top-k without sorting.
#pragma once

#include "vectors/vector.h"

namespace torch_pypto {
namespace {

using Ranks = std::int32_t __attribute__((vector_size(kLanes * 4)));

constexpr std::int32_t kHighestRank = __INT32_MAX__;

// Integers in the order of the scores. NaN is the highest, as in torch.topk.
ALWAYS_INLINE Ranks ranks_of(Vec scores) {
  const Ranks bits = Ranks(scores), ranks = bits ^ ((bits >> 31) & kHighestRank);
  return scores != scores ? Ranks{} + kHighestRank : ranks;
}

inline Index count_from(const float* ranks, Index count, std::int32_t least) {
  Ranks found{};
  for (Index at = 0; at < count; at += kLanes) found -= read<Ranks>(ranks + at) >= least;
  Index total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += found[lane];
  return total;
}

// Writes where the `wanted` largest scores above -inf are, in rising order, and returns how many
// there are. The earliest win a tie. It overwrites the scores, up to the end of their last vector.
NEVER_INLINE Index select_largest(float* scores, Index count, Index wanted, std::int32_t* where) {
  for (Index at = count; at % kLanes; ++at) scores[at] = kMinusInfinity;
  for (Index at = 0; at < count; at += kLanes) write(scores + at, ranks_of(load(scores + at)));

  // Bisects for the highest threshold that enough scores reach.
  Index low = ranks_of(splat(kMinusInfinity))[0] + 1, high = Index(kHighestRank) + 1;
  Index reached = count_from(scores, count, low), above = 0;
  while (reached > wanted && high - low > 1) {
    const Index middle = low + (high - low) / 2, found = count_from(scores, count, middle);
    if (found >= wanted) {
      low = middle, reached = found;
    } else {
      high = middle, above = found;
    }
  }
  Index taken = 0, ties = reached > wanted ? wanted - above : reached;
  for (Index at = 0; at < count; ++at) {
    const std::int32_t rank = read<std::int32_t>(scores + at);
    if (rank > low || (rank == low && ties-- > 0)) where[taken++] = at;
  }
  return taken;
}

}  // namespace
}  // namespace torch_pypto
