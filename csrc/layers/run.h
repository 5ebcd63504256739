// One team of threads walks a list of calls.
#pragma once

#include "layers/deepseek_v4/blocks.h"
#include "layers/gated_delta/layer.h"
#include "layers/gqa/layer.h"
#include "layers/linear.h"
#include "layers/mla/layer.h"

namespace torch_pypto {
namespace {

// Takes the op's scratch memory from `arena`. With a team, also does this thread's part of the op.
template <class Op>
NEVER_INLINE void walk_as(const Call& call, int threads, Arena& arena, Team* team) {
  const Op op({call, smaller(call.tokens, Op::most_tokens(call)), threads, arena});
  if (team) op.run(*team);
}

NEVER_INLINE void walk(const Call& call, int threads, Arena& arena, Team* team) {
  switch (call.kernel) {
    case Kernel::kLinear:
      return walk_as<Linear>(call, threads, arena, team);
    case Kernel::kGqaLayer:
      return with_type(call.dtype, [&](auto element) {
        walk_as<GqaLayer<decltype(element)>>(call, threads, arena, team);
      });
    case Kernel::kMlaLayer:
      return walk_as<MlaLayer>(call, threads, arena, team);
    case Kernel::kHyperAttention:
      return walk_as<HyperAttention>(call, threads, arena, team);
    case Kernel::kHyperMoe:
      return walk_as<HyperMoe>(call, threads, arena, team);
    case Kernel::kHyperBlock:
      return walk_as<HyperBlock>(call, threads, arena, team);
    case Kernel::kHyperWrite:
      return walk_as<HyperWrite>(call, threads, arena, team);
    case Kernel::kHyperHead:
      return walk_as<HyperHead>(call, threads, arena, team);
    case Kernel::kDeltaLayer:
      return walk_as<DeltaLayer>(call, threads, arena, team);
  }
}

// An op ends with a barrier, so the next one can have the same scratch memory.
void run(const Call* const* calls, Index count, int threads) {
  Index bytes = 0;
  for (Index i = 0; i < count; ++i) {
    Arena measure;
    measure.take<Team::Progress>(threads);
    walk(*calls[i], threads, measure, nullptr);
    bytes = larger(bytes, measure.used());
  }
  Arena shared(scratch_memory(bytes));
  Team::Progress* progress = shared.take<Team::Progress>(threads);
  for (int rank = 0; rank < threads; ++rank) progress[rank] = {};
  Barrier::State barrier;
#pragma omp parallel num_threads(threads)
  {
    Team team(progress, &barrier);
    for (Index i = 0; i < count; ++i) {
      team.set_next_call(i + 1 < count ? calls[i + 1] : nullptr);
      Arena arena = shared;
      walk(*calls[i], threads, arena, &team);
    }
  }
}

}  // namespace
}  // namespace torch_pypto
