// The activations that enter projections.
#pragma once

#include "products/adapter.h"
#include "products/formats.h"

namespace torch_pypto {
namespace {

// Rows of activations, packed once for each form in which some weight reads them.
class Input {
 public:
  // For jobs of any rows. `readers` are weights of one width, of which any may be absent.
  template <class... Readers>
  Input(Dtype model, Index rows, Arena& arena, const Readers&... readers)
      : Input(model, rows, Jobs::kAny) {
    static_assert(sizeof...(readers) <= kMostReaders);
    (add_reader(readers, arena), ...);
  }

  // For jobs that all start at the first row.
  template <class... Readers>
  static Input whole(Dtype model, Index rows, Arena& arena, const Readers&... readers) {
    static_assert(sizeof...(readers) <= kMostReaders);
    Input input(model, rows, Jobs::kWhole);
    (input.add_reader(readers, arena), ...);
    return input;
  }

  // Likewise, for results that cannot bear the rounding of decoded weights to bf16.
  template <class... Readers>
  static Input precise(Dtype model, Index rows, Arena& arena, const Readers&... readers) {
    static_assert(sizeof...(readers) <= kMostReaders);
    Input input(model, rows, Jobs::kWhole);
    input.is_precise_ = true;
    (input.add_reader(readers, arena), ...);
    return input;
  }

  // For jobs that share no row, each with a weight like `reader`.
  static Input parted(Dtype model, Index rows, Arena& arena, const Weight& reader) {
    Input input(model, rows, Jobs::kParted);
    input.add_reader(reader, arena);
    return input;
  }

  NEVER_INLINE void fill(Index index, const float* x) const {
    for (int i = 0; i < count_; ++i) {
      pack(rows_of(forms_[i], {0, rows_}), index, x, width_, forms_[i].order, model_);
    }
  }

  // A row of a parted input. The order of its job's weight lies `order_offset` after the reader's.
  void fill(Index index, const float* x, Range job, const Weight& reader,
            Index order_offset) const {
    const std::int32_t* order = reader.order ? reader.order + order_offset : nullptr;
    pack(for_reader(reader, job), index - job.first, x, width_, order, model_);
  }

  NEVER_INLINE Activations for_reader(const Weight& reader, Range job) const {
    return rows_of(forms_[find(form_for(reader, job.size()))], job);
  }

 private:
  enum class Jobs { kAny, kWhole, kParted };

  struct Form {
    Packing packing;
    bool is_interleaved;
    const std::int32_t* order;
    char* data = nullptr;
    Index row_bytes = 0;
    Int8Header* headers = nullptr;
  };

  static constexpr int kMostReaders = 5;
  static constexpr int kMostForms = kMostReaders + 2;  // adapters are in the model's dtype or fp32

  Input(Dtype model, Index rows, Jobs jobs) : model_(model), rows_(rows), jobs_(jobs) {}

  Form form_for(const Weight& reader, Index tokens) const {
    const Reading reading = traits(reader).reading(reader, model_, is_precise_);
    const bool is_many =
        jobs_ != Jobs::kAny && (jobs_ == Jobs::kWhole ? rows_ : tokens) > reading.most_few;
    return {is_many ? reading.many : reading.few, is_many, reader.order};
  }

  // `count_` if it is not there.
  int find(const Form& form) const {
    const auto matches = [&](const Form& other) {
      return other.packing == form.packing && other.is_interleaved == form.is_interleaved &&
             other.order == form.order;
    };
    int i = 0;
    while (i < count_ && !matches(forms_[i])) ++i;
    return i;
  }

  Activations rows_of(const Form& form, Range job) const {
    const Index laid_out = jobs_ == Jobs::kWhole ? rows_ : job.size();
    return {form.packing, form.data + job.first * form.row_bytes, form.row_bytes,
            form.headers ? form.headers + job.first : nullptr, form.is_interleaved ? laid_out : 0};
  }

  NEVER_INLINE void add_reader(const Weight& reader, Arena& arena) {
    if (!reader) return;
    if (reader.adapter) add_reader(down_projection(reader.adapter), arena);
    width_ = reader.inputs;
    add_form(form_for(reader, rows_), arena);
    if (jobs_ == Jobs::kParted) add_form(form_for(reader, 1), arena);
  }

  void add_form(Form form, Arena& arena) {
    if (find(form) < count_) return;
    form.row_bytes = packed_bytes(form.packing, width_);
    form.data = arena.take<char>(rows_ * form.row_bytes);
    if (form.packing == Packing::kInt8) form.headers = arena.take<Int8Header>(rows_);
    forms_[count_++] = form;
  }

  const Dtype model_;
  const Index rows_;
  const Jobs jobs_;
  bool is_precise_ = false;
  Index width_ = 0;
  int count_ = 0;
  Form forms_[kMostForms];
};

}  // namespace
}  // namespace torch_pypto
