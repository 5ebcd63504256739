// Checks the index tensors of a call, and keeps the checked values for the kernels. They are
// copies, so that int32 and int64 look alike and no other thread can change a checked value.
//
// A value out of range throws std::out_of_range, naming the argument and the element.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "binding/tensor.h"
#include "call.h"

namespace torch_pypto {

// An argument, which may be absent.
struct IndexTensor {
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
  CheckedPaging(const Tensor& cache, const IndexTensor& table, const IndexTensor& query_starts,
                Index tokens);

  void read_slots(const IndexTensor& slots);
  // Each of `by_position` that is present needs a column for every position.
  void read_lengths(const IndexTensor& lengths, Index window,
                    std::initializer_list<IndexTensor> by_position);
  // Of a cache with an entry for every `rate` tokens.
  void read_entries(const IndexTensor& counts, Index rate);
  // Of a cache from which a token that closes a group reads up to `span` positions.
  void read_states(const IndexTensor& lengths, const IndexTensor& counts, Index rate, Index span);

  Paging view() const;

 private:
  Index capacity() const { return given_table_.tensor.shape[1] * page_size_; }
  Index read_length(const IndexTensor& lengths, Index token) const;
  template <class First>
  void read_table(First first);
  Index last_slot(Index token) const;

  IndexTensor given_table_;
  Index tokens_ = 0, pages_ = 0, page_size_ = 0, window_ = 0, table_width_ = 0;
  std::vector<Index> slots_, lengths_, sequences_, table_;
};

// Which recurrent states the sequences start from and write, of a cache with `slots` of them.
class CheckedStateSlots {
 public:
  CheckedStateSlots() = default;
  CheckedStateSlots(Index slots, const IndexTensor& from, const IndexTensor& to,
                    const IndexTensor& query_starts, Index tokens);

  StateSlots view() const;

 private:
  Index length(Index sequence) const { return starts_[sequence + 1] - starts_[sequence]; }
  void refuse_shared(const IndexTensor& from, const IndexTensor& to) const;

  Index kept_ = 0;
  std::vector<Index> starts_, sequences_, from_, to_;
};

struct CheckedIndices {
  CheckedPaging paging, index, entries, states;
  CheckedStateSlots state_slots;
  std::vector<Index> chosen;

  void read_chosen(const IndexTensor& given, Index experts);
  // Points the call at these values.
  void lend(Call& call) const;
};

}  // namespace torch_pypto
