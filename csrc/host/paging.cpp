#include "paging.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>

namespace torch_pypto {
namespace {

using std::to_string;

Index element(const Tensor& tensor, Index offset) {
  return tensor.bits == 32 ? static_cast<const std::int32_t*>(tensor.start())[offset]
                           : static_cast<const Index*>(tensor.start())[offset];
}

[[noreturn]] void refuse(const char* name, const std::string& index, Index value,
                         const std::string& why) {
  throw std::out_of_range(name + ("[" + index + "] is ") + to_string(value) + ", but " + why);
}

}  // namespace

CheckedPaging::CheckedPaging(const PagingArguments& arguments) : window_(arguments.window) {
  if (!arguments.key_cache) return;
  pages_ = arguments.key_cache.shape[0];
  page_size_ = arguments.key_cache.shape[1];
  if (arguments.slots) read_slots(arguments.slots);
  if (!arguments.lengths) return;
  read_sequences(arguments.query_starts, arguments.lengths.shape[0]);
  read_lengths(arguments.lengths, arguments.block_table.shape[1] * page_size_, arguments.mask);
  read_table(arguments.block_table);
}

Paging CheckedPaging::view() const {
  return {slots_.data(),
          lengths_.empty() ? nullptr : lengths_.data(),
          sequences_.data(),
          table_.data(),
          table_width_,
          page_size_,
          window_};
}

void CheckedPaging::read_slots(const Tensor& slots) {
  slots_.resize(slots.shape[0]);
  for (Index i = 0; i < slots.shape[0]; ++i) {
    const Index slot = slots_[i] = element(slots, i * slots.strides[0]);
    if (slot < -1 || slot >= pages_ * page_size_) {
      refuse("slots", to_string(i), slot,
             "the cache has " + to_string(pages_ * page_size_) + " slots (-1 writes nothing)");
    }
  }
}

void CheckedPaging::read_sequences(const Tensor& query_starts, Index tokens) {
  sequences_.resize(tokens);
  if (!query_starts) return std::iota(sequences_.begin(), sequences_.end(), 0);
  const Index last = query_starts.shape[0] - 1;
  for (Index i = 0, previous = 0; i <= last; ++i) {
    const Index start = element(query_starts, i * query_starts.strides[0]);
    if (start < previous || start > tokens || (i == 0 && start != 0) ||
        (i == last && start != tokens)) {
      refuse("query_starts", to_string(i), start,
             "it must rise from 0 to the number of tokens, " + to_string(tokens));
    }
    std::fill(sequences_.begin() + previous, sequences_.begin() + start, i - 1);
    previous = start;
  }
}

void CheckedPaging::read_lengths(const Tensor& lengths, Index capacity, const Tensor& mask) {
  lengths_.resize(lengths.shape[0]);
  for (Index i = 0; i < lengths.shape[0]; ++i) {
    const Index length = lengths_[i] = element(lengths, i * lengths.strides[0]);
    if (length < 0 || length > capacity) {
      refuse("lengths", to_string(i), length,
             "a row of block_table holds 0 to " + to_string(capacity) + " tokens");
    }
    if (mask && length > mask.shape[1]) {
      refuse("lengths", to_string(i), length, "mask has " + to_string(mask.shape[1]) + " columns");
    }
  }
}

// Only entries that some token sees are read, so the rest may hold anything.
void CheckedPaging::read_table(const Tensor& block_table) {
  for (const Index length : lengths_) {
    table_width_ = std::max(table_width_, (length + page_size_ - 1) / page_size_);
  }
  table_.resize(block_table.shape[0] * table_width_);
  for (std::size_t token = 0; token < lengths_.size(); ++token) {
    const Index length = lengths_[token], row = sequences_[token];
    const Index first = window_ ? std::max<Index>(length - window_, 0) / page_size_ : 0;
    for (Index column = first; column * page_size_ < length; ++column) {
      const Index page =
          element(block_table, row * block_table.strides[0] + column * block_table.strides[1]);
      if (page < 0 || page >= pages_) {
        refuse("block_table", to_string(row) + ", " + to_string(column), page,
               "the cache has " + to_string(pages_) + " pages");
      }
      table_[row * table_width_ + column] = page;
    }
  }
}

}  // namespace torch_pypto
