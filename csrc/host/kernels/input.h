// The activations that enter projections.
#pragma once

#include "int8.h"
#include "rows.h"
#include "woven.h"

namespace torch_pypto {
namespace {

// Rows of activations, packed once for each dtype among the weights that read them.
class Input {
 public:
  // `readers` are projections of one width, of which any may be absent.
  template <class... Readers>
  Input(Dtype model, Index rows, Arena& arena, const Readers&... readers) : model_(model) {
    (add_reader(readers.weight, rows, false, arena), ...);
  }

  // For jobs that all start at the first row, which lets the rows be woven.
  template <class... Readers>
  static Input whole(Dtype model, Index rows, Arena& arena, const Readers&... readers) {
    Input input(model, rows, arena);
    (input.add_reader(readers.weight, rows, is_woven(model, rows), arena), ...);
    return input;
  }

  // Every form is rounded to the model's dtype, except int8's.
  NEVER_INLINE void fill(Index index, const float* x) const {
    if (form(Dtype::kInt8).stride) packed<Int8>(Dtype::kInt8, 0).quantize(index, x, width_);
    if (woven_.tokens) {
      with_type(model_, [&](auto element) { woven_.fill<decltype(element)>(index, x, width_); });
    } else if (form(model_).stride) {
      with_type(model_,
                [&](auto element) { packed<decltype(element)>(model_, 0).fill(index, x, width_); });
    }
    if (model_ != Dtype::kFloat32 && form(Dtype::kFloat32).stride) {
      const Packed<float> wide = packed<float>(Dtype::kFloat32, index);
      wide.fill(0, x, width_);
      round_row(reinterpret_cast<float*>(wide.blocks), width_, model_);
    }
  }

  // The rows from `first` on. T is the type of `dtype`.
  template <class T>
  Packed<T> packed(Dtype dtype, Index first) const {
    const Form& found = form(dtype);
    Packed<T> rows{};
    rows.blocks = static_cast<Block<T>*>(found.blocks) + first * found.stride;
    rows.stride = found.stride;
    if constexpr (sizeof(T) == 1) rows.headers = headers_ + first;
    return rows;
  }

  // The rows for weights of `dtype`, if they are woven and not packed.
  const Woven* woven(Dtype dtype) const {
    return woven_.tokens && dtype == model_ ? &woven_ : nullptr;
  }

 private:
  struct Form {
    void* blocks = nullptr;
    Index stride = 0;  // 0 where no weight has this dtype
  };

  const Form& form(Dtype dtype) const { return forms_[int(dtype)]; }

  NEVER_INLINE void add_reader(const Matrix& weight, Index rows, bool weaves, Arena& arena) {
    if (!weight || form(weight.dtype).stride || woven(weight.dtype)) return;
    width_ = weight.cols;
    if (weaves && weight.dtype == model_) {
      woven_ = {model_, rows, width_, arena};
      return;
    }
    const auto reserve = [&](auto element) {
      const Index stride = Packed<decltype(element)>::stride_for(width_);
      forms_[int(weight.dtype)] = {arena.take<Block<decltype(element)>>(rows * stride), stride};
    };
    if (weight.dtype != Dtype::kInt8) return with_type(weight.dtype, reserve);
    reserve(Int8{});
    headers_ = arena.take<Packed<Int8>::Header>(rows);
  }

  const Dtype model_;
  Index width_ = 0;
  Form forms_[int(Dtype::kInt8) + 1];
  Packed<Int8>::Header* headers_ = nullptr;
  Woven woven_;
};

}  // namespace
}  // namespace torch_pypto
