// Hyper-connections: how a block reads from several residual streams, and writes back to them.
#pragma once

#include "stage.h"

namespace torch_pypto {
namespace {

class Streams {
 public:
  explicit Streams(const Setup& setup)
      : call_(setup.call),
        hyper_(call_.hyper),
        count_(hyper_.count),
        width_(hyper_.streams.cols / count_),
        flat_(setup.input(hyper_.mix)),
        mixes_(setup.product(hyper_.mix)),
        scales_(setup.arena.take<float>(setup.chunk)),
        staging_(setup.staging(larger(count_, Index(2)) * width_)) {}

  // take(i, the block's normalised input), for each token.
  template <class Take>
  void read(Team& team, Range tokens, Take take) const {
    mix(team, tokens);
    team.split(tokens.size(), [&](Index i) { take(i, collapse(team, i, tokens.first + i)); });
  }

  // After `read` or `mix` of the same tokens. add_result(i, zeros) adds the block's result.
  template <class AddResult>
  void write(Team& team, Range tokens, AddResult add_result) const {
    team.split(tokens.size(), [&](Index i) {
      float* result = set(own_row(staging_, team), width_, 0);
      add_result(i, result);
      expand(i, tokens.first + i, result, result + width_);
    });
  }

  // The norm comes after the projection, since the streams themselves need no rounding to enter it.
  NEVER_INLINE void mix(Team& team, Range tokens) const {
    team.split(tokens.size(), [&](Index i) {
      const float* flat = stage_row(staging_, team, hyper_.streams, tokens.first + i);
      scales_[i] = inverse_rms(flat, hyper_.streams.cols, call_.eps);
      flat_.fill(i, flat);
    });
    project(team, flat_, tokens.size(), {&mixes_});
  }

 private:
  Elements stream(Index token, Index index) const {
    return elements(hyper_.streams, token) + index * width_;
  }

  // Part 0 is how the streams are read, 1 how they are written, and 2 how they are carried over.
  NEVER_INLINE float* logits(Index i, Index part) const {
    const Index first = part * count_, count = part == 2 ? count_ * count_ : count_;
    float* x = mixes_.result(i, {first, first + count});
    scale_row(x, count, scales_[i] * element_of(elements(hyper_.scale, 0) + part));
    add(x, elements(hyper_.base, 0) + first, count);
    return x;
  }

  NEVER_INLINE float* collapse(const Team& team, Index i, Index token) const {
    const float* reading = logits(i, 0);
    float* x = set(own_row(staging_, team), width_, 0);
    for (Index s = 0; s < count_; ++s)
      add(x, stream(token, s), width_, sigmoid(reading[s]) + hyper_.eps);
    return rms_norm(x, hyper_.norm, call_.eps);
  }

  // Normalises columns and rows in turn, which tends to a doubly stochastic matrix.
  void sinkhorn(float* carry) const {
    for (Index s = 0; s < count_; ++s) softmax(carry + s * count_, count_);
    for (Index at = 0; at < count_ * count_; ++at) carry[at] += hyper_.eps;
    for (Index step = 0; step < 2 * hyper_.sinkhorn_steps - 1; ++step) {
      const Index across = step % 2 ? count_ : 1, along = step % 2 ? 1 : count_;
      for (Index line = 0; line < count_; ++line) {
        float *x = carry + line * across, total = 0;
        for (Index j = 0; j < count_; ++j) total += x[j * along];
        for (Index j = 0; j < count_; ++j) x[j * along] /= total + hyper_.eps;
      }
    }
  }

  NEVER_INLINE void expand(Index i, Index token, float* result, float* sum) const {
    float *writing = logits(i, 1), *carry = logits(i, 2);
    sinkhorn(carry);
    for (Index to = 0; to < count_; ++to) {
      add(set(sum, width_, 0), floats(result), width_, 2 * sigmoid(writing[to]));
      for (Index from = 0; from < count_; ++from)
        add(sum, stream(token, from), width_, carry[from * count_ + to]);
      store_row(elements(call_.out, token) + to * width_, sum, width_);
    }
  }

  const Call& call_;
  const HyperArguments& hyper_;
  const Index count_, width_;
  const Input flat_;
  const Product mixes_;
  float* const scales_;
  const Matrix staging_;
};

}  // namespace
}  // namespace torch_pypto
