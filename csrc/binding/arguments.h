// From an op's arguments to a Call. Python has checked their shapes and dtypes.
#pragma once

#include <cmath>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "binding/schema.h"

namespace torch_pypto {

// The name of each weight's format, by the weight's name.
using Formats = std::map<std::string, std::string>;
// Each adapter's projection and scale, in the order of the argument `adapters`.
using Adapted = std::vector<std::pair<std::string, float>>;

// All axes after the first, as one; a vector is one row.
inline Matrix as_matrix(const Tensor& tensor) {
  if (tensor.rank == 1) return {tensor.start(), 1, tensor.shape[0], 0, tensor.dtype()};
  const Index cols = tensor.shape[1] * (tensor.rank == 3 ? tensor.shape[2] : 1);
  return {tensor.start(), tensor.shape[0], cols, tensor.strides[0], tensor.dtype()};
}

// Calls of one signature differ only in their tensors' addresses.
struct CallTemplate {
  struct Address {
    std::size_t offset;    // of a pointer in the Call
    std::size_t position;  // of its tensor among the arguments
  };

  Call call;
  std::vector<Address> addresses;

  // `to` is a copy of `call`.
  void fill(Call& to, const Values& values) const {
    for (const auto& [offset, position] : addresses) {
      void* const start = values.start(position);
      std::memcpy(reinterpret_cast<char*>(&to) + offset, &start, sizeof start);
    }
  }
};

// Fills the fields of a template's Call by name. An absent argument leaves its field as it was.
// Pointers stay null in the template, so ask `has` whether a tensor is there.
class Arguments {
 public:
  Arguments(Schema& schema, const Values& values, const Formats& formats, const Adapted& adapted,
            CallTemplate& to)
      : schema_(schema), values_(values), formats_(formats), adapted_(adapted), to_(to) {
    schema_["adapters"], schema_["adapted"];
  }

  bool has(const std::string& name) { return !schema_[name].object(values_).is_none(); }
  Tensor tensor(const std::string& name) { return schema_[name].tensor(values_); }
  [[noreturn]] void unknown(const std::string& what) const { schema_.unknown(what); }

  template <class Scalar>
  void read(Scalar& field, const std::string& name) {
    if (has(name)) field = schema_[name].object(values_).cast<Scalar>();
  }

  void read(Matrix& field, const std::string& name) {
    if (const Tensor t = locate(&field.data, name)) field = as_matrix(t), field.data = nullptr;
  }

  void read(Norm& field, const std::string& name) {
    read(field.weight, name);
    read(field.bias, name + "_bias");
  }

  void read(Cache& field, const std::string& name) {
    if (const Tensor t = locate(&field.data, name)) {
      field = {nullptr, t.strides[0], t.strides[1], t.strides[2], t.shape[t.rank - 1], t.dtype()};
    }
  }

  void read(Unchecked& field, const std::string& name) {
    if (const Tensor t = locate(&field.data, name)) {
      field = {nullptr, t.shape[1], t.strides[0], t.strides[1], t.bits == 32};
    }
  }

  void read(Weight& field, const std::string& name) {
    read_weight(field, name);
    read(field.adapter, name);
  }

  void read(Adapter& field, const std::string& name) {
    for (std::size_t i = 0; i < adapted_.size(); ++i) {
      if (adapted_[i].first != name) continue;
      read_listed(field.a, 2 * i);
      read_listed(field.b, 2 * i + 1);
      field.scale = adapted_[i].second;
      read_adapters_.insert(name);
    }
  }

  void require_all_adapters_read() const {
    for (const auto& [name, scale] : adapted_) {
      if (!read_adapters_.count(name)) unknown("an adapter on " + name);
    }
  }

  void read_with_bias(Weight& field, const std::string& name) {
    read(field, name);
    read(field.bias, name + "_bias");
  }

  void read(Stack& field, const std::string& name) {
    const Strides strides = read_weight(field.first, name);
    field.values_stride = strides.values;
    field.scale_stride = strides.scale;
    field.order_stride = strides.order;
  }

  // For a stage that reads a weight's values itself, and so must ask for its adapter.
  void read_float(Weight& field, const std::string& name) {
    read_weight(field, name);
    if (field.format != Format::kFloat) unknown(name + " in the format " + formats_.at(name));
  }

  // Attention's factor. After the call's `head_dim` is known.
  void read_score_scale() {
    to_.call.scale = 1 / std::sqrt(double(to_.call.head_dim));
    read(to_.call.scale, "scale");
  }

 private:
  struct Strides {
    Index values, scale, order;
  };

  std::size_t offset_of(const void* pointer) const {
    const std::size_t offset = std::uintptr_t(pointer) - std::uintptr_t(&to_.call);
    if (offset >= sizeof(Call))
      throw std::logic_error("a tensor is read into no field of the call");
    return offset;
  }

  // Has every call put the tensor's address in `pointer`.
  Tensor locate(const void* pointer, const std::string& name) {
    const Argument argument = schema_[name];
    const std::size_t offset = offset_of(pointer);
    const Tensor tensor = argument.tensor(values_);
    if (tensor) to_.addresses.push_back({offset, argument.position});
    return tensor;
  }

  void read_listed(Matrix& field, std::size_t index) {
    field = as_matrix(values_.listed(index)), field.data = nullptr;
    to_.addresses.push_back({offset_of(&field.data), Values::kFirstListed + index});
  }

  // A row holds all the axes after that of `rows`. Returns the stride between a stack's matrices.
  Index read_first(Matrix& field, const std::string& name, int rows) {
    const Tensor t = locate(&field.data, name);
    if (!t) return 0;
    const Index cols = t.shape[rows + 1] * (t.rank > rows + 2 ? t.shape[rows + 2] : 1);
    field = {nullptr, t.shape[rows], cols, t.strides[rows], t.dtype()};
    return t.strides[0];
  }

  Strides read_weight(Weight& field, const std::string& name) {
    const int rows = tensor(name + "_weight").rank - 2;
    const Tensor order = locate(&field.order, name + "_weight_order");
    const Strides strides{read_first(field.values, name + "_weight", rows),
                          read_first(field.scale, name + "_weight_scale", rows),
                          order ? order.strides[0] : 0};
    schema_[name + "_weight_format"];  // `formats_` has it, and also those that a dtype tells
    if (has(name + "_weight")) field.format = format_of(name);
    field.outputs = field.values.rows;
    field.inputs = field.values.cols * kFormatLayouts[int(field.format)].per_element;
    return strides;
  }

  Format format_of(const std::string& name) const {
    const auto given = formats_.find(name);
    if (given == formats_.end()) unknown("the format of " + name);
    for (std::size_t i = 0; i < std::size(kFormatLayouts); ++i) {
      if (given->second == kFormatLayouts[i].name) return Format(i);
    }
    unknown(name + " in the format " + given->second);
  }

  Schema& schema_;
  const Values& values_;
  const Formats& formats_;
  const Adapted& adapted_;
  CallTemplate& to_;
  std::set<std::string> read_adapters_;
};

}  // namespace torch_pypto
