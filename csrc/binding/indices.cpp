#include "binding/indices.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <unordered_map>

namespace torch_pypto {
namespace {

using std::to_string;

Index element(const Tensor& tensor, Index offset) {
  return tensor.bits == 32 ? static_cast<const std::int32_t*>(tensor.start())[offset]
                           : static_cast<const Index*>(tensor.start())[offset];
}

[[noreturn]] void fail(const char* name, const std::string& index, Index value,
                       const std::string& why) {
  throw std::out_of_range(name + ("[" + index + "] is ") + to_string(value) + ", but " + why);
}

// Without `query_starts`, each token is a sequence.
std::vector<Index> read_starts(const IndexTensor& query_starts, Index tokens) {
  std::vector<Index> starts(query_starts.tensor ? query_starts.tensor.shape[0] : tokens + 1);
  std::iota(starts.begin(), starts.end(), 0);
  for (Index i = 0, last = starts.size() - 1; query_starts.tensor && i <= last; ++i) {
    const Index start = starts[i] = query_starts[i];
    if ((i ? start < starts[i - 1] : start != 0) || start > tokens ||
        (i == last && start != tokens)) {
      query_starts.refuse(i, "it must rise from 0 to the number of tokens, " + to_string(tokens));
    }
  }
  return starts;
}

// Each token's sequence.
std::vector<Index> sequences_of(const std::vector<Index>& starts) {
  std::vector<Index> sequences;
  for (std::size_t i = 1; i < starts.size(); ++i) sequences.resize(starts[i], i - 1);
  return sequences;
}

}  // namespace

Index IndexTensor::operator[](Index i) const { return element(tensor, i * tensor.strides[0]); }

Index IndexTensor::at(Index row, Index column) const {
  return element(tensor, row * tensor.strides[0] + column * tensor.strides[1]);
}

void IndexTensor::refuse(Index i, const std::string& why) const {
  fail(name, to_string(i), (*this)[i], why);
}

void IndexTensor::refuse(Index row, Index column, const std::string& why) const {
  fail(name, to_string(row) + ", " + to_string(column), at(row, column), why);
}

CheckedPaging::CheckedPaging(const Tensor& cache, const IndexTensor& table,
                             const IndexTensor& query_starts, Index tokens)
    : given_table_(table), tokens_(tokens), pages_(cache.shape[0]), page_size_(cache.shape[1]) {
  sequences_ = sequences_of(read_starts(query_starts, tokens));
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

Index CheckedPaging::read_length(const IndexTensor& lengths, Index token) const {
  const Index length = lengths[token];
  if (length < 0 || length > capacity()) {
    lengths.refuse(
        token,
        "a row of " + (given_table_.name + (" holds 0 to " + to_string(capacity()))) + " tokens");
  }
  return length;
}

// A token sees from position first(token) up to its length. Only the pages that some token sees are
// read, so the rest of the table may hold anything.
template <class First>
void CheckedPaging::read_table(First first) {
  for (const Index length : lengths_) {
    table_width_ = std::max(table_width_, (length + page_size_ - 1) / page_size_);
  }
  table_.resize(given_table_.tensor.shape[0] * table_width_);
  for (Index token = 0; token < tokens_; ++token) {
    const Index length = lengths_[token], row = sequences_[token];
    for (Index column = first(token) / page_size_; column * page_size_ < length; ++column) {
      const Index page = table_[row * table_width_ + column] = given_table_.at(row, column);
      if (page < 0 || page >= pages_) {
        given_table_.refuse(row, column, "the cache has " + to_string(pages_) + " pages");
      }
    }
  }
}

Index CheckedPaging::last_slot(Index token) const {
  const Index position = lengths_[token] - 1;
  const Index page = table_[sequences_[token] * table_width_ + position / page_size_];
  return page * page_size_ + position % page_size_;
}

void CheckedPaging::read_slots(const IndexTensor& slots) {
  if (!slots.tensor) return;
  slots_.resize(tokens_);
  for (Index i = 0; i < tokens_; ++i) {
    const Index slot = slots_[i] = slots[i];
    if (slot < -1 || slot >= pages_ * page_size_) {
      slots.refuse(
          i, "the cache has " + to_string(pages_ * page_size_) + " slots (-1 writes nothing)");
    }
  }
}

void CheckedPaging::read_lengths(const IndexTensor& lengths, Index window,
                                 std::initializer_list<IndexTensor> by_position) {
  if (!lengths.tensor) return;
  window_ = window;
  lengths_.resize(tokens_);
  for (Index i = 0; i < tokens_; ++i) {
    lengths_[i] = read_length(lengths, i);
    for (const auto& [tensor, name] : by_position) {
      if (tensor && lengths_[i] > tensor.shape[1]) {
        lengths.refuse(i, name + (" has " + to_string(tensor.shape[1])) + " columns");
      }
    }
  }
  read_table([&](Index i) { return window ? std::max<Index>(lengths_[i] - window, 0) : 0; });
}

void CheckedPaging::read_entries(const IndexTensor& counts, Index rate) {
  lengths_.resize(tokens_);
  slots_.resize(tokens_);
  for (Index i = 0; i < tokens_; ++i) {
    const Index count = counts[i];
    if (count < 0 || count / rate > capacity()) {
      counts.refuse(i, "a row of " +
                           (given_table_.name + (" holds 0 to " + to_string(capacity()))) +
                           " entries of " + to_string(rate) + " tokens");
    }
    lengths_[i] = count / rate;
    slots_[i] = count > 0 && count % rate == 0 ? 0 : -1;
  }
  read_table([](Index) { return 0; });
  for (Index i = 0; i < tokens_; ++i) {
    if (slots_[i] == 0) slots_[i] = last_slot(i);
  }
}

void CheckedPaging::read_states(const IndexTensor& lengths, const IndexTensor& counts, Index rate,
                                Index span) {
  std::vector<Index> firsts(tokens_);
  lengths_.resize(tokens_);
  for (Index i = 0; i < tokens_; ++i) {
    const Index count = counts[i];
    if (count == 0) continue;
    const Index needed = count % rate == 0 ? std::min(count, span) : 1;
    lengths_[i] = read_length(lengths, i);
    firsts[i] = lengths_[i] - needed;
    if (firsts[i] < 0) {
      lengths.refuse(i, "a token whose count is " + to_string(count) + " needs " +
                            to_string(needed) + " positions");
    }
  }
  read_table([&](Index i) { return firsts[i]; });
  slots_.resize(tokens_);
  for (Index i = 0; i < tokens_; ++i) slots_[i] = lengths_[i] ? last_slot(i) : -1;
}

CheckedStateSlots::CheckedStateSlots(Index slots, const IndexTensor& from, const IndexTensor& to,
                                     const IndexTensor& query_starts, Index tokens)
    : kept_(to.tensor.shape[1]),
      starts_(read_starts(query_starts, tokens)),
      sequences_(sequences_of(starts_)) {
  const auto is_outside = [=](Index slot) { return slot < -1 || slot >= slots; };
  const auto why = [=](const char* none) {
    return "the caches have " + to_string(slots) + " slots (-1 " + none + ")";
  };
  for (Index i = 0; i < from.tensor.shape[0]; ++i) {
    if (is_outside(from_.emplace_back(from[i]))) from.refuse(i, why("starts from zeros"));
    for (Index j = 0; j < kept_; ++j) {
      if (is_outside(to_.emplace_back(to.at(i, j)))) to.refuse(i, j, why("writes nothing"));
    }
  }
  refuse_shared(from, to);
}

// Sequences run in any order, so the result would depend on which came first.
void CheckedStateSlots::refuse_shared(const IndexTensor& from, const IndexTensor& to) const {
  const Index count = from_.size();
  const auto why = [](Index writer) {
    return "sequence " + to_string(writer) + " writes that slot";
  };
  std::unordered_map<Index, Index> writers;
  for (Index i = 0; i < count; ++i) {
    for (Index j = 0; j < std::min(kept_, length(i)); ++j) {
      if (to_[i * kept_ + j] < 0) continue;
      const Index writer = writers.emplace(to_[i * kept_ + j], i).first->second;
      if (writer != i) to.refuse(i, j, why(writer));
    }
  }
  for (Index i = 0; i < count; ++i) {
    const auto found = length(i) ? writers.find(from_[i]) : writers.end();
    if (found != writers.end() && found->second != i) from.refuse(i, why(found->second));
  }
}

StateSlots CheckedStateSlots::view() const {
  return {sequences_.data(), starts_.data(), from_.data(), to_.data(), kept_};
}

void CheckedIndices::read_chosen(const IndexTensor& given, Index experts) {
  for (Index token = 0; token < given.tensor.shape[0]; ++token) {
    for (Index i = 0; i < given.tensor.shape[1]; ++i) {
      const Index expert = chosen.emplace_back(given.at(token, i));
      if (expert < 0 || expert >= experts) {
        given.refuse(token, i, "router_weight has " + to_string(experts) + " experts");
      }
    }
  }
}

void CheckedIndices::lend(Call& call) const {
  call.paging = paging.view();
  call.indexer.paging = index.view();
  call.compressed.entries = entries.view();
  call.compressed.states = states.view();
  call.delta.slots = state_slots.view();
  call.moe.chosen = chosen.empty() ? nullptr : chosen.data();
}

}  // namespace torch_pypto
