// The ops of DeepSeek V4: a block between a read of the streams and a write to them.
#pragma once

#include "layers/deepseek_v4/attention.h"
#include "layers/deepseek_v4/streams.h"
#include "layers/feed_forward.h"

namespace torch_pypto {
namespace {

class HyperAttention {
 public:
  explicit HyperAttention(const Setup& setup)
      : tokens_(setup.call.tokens), chunk_(setup.chunk), streams_(setup), block_(setup) {}

  static Index most_tokens(const Call&) { return kMqaChunkTokens; }

  void run(Team& team) const {
    const auto take = [&](Index i, float* normed) { block_.take(i, normed); };
    // A token may see later tokens of the same call, so all the caches are written first.
    in_chunks(tokens_, chunk_, [&](Range tokens) {
      streams_.read(team, tokens, take);
      block_.remember(team, tokens);
    });
    block_.close_groups(team);
    in_chunks(tokens_, chunk_, [&](Range tokens) {
      if (tokens_ > chunk_) streams_.read(team, tokens, take);
      block_.run(team, tokens);
      streams_.write(team, tokens, [&](Index i, float* sum) { block_.add_result(i, sum); });
    });
  }

 private:
  const Index tokens_, chunk_;
  const Streams streams_;
  const CompressedAttention block_;
};

class HyperMoe {
 public:
  explicit HyperMoe(const Setup& setup)
      : tokens_(setup.call.tokens), chunk_(setup.chunk), streams_(setup), block_(setup) {}

  static Index most_tokens(const Call&) { return kChunkTokens; }

  void run(Team& team) const {
    in_chunks(tokens_, chunk_, [&](Range tokens) {
      streams_.read(team, tokens, [&](Index i, float* normed) { block_.take(i, normed); });
      block_.run(team, tokens);
      streams_.write(team, tokens, [&](Index i, float* sum) { block_.add_result(i, sum); });
    });
  }

 private:
  const Index tokens_, chunk_;
  const Streams streams_;
  const FeedForward block_;
};

// A rank's part of a feed-forward block. HyperWrite takes the sum of the parts.
class HyperBlock {
 public:
  explicit HyperBlock(const Setup& setup)
      : call_(setup.call), chunk_(setup.chunk), streams_(setup), block_(setup) {}

  static Index most_tokens(const Call&) { return kChunkTokens; }

  void run(Team& team) const {
    in_chunks(call_.tokens, chunk_, [&](Range tokens) {
      streams_.read(team, tokens, [&](Index i, float* normed) { block_.take(i, normed); });
      block_.run(team, tokens);
      team.split(tokens.size(), [&](Index i) {
        block_.add_result(i, set(row<float>(call_.out, tokens.first + i), call_.out.cols, 0));
      });
    });
  }

 private:
  const Call& call_;
  const Index chunk_;
  const Streams streams_;
  const FeedForward block_;
};

class HyperWrite {
 public:
  explicit HyperWrite(const Setup& setup)
      : call_(setup.call), chunk_(setup.chunk), streams_(setup) {}

  static Index most_tokens(const Call&) { return kChunkTokens; }

  void run(Team& team) const {
    in_chunks(call_.tokens, chunk_, [&](Range tokens) {
      streams_.mix(team, tokens);
      streams_.write(team, tokens, [&](Index i, float* sum) {
        load_row(sum, elements(call_.hidden, tokens.first + i), call_.hidden.cols);
      });
    });
  }

 private:
  const Call& call_;
  const Index chunk_;
  const Streams streams_;
};

class HyperHead {
 public:
  explicit HyperHead(const Setup& setup)
      : call_(setup.call), chunk_(setup.chunk), streams_(setup) {}

  static Index most_tokens(const Call&) { return kChunkTokens; }

  void run(Team& team) const {
    in_chunks(call_.tokens, chunk_, [&](Range tokens) {
      streams_.read(team, tokens, [&](Index i, const float* normed) {
        store_row(elements(call_.out, tokens.first + i), normed, call_.out.cols);
      });
    });
  }

 private:
  const Call& call_;
  const Index chunk_;
  const Streams streams_;
};

}  // namespace
}  // namespace torch_pypto
