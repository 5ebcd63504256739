// The global memory that a launch may touch, in parts that no access may straddle.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../ai_core/core.h"

namespace launcher {

// The start of PyPTO's `memBudget`. The workspace holds the spills, the slots, then the other two.
struct Budget {
  std::uint64_t inner, outcasts, static_slot, dynamic_slot, slots, spills;
};

class MemoryMap {
 public:
  MemoryMap(const std::vector<core::Span>& arguments, char* workspace, const Budget& budget);

  void poison_workspace() const;
  // Throws unless `access` lies within `tensor`, and within the argument or slot where that starts.
  void check(core::Span tensor, const core::Access& access) const;
  bool is_spill(const char* address) const {
    return workspace_ <= address && address < slots_.first;
  }
  std::string describe(const char* address) const;

 private:
  struct Part {
    core::Span span;
    std::string name;
  };

  Part part_at(const char* address) const;

  std::vector<Part> parts_;
  char* workspace_;
  core::Span slots_;
  std::int64_t slot_bytes_, workspace_bytes_;
};

}  // namespace launcher
