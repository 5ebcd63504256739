#include "memory_map.h"

#include <algorithm>
#include <cstring>

namespace launcher {
namespace {

bool contains(core::Span span, const char* address) {
  return span.first <= address && address < span.first + span.bytes;
}

}  // namespace

MemoryMap::MemoryMap(const std::vector<core::Span>& arguments, char* workspace,
                     const Budget& budget)
    : workspace_(workspace), slot_bytes_(std::max(budget.static_slot, budget.dynamic_slot)) {
  for (const core::Span& span : arguments) {
    parts_.push_back({span, "argument " + std::to_string(parts_.size())});
  }
  // One argument may be a view of the start of another.
  std::stable_sort(parts_.begin(), parts_.end(),
                   [](const Part& a, const Part& b) { return a.span.bytes > b.span.bytes; });
  const char* next = workspace;
  const auto take = [&](std::int64_t bytes) { return core::Span{(next += bytes) - bytes, bytes}; };
  parts_.push_back({take(budget.spills), "the workspace's spills"});
  slots_ = take(budget.slots * slot_bytes_);
  parts_.push_back({take(budget.inner), "the workspace's inner tensors"});
  parts_.push_back({take(budget.outcasts), "the workspace's outcasts"});
  workspace_bytes_ = next - workspace;
}

void MemoryMap::poison_workspace() const { std::memset(workspace_, 0xff, workspace_bytes_); }

MemoryMap::Part MemoryMap::part_at(const char* address) const {
  if (contains(slots_, address)) {
    const char* first = address - (address - slots_.first) % slot_bytes_;
    return {{first, slot_bytes_}, "a slot of the workspace"};
  }
  for (const Part& part : parts_) {
    if (contains(part.span, address)) return part;
  }
  throw core::Fault("a tensor outside the arguments and the workspace");
}

std::string MemoryMap::describe(const char* address) const {
  const Part part = part_at(address);
  return "byte " + std::to_string(address - part.span.first) + " of " + part.name;
}

void MemoryMap::check(core::Span tensor, const core::Access& access) const {
  const Part part = part_at(tensor.first);
  const char* end = access.first + (access.runs - 1) * access.stride + access.bytes;
  const auto check_within = [&](core::Span span, const std::string& name) {
    const std::int64_t beyond = std::max(span.first - access.first, end - span.first - span.bytes);
    if (beyond <= 0) return;
    throw core::Fault(std::string(access.writes ? "a write " : "a read ") + std::to_string(beyond) +
                      " bytes outside " + name);
  };
  check_within(part.span, part.name);
  check_within(tensor, "its tensor, in " + part.name);
}

}  // namespace launcher
