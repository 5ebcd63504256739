// Routed experts. Each one that is chosen is read once, against all the tokens that chose it.
#pragma once

#include "layers/moe/router.h"

namespace torch_pypto {
namespace {

// A visit is one token at one held expert. Visits are numbered expert by expert.
class Experts {
 public:
  explicit Experts(const Setup& setup)
      : call_(setup.call),
        moe_(call_.moe),
        router_(setup),
        inputs_(setup.arena.matrix(setup.chunk, moe_.router.inputs)),
        chosen_(setup.arena.matrix(setup.chunk, moe_.top, Dtype::kInt32)),
        weights_(setup.arena.matrix(setup.chunk, moe_.top)),
        visits_(setup.arena.matrix(setup.chunk, moe_.top, Dtype::kInt32)),
        visitors_(setup.arena.take<Visitor>(setup.chunk * moe_.top)),
        visits_to_(setup.arena.take<Range>(moe_.held)),
        visited_(setup.arena.take<Index>(moe_.held)),
        counts_(setup.arena.take<Counts>(1)),
        normed_(Input::parted(call_.dtype, setup.chunk * moe_.top, setup.arena, moe_.in.first)),
        activated_(Input::parted(call_.dtype, setup.chunk * moe_.top, setup.arena, moe_.out.first)),
        in_(moe_.in.first, setup.chunk * moe_.top, setup.arena),
        out_(moe_.out.first, setup.chunk * moe_.top, setup.arena) {}

  void take(Index i, float* normed) const {
    load_row(row<float>(inputs_, i), floats(normed), inputs_.cols);
  }

  NEVER_INLINE void run(Team& team, Range tokens, const Product& logits) const {
    team.split(tokens.size(), [&](Index i) {
      router_.route(team, tokens.first + i, logits.result(i), row<std::int32_t>(chosen_, i),
                    row<float>(weights_, i));
    });
    if (team.rank() == 0) plan(tokens.size());
    team.barrier();
    const Index visits = counts_->visits, inner = moe_.out.first.inputs;
    team.split(visits, [&](Index visit) {
      fill(normed_, moe_.in, visit, row<float>(inputs_, visitors_[visit].token));
    });
    project_visited(team, moe_.in, normed_, in_.out);
    team.split(visits, [&](Index visit) {
      float* gate = in_.result(visit);
      fill(activated_, moe_.out, visit, swiglu(gate, gate + inner, inner, call_.swiglu_limit));
    });
    project_visited(team, moe_.out, activated_, out_.out);
  }

  void add_result(Index i, float* sum) const {
    for (Index j = 0; j < moe_.top; ++j) {
      const Index visit = row<std::int32_t>(visits_, i)[j];
      if (visit >= 0)
        add(sum, elements(out_.out, visit), out_.out.cols, row<float>(weights_, i)[j]);
    }
  }

 private:
  struct Visitor {
    Index token, expert;  // within the chunk, and among those held
  };
  struct Counts {
    Index visits, visited;
  };

  // Null for an expert that is held elsewhere.
  Range* visits_to(Index i, Index j) const {
    const Index held = row<std::int32_t>(chosen_, i)[j] - moe_.first;
    return held >= 0 && held < moe_.held ? visits_to_ + held : nullptr;
  }

  // A counting sort of the choices by expert.
  void plan(Index tokens) const {
    for (Index e = 0; e < moe_.held; ++e) visits_to_[e] = {0, 0};
    for (Index i = 0; i < tokens; ++i) {
      for (Index j = 0; j < moe_.top; ++j) {
        if (Range* visits = visits_to(i, j)) ++visits->last;
      }
    }
    Counts counts{0, 0};
    for (Index e = 0; e < moe_.held; ++e) {
      const Index count = visits_to_[e].size();
      if (count > 0) visited_[counts.visited++] = e;
      visits_to_[e] = {counts.visits, counts.visits};
      counts.visits += count;
    }
    *counts_ = counts;
    for (Index i = 0; i < tokens; ++i) {
      for (Index j = 0; j < moe_.top; ++j) {
        Range* visits = visits_to(i, j);
        row<std::int32_t>(visits_, i)[j] = visits ? visits->last : -1;
        if (visits) visitors_[visits->last++] = {i, visits - visits_to_};
      }
    }
  }

  void fill(const Input& input, const Stack& stack, Index visit, const float* x) const {
    const Index e = visitors_[visit].expert;
    input.fill(visit, x, visits_to_[e], stack.first, e * stack.order_stride);
  }

  NEVER_INLINE void project_visited(Team& team, const Stack& stack, const Input& x,
                                    const Matrix& out) const {
    run_jobs(team, counts_->visited, [&](Index index) {
      const Index e = visited_[index];
      return Job{expert(stack, e), &x, visits_to_[e], from_row(out, visits_to_[e].first)};
    });
  }

  const Call& call_;
  const MoeArguments& moe_;
  const Router router_;
  const Matrix inputs_;
  const Matrix chosen_, weights_, visits_;  // [chunk, top]
  Visitor* const visitors_;                 // each visit
  Range* const visits_to_;                  // each held expert
  Index* const visited_;                    // the held experts that have visits
  Counts* const counts_;
  const Input normed_, activated_;
  const Product in_, out_;
};

}  // namespace
}  // namespace torch_pypto
