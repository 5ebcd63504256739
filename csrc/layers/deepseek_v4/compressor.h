// Compresses groups of tokens into the entries of a cache, as DeepSeek V4 does.
#pragma once

#include "attention/paged.h"
#include "stage.h"

namespace torch_pypto {
namespace {

class Compressor {
 public:
  // With absent arguments it does nothing.
  Compressor(const Setup& setup, const CompressorArguments& compressor)
      : call_(setup.call),
        compressor_(compressor),
        kv_(setup.product(compressor.kv)),
        gate_(setup.product(compressor.gate)),
        rows_(setup.arena.matrix(setup.threads * kRows, compressor.entries.width)) {}

  // To be projected before `keep`.
  const Product* kv() const { return &kv_; }
  const Product* gate() const { return &gate_; }

  void keep(Index i, Index token) const {
    if (!compressor_.kv) return;
    const Index width = kv_.out.cols;
    write_cache(compressor_.states, call_.compressed.states, token, kv_.result(i), 0, width);
    write_cache(compressor_.states, call_.compressed.states, token, gate_.result(i), width, width);
  }

  // Writes the entry of the group that the token closes, if it closes one.
  NEVER_INLINE void close(const Team& team, Index token) const {
    const CompressedArguments& all = call_.compressed;
    if (!compressor_.kv || all.entries.slots[token] < 0) return;
    const Index width = compressor_.entries.width, rate = compressor_.offsets.rows,
                groups = kv_.out.cols / width;
    const auto own = [&](int index) { return row<float>(rows_, team.rank() * kRows + index); };
    float *peaks = set(own(0), rows_.stride, kMinusInfinity),
          *totals = set(own(1), rows_.stride, 0);
    float *sums = set(own(2), rows_.stride, 0), *values = own(3), *gates = own(4);

    // A softmax over the positions for each channel. The first entry has no group before it.
    const Index start = all.states.lengths[token] - groups * rate;
    for (Index j = all.entries.lengths[token] < groups ? rate : 0; j < groups * rate; ++j) {
      const Index half = j / rate * width;
      const Elements state = row_at(compressor_.states, all.states, token, start + j) + half;
      load_row(values, state, width);
      add(load_row(gates, state + kv_.out.cols, width),
          elements(compressor_.offsets, j % rate) + half, width);
      for (Index at = 0; at < width; at += kLanes) {
        const Vec before = load(peaks + at), gate = load(gates + at), peak = kMax(gate, before);
        const Vec shrink = exponential(before - finite_peak(peak));
        const Vec weight = exponential(gate - finite_peak(peak));
        store(peaks + at, peak);
        store(totals + at, load(totals + at) * shrink + weight);
        store(sums + at, load(sums + at) * shrink + weight * load(values + at));
      }
    }
    for (Index at = 0; at < width; ++at) sums[at] = totals[at] == 0 ? 0 : sums[at] / totals[at];
    rotate_tail(rms_norm(sums, compressor_.norm, call_.eps), width, {all.cos, all.sin, token});
    write_cache(compressor_.entries, all.entries, token, sums);
  }

 private:
  static constexpr Index kRows = 5;  // that a thread works in

  const Call& call_;
  const CompressorArguments& compressor_;
  const Product kv_, gate_;
  const Matrix rows_;
};

}  // namespace
}  // namespace torch_pypto
