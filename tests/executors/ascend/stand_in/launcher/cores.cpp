#include "cores.h"

#include <algorithm>

namespace launcher {
namespace {

namespace fwk = npu::tile_fwk;

Cores* running = nullptr;

std::uint64_t leaf_of(const fwk::CoreFuncParam& task) { return task.opAttrs[0] + task.exprTbl[0]; }

}  // namespace

Cores::Cores(Leaves leaves, const MemoryMap& memory, unsigned seed)
    : leaves_(leaves), memory_(memory), seed_(seed), random_(seed) {
  running = this;
}

void Cores::add_batch(fwk::DynFuncHeader* functions, TaskGraph graph) {
  const std::size_t tasks = std::ranges::count_if(
      graph.tasks(), [](const Task& task) { return task.core != Task::kNone; });
  const std::lock_guard guard(lock_);
  if (tasks) batches_.push_back({functions, std::move(graph), tasks, 0});
}

fwk::CoreFuncParam Cores::parameters(std::size_t task) const {
  const std::uint32_t id = batch_->graph.tasks()[task].id;
  fwk::DynFuncData* function = &batch_->functions->At(fwk::FuncID(id));
  return {function, function->opAttrs + function->opAtrrOffsets[fwk::TaskID(id)], function->exprTbl,
          id, nullptr};
}

std::string Cores::name_of(std::size_t task) const {
  return leaves_.name(leaf_of(parameters(task)));
}

void Cores::run(std::size_t task, int core) {
  ++tasks_run;
  const int kind = batch_->graph.tasks()[task].core;
  if (kind == Task::kNone || !fault_.empty()) return;
  fwk::CoreFuncParam call = parameters(task_ = task);
  core::poison_on_chip(kind == Task::kCube);
  named = {};
  try {
    if (kind > Task::kCube) throw core::Fault("a task that needs more than a cube or vector core");
    const auto stack = call.funcData->stackWorkSpaceAddr + core * call.funcData->stackWorkSpaceSize;
    leaves_.run(kind == Task::kCube, leaf_of(call), &call, stack);
  } catch (const core::Fault& fault) {
    fault_ = fault.what() + (", in " + name_of(task));
  }
}

void Cores::send(int core, std::uint64_t id) {
  {
    const std::lock_guard guard(lock_);
    batch_ = &batches_.front();
  }
  if (!seed_) run(batch_->graph.index_of(id), core);
  if (++batch_->sent < batch_->tasks) return;
  // Until its last task has returned, the batch's memory is still there.
  if (seed_) {
    for (const std::size_t task : batch_->graph.legal_order(random_)) run(task, core);
  }
  if (fault_.empty()) {
    batch_->graph.find_race([&](Race race) {
      fault_ = "a race for " + memory_.describe(race.address) + ", between " + name_of(race.first) +
               " and " + name_of(race.second);
    });
  }
  const std::lock_guard guard(lock_);
  batches_.pop_front();
}

void Cores::access(core::Span tensor, const core::Access& access) {
  memory_.check(tensor, access);
  // Each core spills to a stack of its own.
  if (!memory_.is_spill(access.first)) batch_->graph.note(task_, access);
}

std::string Cores::verdict() const {
  return fault_.empty() && !batches_.empty() ? "the scheduler left tasks unsent" : fault_;
}

}  // namespace launcher

void core::name_tensor(Span tensor) { launcher::running->named = tensor; }
void core::check_access(const Access& access) {
  launcher::running->access(launcher::running->named, access);
}
void core::check_scalars(Span tensor, Span read) {
  launcher::running->access(tensor, {read.first, read.bytes, 1, 0, false});
}
