// Projections: a weight matrix streamed once against every token of a chunk.
#pragma once

#include "products/input.h"

namespace torch_pypto {
namespace {

constexpr Index kPanelBytes = 64 << 10;

// out[i] = weight @ input[rows.first + i], in fp32. A bias is left to whoever reads the result.
struct Job {
  Weight weight;
  const Input* input;
  Range rows;
  Matrix out;
};

// A job as the team divides it: a share of the weight's rows for each thread, in panels.
class Panels {
 public:
  NEVER_INLINE Panels(const Job& job, int threads) : job_(job) {
    const Weight& weight = job.weight;
    if (!weight) return;
    x_ = job.input->for_reader(weight, job.rows);
    // A panel stays in L2 while all the tokens pass over it.
    steps_ = ceil_div(kPanelBytes * (job.rows.size() > kPanelTokens ? 4 : 1),
                      kTileRows * weight.values.cols * size_of(weight.values.dtype));
    if (x_.interleaved) {
      const Index whole = job.rows.size() > kMostInOneBand ? kSliceRows : 2 * kGemmRows;
      steps_ = larger<Index>(steps_ * kTileRows / whole, 1) * whole / kTileRows;
    }
    quarter_ = ceil_div(weight.outputs, kTileRows * threads);
    count_ = ceil_div(quarter_, steps_);
  }

  Index count() const { return count_; }

  NEVER_INLINE void run(int owner, Index panel) const {
    const Weight& weight = job_.weight;
    const Index share = quarter_ * kTileRows;
    const Range rows{owner * share, smaller((owner + 1) * share, weight.outputs)};
    const Range steps{panel * steps_,
                      smaller((panel + 1) * steps_, ceil_div(rows.size(), kTileRows))};
    traits(weight).multiply({weight, rows, steps, x_, job_.rows.size(), job_.out});
  }

 private:
  Job job_;
  Activations x_{};
  Index steps_ = 0, quarter_ = 0, count_ = 0;
};

// Runs job(0) to job(count - 1) with no barrier between them.
template <class JobAt>
void run_jobs(Team& team, Index count, JobAt job) {
  Index total = 0;
  for (Index i = 0; i < count; ++i) total += Panels(job(i), team.size()).count();
  Panels panels({}, team.size());
  Index next = 0, first = 0;  // the job after `panels`, and how many panels come before them
  team.share(total, [&](int owner, Index panel) {
    if (panel < first) panels = {{}, team.size()}, next = first = 0;
    while (panel >= first + panels.count()) {
      first += panels.count();
      panels = {job(next++), team.size()};
    }
    panels.run(owner, panel - first);
  });
}

// Room for what a weight's adapter projects so many rows down to.
inline Matrix low_rows(const Weight& weight, Index rows, Arena& arena) {
  return weight.adapter ? arena.matrix(rows, weight.adapter.a.rows) : Matrix{};
}

// A projection, which may be absent, and room for its results.
struct Product {
  const Weight& weight;
  Matrix out;
  Matrix low;  // between its adapter's two products

  Product(const Weight& of, const Matrix& room, const Matrix& low_room = {})
      : weight(of), out(room), low(low_room) {}
  Product(const Weight& of, Index tokens, Arena& arena)
      : Product(of, arena.matrix(of ? tokens : 0, of.outputs), low_rows(of, tokens, arena)) {}

  // Some of a token's results. This adds their bias in place, so it is asked for each only once.
  float* result(Index index, Range columns) const {
    float* x = row<float>(out, index) + columns.first;
    if (weight.bias) add(x, elements(weight.bias, 0) + columns.first, columns.size());
    return x;
  }
  float* result(Index index) const { return result(index, {0, out.cols}); }
};

// The adapters' first products run beside the weights', so they cost one more barrier in all.
NEVER_INLINE void project(Team& team, const Input& x, Index tokens, const Product* const* products,
                          Index count) {
  bool is_adapted = false;
  for (Index i = 0; i < count; ++i) is_adapted |= bool(products[i]->weight.adapter);
  run_jobs(team, is_adapted ? 2 * count : count, [&](Index i) {
    if (i < count) return Job{products[i]->weight, &x, {0, tokens}, products[i]->out};
    const Product& product = *products[i - count];
    return Job{down_projection(product.weight.adapter), &x, {0, tokens}, product.low};
  });
  if (!is_adapted) return;
  team.split(team.size(), [&](Index rank) {
    for (Index i = 0; i < count; ++i) {
      const auto& [weight, out, low] = *products[i];
      const Index share = ceil_div(weight.outputs, kLanes * team.size()) * kLanes;
      const Range own{rank * share, smaller((rank + 1) * share, weight.outputs)};
      if (weight.adapter) add_up_projection(weight.adapter, own, low, tokens, out);
    }
  });
}

// Projections of one input.
template <int kCount>
void project(Team& team, const Input& x, Index tokens, const Product* const (&products)[kCount]) {
  project(team, x, tokens, products, kCount);
}

// A float weight whose rows fall into equal groups, each with an input of its own. Only the last
// `used` rows of a group count. Row `group * tokens + i` of `x` is token i's input to that group.
// `low` has a row for each of those, if there is an adapter.
NEVER_INLINE void project_groups(Team& team, const Input& x, Index tokens, const Weight& weight,
                                 Index groups, Index used, const Matrix& out,
                                 const Matrix& low = {}) {
  const auto first_row = [&](Index group) {
    return (group + 1) * (weight.outputs / groups) - used;
  };
  run_jobs(team, groups, [&](Index group) {
    Job job{weight, &x, {group * tokens, (group + 1) * tokens}, out};
    job.weight.values = from_row(weight.values, first_row(group));
    job.weight.outputs = used;
    job.out.data = row<float>(out, 0) + group * used;
    return job;
  });
  if (!weight.adapter) return;
  run_jobs(team, 1, [&](Index) {
    return Job{down_projection(weight.adapter), &x, {0, groups * tokens}, low};
  });
  team.split(groups, [&](Index group) {
    Adapter adapter = weight.adapter;
    adapter.b = from_row(adapter.b, first_row(group));
    Matrix own = out;
    own.data = row<float>(out, 0) + group * used;
    add_up_projection(adapter, {0, used}, from_row(low, group * tokens), tokens, own);
  });
}

// Its `order` stays the first expert's, by which an Input knows the whole stack.
inline Weight expert(const Stack& stack, Index index) {
  Weight weight = stack.first;
  weight.values.data = (elements(weight.values, 0) + index * stack.values_stride).data;
  weight.scale.data = (elements(weight.scale, 0) + index * stack.scale_stride).data;
  return weight;
}

}  // namespace
}  // namespace torch_pypto
