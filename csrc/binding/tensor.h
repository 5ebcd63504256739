// A tensor's address, shape and strides.
#pragma once

#include <memory>

#include "call.h"

namespace torch_pypto {

// It begins as DLPack 1.x's DLTensor. `shape` and `strides` point into the tensor, or into `sizes`.
struct Tensor {
  enum Code : std::uint8_t { kInt = 0, kFloat = 2, kBFloat = 4, kOther = 255 };

  void* data = nullptr;
  std::int32_t device_type = 0;
  std::int32_t device_index = 0;
  std::int32_t rank = 0;
  std::uint8_t code = 0;
  std::uint8_t bits = 0;
  std::uint16_t lanes = 0;
  const Index* shape = nullptr;
  const Index* strides = nullptr;
  std::uint64_t byte_offset = 0;
  std::shared_ptr<Index[]> sizes;

  explicit operator bool() const { return rank > 0; }
  void* start() const { return static_cast<char*>(data) + byte_offset; }

  Dtype dtype() const {
    if (bits == 8) return Dtype::kInt8;  // bytes of codes too
    if (code == kInt) return Dtype::kInt32;
    if (code == kBFloat) return Dtype::kBFloat16;
    return bits == 16 ? Dtype::kFloat16 : Dtype::kFloat32;
  }
};

}  // namespace torch_pypto
