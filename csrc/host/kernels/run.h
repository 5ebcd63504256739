// Finds the op that each call is, and has one team of threads walk them all.
#pragma once

#include "head.h"
#include "hyper.h"
#include "latent_layer.h"
#include "layer.h"

namespace torch_pypto {
namespace {

// Takes the op's scratch memory from `arena`. With a team, also does this thread's part of the op.
template <class Op>
NEVER_INLINE void walk_as(const Call& call, int threads, Arena& arena, Team* team) {
  const Op op({call, smaller(call.tokens, Op::most_tokens(call)), threads, arena});
  if (team) op.run(*team);
}

NEVER_INLINE void walk(const Call& call, int threads, Arena& arena, Team* team) {
  if (call.hyper.streams) {
    if (call.latent.cache) return walk_as<HyperAttention>(call, threads, arena, team);
    if (call.mixture.router) return walk_as<HyperMixture>(call, threads, arena, team);
    return walk_as<HyperHead>(call, threads, arena, team);
  }
  if (call.latent.cache || call.indexer.cache)
    return walk_as<LatentLayer>(call, threads, arena, team);
  if (call.head) return walk_as<Head>(call, threads, arena, team);
  with_type(call.dtype,
            [&](auto element) { walk_as<Layer<decltype(element)>>(call, threads, arena, team); });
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
