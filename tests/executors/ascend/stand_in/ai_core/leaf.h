// Comes before the emitted source, in place of what Huawei's compiler knows by itself.

#pragma once

#include <cstddef>
#include <cstdint>

#include "core.h"
#include "pto/pto-inst.hpp"
#include "tilefwk/aikernel_define.h"

#define SUPPORT_TILE_TENSOR
#define __DAV_V220
#define TILEOP static
#define __aicore_host__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define get_imm(offset) core::on_chip(offset)

// Every instruction has finished when it returns, so the order of the pipes is not checked.
#define set_flag(...)
#define wait_flag(...)
#define pipe_barrier(...)
#define dsb(...)

// Each read of a computed scalar begins with this.
#define dcci(address, ...) core::check_scalars({(char*)(address), 4}, {(char*)(address), 4})

void set_vector_mask(std::uint64_t, std::uint64_t);
void set_atomic_add(), set_atomic_f32(), set_atomic_f16(), set_atomic_bf16();
void set_atomic_s32(), set_atomic_s16(), set_atomic_s8();

#include "aicore_runtime.h"
#include "tile_ops.h"

namespace core {

template <class Tensor>
Span span_of(Tensor tensor) {
  const auto layout = tensor.GetLayout();
  const std::int64_t elements =
      layout.template GetShapeDim<0, 5>() * layout.template GetShapeDim<1, 5>() *
      layout.template GetShapeDim<2, 5>() * layout.template GetShapeDim<3, 5>() *
      layout.template GetShapeDim<4, 5>();
  const std::int64_t bytes = elements * sizeof(typename Tensor::Type);
  return {reinterpret_cast<const char*>(tensor.GetAddr()), bytes};
}

// A gather reads its indices as scalars, which no instruction sees: one for each row of `tile`.
template <class Tile, class Tensor, class Corner>
void reads_indices(const Tile& tile, Tensor indices, const Corner& corner) {
  const std::int64_t count = tile.GetLayout().template GetShapeDim<3, 5>();
  const auto* first =
      indices.GetAddr() + indices.GetLayout().template GetGmOffset<Corner, 5>(corner);
  const std::int64_t bytes = count * sizeof *first;
  if (bytes) check_scalars(span_of(indices), {reinterpret_cast<const char*>(first), bytes});
}

inline std::uint64_t address_of(CoreFuncParam* task, int attribute) {
  if (attribute < 0) throw Fault("a tensor that was emitted without an address");
  return GetTensorAddr(task, attribute);
}

}  // namespace core

#undef GET_PARAM_ADDR
#define GET_PARAM_ADDR(task, _, attribute) core::address_of(task, attribute)
