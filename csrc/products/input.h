// The activations that enter projections.
#pragma once

#include "products/adapter.h"
#include "products/formats.h"
#include "vectors/rows.h"

namespace torch_pypto {
namespace {

// Rows of activations, packed once for each form in which some weight reads them.
class Input {
 public:
  // `readers` are weights of one width, of which any may be absent.
  template <class... Readers>
  Input(Dtype model, Index rows, Arena& arena, const Readers&... readers) : model_(model) {
    static_assert(sizeof...(readers) <= kMostReaders);
    (add_reader(readers, rows, arena), ...);
  }

  // For jobs that all start at the first row, which lets the rows be interleaved.
  template <class... Readers>
  static Input whole(Dtype model, Index rows, Arena& arena, const Readers&... readers) {
    static_assert(sizeof...(readers) <= kMostReaders);
    Input input(model, rows, arena);
    input.uses_gemm_ = uses_gemm(rows);
    (input.add_reader(readers, rows, arena), ...);
    return input;
  }

  // Every form is rounded to the model's dtype, except int8's. An expert's order lies
  // `order_offset` after that of the first one, which is the reader.
  void fill(Index index, const float* x, Index order_offset = 0) const {
    fill_forms(index, x);
    if (orders_) fill_ordered(index, x, order_offset);
  }

  bool is_interleaved(const Weight& reader) const {
    return uses_gemm_ && traits(reader).has_gemm && dtype_for(reader) == model_;
  }

  // The rows from `first` on.
  Activations for_reader(const Weight& reader, Index first) const {
    if (is_interleaved(reader)) return {&interleaved_, nullptr, 0, nullptr};
    if (reader.order) {
      const Packed<float> rows = ordered_[find(reader.order)].rows.from_row(first);
      return {nullptr, rows.blocks, rows.stride, nullptr};
    }
    const Form& found = form(dtype_for(reader));
    return {nullptr, static_cast<char*>(found.blocks) + first * found.row_bytes, found.stride,
            found.headers ? found.headers + first : nullptr};
  }

 private:
  struct Form {
    void* blocks = nullptr;
    Index stride = 0;  // 0 where no weight reads this dtype
    Index row_bytes = 0;
    Packed<Int8>::Header* headers = nullptr;
  };

  // In fp32, as the columns of the weights with this order meet them.
  struct Ordered {
    const std::int32_t* order;
    Packed<float> rows;
  };

  static constexpr int kMostReaders = 5;

  // `orders_` if it is not there.
  int find(const std::int32_t* order) const {
    int i = 0;
    while (i < orders_ && ordered_[i].order != order) ++i;
    return i;
  }

  NEVER_INLINE void fill_forms(Index index, const float* x) const {
    if (form(Dtype::kInt8).stride) packed<Int8>(Dtype::kInt8).quantize(index, x, width_);
    with_type(model_, [&](auto element) {
      if (interleaved_.tokens) interleaved_.fill<decltype(element)>(index, x, width_);
      if (form(model_).stride) packed<decltype(element)>(model_).fill(index, x, width_);
    });
    if (model_ != Dtype::kFloat32 && form(Dtype::kFloat32).stride) {
      const Packed<float> wide = packed<float>(Dtype::kFloat32).from_row(index);
      wide.fill(0, x, width_);
      round_row(reinterpret_cast<float*>(wide.blocks), width_, model_);
    }
  }

  // An entry that names no input counts as the nearest one that does.
  NEVER_INLINE void fill_ordered(Index index, const float* x, Index order_offset) const {
    for (int i = 0; i < orders_; ++i) {
      const std::int32_t* order = ordered_[i].order + order_offset;
      Block<float>* blocks = ordered_[i].rows.from_row(index).blocks;
      blocks[(width_ - 1) / kBlock].pair = Pair{};
      float* to = reinterpret_cast<float*>(blocks);
      for (Index at = 0; at < width_; ++at) {
        to[at] = x[smaller<Index>(larger(order[at], 0), width_ - 1)];
      }
      round_row(to, width_, model_);
    }
  }

  Dtype dtype_for(const Weight& reader) const { return traits(reader).input_dtype(reader, model_); }
  const Form& form(Dtype dtype) const { return forms_[int(dtype)]; }

  // T is the type of `dtype`.
  template <class T>
  Packed<T> packed(Dtype dtype) const {
    Packed<T> rows{};
    rows.blocks = static_cast<Block<T>*>(form(dtype).blocks);
    rows.stride = form(dtype).stride;
    if constexpr (sizeof(T) == 1) rows.headers = form(dtype).headers;
    return rows;
  }

  NEVER_INLINE void add_reader(const Weight& reader, Index rows, Arena& arena) {
    if (!reader) return;
    if (reader.adapter) add_reader(down_projection(reader.adapter), rows, arena);
    width_ = reader.inputs;
    if (is_interleaved(reader)) {
      if (!interleaved_.tokens) interleaved_ = {model_, rows, width_, arena};
      return;
    }
    if (reader.order) {
      if (find(reader.order) < orders_) return;
      const Index stride = Packed<float>::stride_for(width_);
      ordered_[orders_++] = {reader.order, {arena.take<Block<float>>(rows * stride), stride}};
      return;
    }
    const Dtype dtype = dtype_for(reader);
    Form& form = forms_[int(dtype)];
    if (form.stride) return;
    const auto reserve = [&](auto element) {
      using T = decltype(element);
      const Index stride = Packed<T>::stride_for(width_);
      form = {arena.take<Block<T>>(rows * stride), stride, stride * Index(sizeof(Block<T>))};
    };
    if (dtype != Dtype::kInt8) return with_type(dtype, reserve);
    reserve(Int8{});
    form.headers = arena.take<Packed<Int8>::Header>(rows);
  }

  const Dtype model_;
  bool uses_gemm_ = false;
  Index width_ = 0;
  Form forms_[int(Dtype::kInt8) + 1];
  Interleaved interleaved_;
  int orders_ = 0;
  Ordered ordered_[kMostReaders];
};

}  // namespace
}  // namespace torch_pypto
