// What an emitted leaf, the instructions and the scheduler's hook share.

#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace core {

// What would fault on a card or give a wrong result, or what the stand-in cannot say.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A tensor in global memory, as the running leaf describes it.
struct Span {
  const char* first;
  std::int64_t bytes;
};

// So many runs of bytes, `stride` apart.
struct Access {
  const char* first;
  std::int64_t bytes, runs, stride;
  bool writes;
};

// An access is made on behalf of the tensor that was named last.
void name_tensor(Span tensor);
void check_access(const Access& access);
// Scalar code reads global memory with no instruction.
void check_scalars(Span tensor, Span read);

// The emitted code gives an address in every on-chip memory alike. Those in the unified buffer it
// also dereferences, so all count from there, and an instruction knows each tile's own memory.
std::uint64_t on_chip(std::uint64_t offset);
void poison_on_chip(bool cube);

}  // namespace core
