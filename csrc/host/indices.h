// Checks the index tensors of a call, and keeps the checked values for the kernels. They are
// copies, so that int32 and int64 look alike and no other thread can change a checked value.
//
// A value out of range throws std::out_of_range, naming the argument and the element.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "call.h"
#include "tensor.h"

namespace torch_pypto {

// An argument, which may be absent.
struct Named {
  Tensor tensor;
  const char* name = "";

  Index operator[](Index i) const;
  Index at(Index row, Index column) const;
  [[noreturn]] void refuse(Index i, const std::string& why) const;
  [[noreturn]] void refuse(Index row, Index column, const std::string& why) const;
};

// What the tokens write and see of one cache.
class CheckedPaging {
 public:
  CheckedPaging() = default;
  CheckedPaging(const Tensor& cache, const Named& table, const Tensor& query_starts, Index tokens);

  void read_slots(const Named& slots);
  // Each of `by_position` that is present needs a column for every position.
  void read_lengths(const Named& lengths, Index window, std::initializer_list<Named> by_position);
  // Of a cache with an entry for every `rate` tokens.
  void read_entries(const Named& counts, Index rate);
  // Of a cache from which a token that closes a group reads up to `pooled` positions.
  void read_states(const Named& lengths, const Named& counts, Index rate, Index pooled);

  Paging view() const;

 private:
  Index capacity() const { return given_table_.tensor.shape[1] * page_size_; }
  void read_sequences(const Named& query_starts);
  Index read_length(const Named& lengths, Index token) const;
  template <class First>
  void read_table(First first);
  Index last_slot(Index token) const;

  Named given_table_;
  Index tokens_ = 0, pages_ = 0, page_size_ = 0, window_ = 0, table_width_ = 0;
  std::vector<Index> slots_, lengths_, sequences_, table_;
};

struct CheckedIndices {
  CheckedPaging paging, index, entries, states;
  std::vector<Index> chosen;

  void read_chosen(const Named& given, Index experts);
  // Points the call at these values.
  void lend(Call& call) const;
};

}  // namespace torch_pypto
