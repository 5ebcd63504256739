// Projections: a weight matrix streamed once against every token of a chunk.
#pragma once

#include "input.h"

namespace torch_pypto {
namespace {

constexpr Index kPanelBytes = 64 << 10;  // the weights that a thread takes on at a time
constexpr Index kPanelTokens = 16;

// out[i] = weight @ input[rows.first + i], in fp32. A bias is left to whoever reads the result.
struct Job {
  Projection projection;
  const Input* input;
  Range rows;
  Matrix out;
};

// A tile takes one row from each quarter of `rows`. Four long streams keep more requests in flight
// than one, and far more than four neighbouring rows do. `steps` counts along a quarter.
template <bool kFromMemory, class T>
void project_panel(const Job& job, Range rows, Range steps, Packed<T> x, Range tokens) {
  constexpr Index kBlockBytes = Block<T>::kSize * sizeof(T);
  constexpr bool kIsInt8 = sizeof(T) == 1;
  const Matrix weight = job.projection.weight, out = job.out;
  const Index quarter = ceil_div(rows.size(), kTileRows);
  // While the tokens pass over one row, the next is requested at an even pace.
  const Index passes = ceil_div(tokens.size(), kTileTokens), pace = ceil_div(kBlockBytes, passes);
  const Lead lead =
      passes == 1 ? lead_for_one_use()
                  : Lead{kFarLead.level, larger<Index>(weight.stride * sizeof(T), kFarLead.bytes)};
  for (Index step = steps.first; step < steps.last; ++step) {
    Index index[kTileRows], offset = lead.bytes;
    const T* tile_rows[kTileRows];
    Quad scales{};
    for (int r = 0; r < kTileRows; ++r) {
      index[r] = smaller(rows.first + r * quarter + step, rows.last - 1);
      tile_rows[r] = row<T>(weight, index[r]);
      if constexpr (kIsInt8) scales[r] = *row<float>(job.projection.scale, index[r]);
    }
    const auto ahead = [&]() __attribute__((always_inline)) {
      if constexpr (kFromMemory) {
        for (const T* from : tile_rows) {
          const std::uintptr_t address = std::uintptr_t(from) + offset;
          lead.level == Level::kL1   ? request<Level::kL1>(address, kBlockBytes)
          : lead.level == Level::kL2 ? request(address, kBlockBytes)
                                     : request<Level::kOnlyL1>(address, kBlockBytes);
        }
        offset += pace;
      }
    };
    tiles(tile_rows, weight.cols, x, tokens.first, tokens.last, ahead, [&](Index token, Quad sums) {
      if constexpr (kIsInt8) sums = sums * x.headers[token].scale * scales;
      for (int r = 0; r < kTileRows; ++r) row<float>(out, token)[index[r]] = sums[r];
    });
  }
}

// The same for woven tokens, with rows that lie together.
inline void project_woven(const Job& job, Range rows, const Woven& x) {
  in_chunks(job.rows.size(), kBandTokens, [&](Range tokens) {
    for (Index first = rows.first; first < rows.last; first += kWovenRows) {
      const Range some{first, smaller(first + kWovenRows, rows.last)};
      with_type(job.projection.weight.dtype, [&](auto element) {
        woven_tile<decltype(element)>(job.projection.weight, some, x, tokens, job.out);
      });
    }
  });
}

// A job as the team divides it: a share of the weight's rows for each thread, in panels.
class Panels {
 public:
  NEVER_INLINE Panels(const Job& job, int threads) : job_(job) {
    const Matrix& weight = job.projection.weight;
    if (!weight) return;
    // A panel stays in L2 while all the tokens pass over it.
    steps_ = ceil_div(kPanelBytes * (job.rows.size() > kPanelTokens ? 4 : 1),
                      kTileRows * weight.cols * size_of(weight.dtype));
    if (job.input->woven(weight.dtype)) steps_ = ceil_div(steps_, kWovenRows / 2) * kWovenRows / 2;
    quarter_ = ceil_div(weight.rows, kTileRows * threads);
    count_ = ceil_div(quarter_, steps_);
  }

  Index count() const { return count_; }

  NEVER_INLINE void run(int owner, Index panel) const {
    const Matrix& weight = job_.projection.weight;
    const Index share = quarter_ * kTileRows, tokens = job_.rows.size();
    const Range rows{owner * share, smaller((owner + 1) * share, weight.rows)};
    const Range steps{panel * steps_,
                      smaller((panel + 1) * steps_, ceil_div(rows.size(), kTileRows))};
    if (const Woven* x = job_.input->woven(weight.dtype)) {
      const Index first = rows.first + panel * steps_ * kTileRows;
      return project_woven(job_, {first, smaller(first + steps_ * kTileRows, rows.last)}, *x);
    }
    const auto multiply = [&](auto element) {
      const auto x = job_.input->packed<decltype(element)>(weight.dtype, job_.rows.first);
      project_panel<true>(job_, rows, steps, x, {0, smaller(kPanelTokens, tokens)});
      for (Index token = kPanelTokens; token < tokens; token += kPanelTokens) {
        project_panel<false>(job_, rows, steps, x, {token, smaller(token + kPanelTokens, tokens)});
      }
    };
    weight.dtype == Dtype::kInt8 ? multiply(Int8{}) : with_type(weight.dtype, multiply);
  }

 private:
  Job job_;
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

// A projection, which may be absent, and room for its results.
struct Product {
  const Projection& projection;
  Matrix out;

  Product(const Projection& of, const Matrix& room) : projection(of), out(room) {}
  Product(const Projection& of, Index tokens, Arena& arena)
      : projection(of), out(arena.matrix(of ? tokens : 0, of.weight.rows)) {}

  // Some of a token's results. This adds their bias in place, so it is asked for each only once.
  float* result(Index index, Range columns) const {
    float* x = row<float>(out, index) + columns.first;
    if (projection.bias) add(x, elements(projection.bias, 0) + columns.first, columns.size());
    return x;
  }
  float* result(Index index) const { return result(index, {0, out.cols}); }
};

NEVER_INLINE void project(Team& team, const Input& x, Index tokens, const Product* const* products,
                          Index count) {
  run_jobs(team, count, [&](Index i) {
    return Job{products[i]->projection, &x, {0, tokens}, products[i]->out};
  });
}

// Projections of one input.
template <int kCount>
void project(Team& team, const Input& x, Index tokens, const Product* const (&products)[kCount]) {
  project(team, x, tokens, products, kCount);
}

// A projection whose rows fall into equal groups, each with an input of its own. Only the last
// `used` rows of a group count. Row `group * tokens + i` of `x` is token i's input to that group.
NEVER_INLINE void project_groups(Team& team, const Input& x, Index tokens, const Matrix& weight,
                                 Index groups, Index used, const Matrix& out) {
  run_jobs(team, groups, [&](Index group) {
    Job job{{weight, {}, {}}, &x, {group * tokens, (group + 1) * tokens}, out};
    job.projection.weight.data = elements(weight, (group + 1) * (weight.rows / groups) - used).data;
    job.projection.weight.rows = used;
    job.out.data = row<float>(out, 0) + group * used;
    return job;
  });
}

}  // namespace
}  // namespace torch_pypto
