#include "task_graph.h"

#include <algorithm>
#include <sstream>

namespace launcher {
namespace {

enum Column { kId = 1, kCore = 7, kFirstSuccessor = 9 };

struct Run {
  const char *first, *end;
  std::size_t task;
  bool writes;
};

// A row of bits for each task: all that wait for it, however indirectly.
class Descendants {
 public:
  explicit Descendants(const TaskGraph& graph)
      : words_(graph.tasks().size() / 64 + 1), bits_(graph.tasks().size() * words_) {
    std::mt19937 any;
    const auto order = graph.legal_order(any);
    for (auto task = order.rbegin(); task != order.rend(); ++task) {
      std::uint64_t* row = &bits_[*task * words_];
      row[*task / 64] |= std::uint64_t{1} << *task % 64;
      for (const std::size_t next : graph.tasks()[*task].successors) {
        for (std::size_t i = 0; i < words_; ++i) row[i] |= bits_[next * words_ + i];
      }
    }
  }

  bool ordered(std::size_t a, std::size_t b) const { return has(a, b) || has(b, a); }

 private:
  bool has(std::size_t a, std::size_t b) const { return bits_[a * words_ + b / 64] >> b % 64 & 1; }

  std::size_t words_;
  std::vector<std::uint64_t> bits_;
};

}  // namespace

TaskGraph::TaskGraph(std::istream& lines) {
  for (std::string line; std::getline(lines, line);) {
    if (!std::isdigit(line[0])) continue;  // the heading
    std::istringstream fields(line);
    Task& task = tasks_.emplace_back();
    std::string field;
    for (int column = 0; std::getline(fields, field, ','); ++column) {
      if (column == kId) indices_[task.id = std::stoul(field)] = tasks_.size() - 1;
      if (column == kCore) task.core = std::stoi(field);
      if (column >= kFirstSuccessor && !field.empty()) task.successors.push_back(std::stoul(field));
    }
  }
  for (Task& task : tasks_) {
    for (std::size_t& next : task.successors) next = index_of(next);
  }
}

// Half of the time it follows the task that was freed last, so that some chains run far ahead.
std::vector<std::size_t> TaskGraph::legal_order(std::mt19937& random) const {
  std::vector<int> waits(tasks_.size());
  for (const Task& task : tasks_) {
    for (const std::size_t next : task.successors) ++waits[next];
  }
  std::vector<std::size_t> ready, order;
  for (std::size_t i = 0; i < tasks_.size(); ++i) {
    if (!waits[i]) ready.push_back(i);
  }
  while (!ready.empty()) {
    if (random() % 2) std::swap(ready[random() % ready.size()], ready.back());
    order.push_back(ready.back());
    ready.pop_back();
    for (const std::size_t next : tasks_[order.back()].successors) {
      if (!--waits[next]) ready.push_back(next);
    }
  }
  return order;
}

void TaskGraph::note(std::size_t task, const core::Access& access) {
  const bool dense = access.stride == access.bytes;
  touches_.push_back(
      {dense ? core::Access{access.first, access.bytes * access.runs, 1, 0, access.writes} : access,
       task});
}

void TaskGraph::find_race(const std::function<void(Race)>& report) const {
  // Most reads are of weights, far from any write. `reach` is how far the writes up to an address
  // go.
  const auto end_of = [](const core::Access& a) {
    return a.first + (a.runs - 1) * a.stride + a.bytes;
  };
  std::map<const char*, const char*> reach{{nullptr, nullptr}};
  for (const auto& [access, task] : touches_) {
    if (access.writes) reach[access.first] = std::max(reach[access.first], end_of(access));
  }
  const char* furthest = nullptr;
  for (auto& [first, end] : reach) end = furthest = std::max(furthest, end);

  std::vector<Run> runs;
  for (const auto& [access, task] : touches_) {
    if (std::prev(reach.lower_bound(end_of(access)))->second <= access.first) continue;
    for (std::int64_t i = 0; i < access.runs; ++i) {
      const char* first = access.first + i * access.stride;
      runs.push_back({first, first + access.bytes, task, access.writes});
    }
  }
  std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) { return a.first < b.first; });

  const Descendants descendants(*this);
  std::vector<Run> open[2];  // reads and writes that may reach the next run
  for (const Run& run : runs) {
    for (int writes = !run.writes; writes < 2; ++writes) {
      std::erase_if(open[writes], [&](const Run& other) { return other.end <= run.first; });
      for (const Run& other : open[writes]) {
        if (descendants.ordered(other.task, run.task)) continue;
        return report({other.task, run.task, run.first});
      }
    }
    open[run.writes].push_back(run);
  }
}

}  // namespace launcher
