// Checks the index tensors of a call, and keeps the checked values for the kernels.
#pragma once

#include <vector>

#include "call.h"
#include "tensor.h"

namespace torch_pypto {

struct PagingArguments {
  Tensor key_cache, slots, block_table, lengths, query_starts, mask;
  Index window;
};

// A copy, so that int32 and int64 look alike and no other thread can change a checked value.
class CheckedPaging {
 public:
  // Throws std::out_of_range, naming the argument and the element.
  explicit CheckedPaging(const PagingArguments& arguments);

  Paging view() const;

 private:
  void read_slots(const Tensor& slots);
  void read_sequences(const Tensor& query_starts, Index tokens);
  void read_lengths(const Tensor& lengths, Index capacity, const Tensor& mask);
  void read_table(const Tensor& block_table);

  Index pages_ = 0, page_size_ = 0, window_ = 0, table_width_ = 0;
  std::vector<Index> slots_, lengths_, sequences_, table_;
};

}  // namespace torch_pypto
