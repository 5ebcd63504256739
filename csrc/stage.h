// What the stages of an op have in common.
#pragma once

#include "products/project.h"
#include "vectors/pointwise.h"

namespace torch_pypto {
namespace {

constexpr Index kChunkTokens = 256;  // bounds the scratch memory of a long prefill

// A stage reserves its scratch memory when it is made, and then takes a chunk of tokens at a time.
// `i` counts within the chunk, and `token` within the call.
struct Setup {
  const Call& call;
  Index chunk;
  int threads;
  Arena& arena;

  Product product(const Weight& weight) const { return {weight, chunk, arena}; }

  template <class... Readers>
  Input input(const Readers&... readers) const {
    return Input::whole(call.dtype, chunk, arena, readers...);
  }

  // Room for one row for each thread.
  Matrix staging(Index width) const { return arena.matrix(threads, width); }
};

inline float* own_row(const Matrix& staging, const Team& team) {
  return row<float>(staging, team.rank());
}

inline float* stage_row(const Matrix& staging, const Team& team, const Matrix& from, Index index) {
  return load_row(own_row(staging, team), elements(from, index), from.cols);
}

}  // namespace
}  // namespace torch_pypto
