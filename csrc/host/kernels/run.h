// Finds the op that a call is, and has one team of threads walk it.
#pragma once

#include "head.h"
#include "hyper.h"
#include "latent_layer.h"
#include "layer.h"

namespace torch_pypto {
namespace {

template <class Op>
NEVER_INLINE Op make(const Call& call, int threads, Arena& arena) {
  return Op({call, smaller(call.tokens, Op::most_tokens(call)), threads, arena});
}

template <class Op>
void run_as(const Call& call, int threads) {
  Arena measure;
  make<Op>(call, threads, measure);
  measure.take<Team::Progress>(threads);
  Arena arena(scratch_memory(measure.used()));
  const Op op = make<Op>(call, threads, arena);
  Team::Progress* progress = arena.take<Team::Progress>(threads);
  for (int rank = 0; rank < threads; ++rank) progress[rank] = {};
  Barrier::State barrier;
#pragma omp parallel num_threads(threads)
  {
    Team team(progress, &barrier);
    op.run(team);
  }
}

void run(const Call& call, int threads) {
  if (call.hyper.streams) {
    if (call.latent.cache) return run_as<HyperAttention>(call, threads);
    if (call.mixture.router) return run_as<HyperMixture>(call, threads);
    return run_as<HyperHead>(call, threads);
  }
  if (call.latent.cache || call.indexer.cache) return run_as<LatentLayer>(call, threads);
  if (call.head) return run_as<Head>(call, threads);
  with_type(call.dtype, [&](auto element) { run_as<Layer<decltype(element)>>(call, threads); });
}

}  // namespace
}  // namespace torch_pypto
