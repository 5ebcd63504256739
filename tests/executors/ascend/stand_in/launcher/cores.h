// Stands for all the cores during one launch, and runs each task's emitted leaf on the host.

#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "memory_map.h"
#include "task_graph.h"
#include "tilefwk/core_func_data.h"

namespace launcher {

// What compiler.py builds of a kernel's leaves.
struct Leaves {
  void (*run)(bool cube, std::uint64_t leaf, npu::tile_fwk::CoreFuncParam* task,
              std::int64_t stack);
  const char* (*name)(std::uint64_t leaf);
};

// PyPTO's scheduler takes this for its `AiCoreModel`, whose virtual functions come in this order.
class Cores {
 public:
  // With a seed of 0 tasks run as the scheduler sends them, and otherwise in another legal order.
  Cores(Leaves leaves, const MemoryMap& memory, unsigned seed);
  virtual ~Cores() = default;
  virtual void start_batch(int, std::int64_t) {}  // not called for every batch
  virtual void send(int core, std::uint64_t id);

  // From the thread of the control flow, before the scheduler hears of the batch.
  void add_batch(npu::tile_fwk::DynFuncHeader* functions, TaskGraph graph);
  void access(core::Span tensor, const core::Access& access);
  // Empty if all went well.
  std::string verdict() const;

  core::Span named;
  std::atomic<std::int64_t> tasks_run = 0;

 private:
  struct Batch {
    npu::tile_fwk::DynFuncHeader* functions;
    TaskGraph graph;
    std::size_t tasks, sent;  // without the hubs
  };

  npu::tile_fwk::CoreFuncParam parameters(std::size_t task) const;
  std::string name_of(std::size_t task) const;
  void run(std::size_t task, int core);

  Leaves leaves_;
  const MemoryMap& memory_;
  unsigned seed_;
  std::mt19937 random_;
  std::mutex lock_;
  std::deque<Batch> batches_;
  Batch* batch_ = nullptr;
  std::size_t task_ = 0;
  std::string fault_;
};

}  // namespace launcher
