// One batch of tasks that PyPTO's control flow has queued: who waits for whom, and who touches
// what. A batch starts when the one before it has finished.

#pragma once

#include <cstdint>
#include <functional>
#include <istream>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "../ai_core/core.h"

namespace launcher {

struct Task {
  enum Core { kVector = 0, kCube = 1, kNone = 4 };  // a hub only joins dependencies

  std::uint32_t id;
  int core;
  std::vector<std::size_t> successors;
};

struct Race {
  std::size_t first, second;
  const char* address;
};

class TaskGraph {
 public:
  // From the batch's lines of dyn_topo.txt.
  explicit TaskGraph(std::istream& lines);

  const std::vector<Task>& tasks() const { return tasks_; }
  std::size_t index_of(std::uint32_t id) const { return indices_.at(id); }
  std::vector<std::size_t> legal_order(std::mt19937& random) const;

  void note(std::size_t task, const core::Access& access);
  // Reports two tasks that touch a byte, which one of them writes, if neither waits for the other.
  void find_race(const std::function<void(Race)>& report) const;

 private:
  struct Touch {
    core::Access access;
    std::size_t task;
  };

  std::vector<Task> tasks_;
  std::map<std::uint32_t, std::size_t> indices_;
  std::vector<Touch> touches_;
};

}  // namespace launcher
