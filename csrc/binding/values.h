// The values that an op was called with.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "binding/tensor_reader.h"

namespace torch_pypto {

// Reading its tensors is much of a call's cost, so each is read once.
class Values {
 public:
  // The tensors in an argument that is a list have the positions from here on, past any schema's.
  static constexpr std::size_t kFirstListed = 128;

  Values(const TensorReader& reader, const pybind11::tuple& args)
      : args_(args), tensors_(args.size()) {
    for (std::size_t i = 0; i < size(); ++i) {
      if (object(i).is_none()) continue;
      if (reader.accepts(object(i))) {
        tensors_[i] = read(reader, object(i));
      } else if (is_list(i)) {
        listed_.reserve(pybind11::len(object(i)));
        for (const pybind11::handle item : object(i)) listed_.push_back(read(reader, item));
      }
    }
  }

  const pybind11::tuple& objects() const { return args_; }
  std::size_t size() const { return tensors_.size(); }
  pybind11::handle object(std::size_t i) const { return PyTuple_GET_ITEM(args_.ptr(), i); }
  Tensor tensor(std::size_t i) const { return i < size() ? tensors_[i] : Tensor{}; }
  const Tensor& listed(std::size_t i) const { return listed_.at(i); }
  void* start(std::size_t i) const {
    return (i < kFirstListed ? tensors_.at(i) : listed(i - kFirstListed)).start();
  }

  // Bytes that are equal for two calls that differ only in their tensors' contents.
  pybind11::bytes signature() const {
    std::string key;
    key.reserve(1000);
    for (std::size_t i = 0; i < size(); ++i) {
      const Tensor& tensor = tensors_[i];
      if (object(i).is_none()) {
        key += 'n';
      } else if (tensor.device_type) {  // DLPack counts them from 1
        describe(key, tensor);
      } else if (is_list(i)) {
        key += 'l';
      } else if (PyUnicode_Check(object(i).ptr())) {
        key += 's';
        key += object(i).cast<std::string_view>();
      } else {
        const double number = object(i).cast<double>();
        key += 'd';
        append(key, &number);
      }
    }
    for (const Tensor& tensor : listed_) describe(key, tensor);
    return key;
  }

 private:
  bool is_list(std::size_t i) const {
    return PyList_Check(object(i).ptr()) || PyTuple_Check(object(i).ptr());
  }

  static Tensor read(const TensorReader& reader, pybind11::handle object) {
    if (!reader.accepts(object)) throw pybind11::type_error("a list may hold only tensors");
    const Tensor tensor = reader(object);
    check_storage(object, tensor);
    return tensor;
  }

  static void describe(std::string& key, const Tensor& tensor) {
    const std::int16_t kind[] = {std::int16_t(tensor.device_type),
                                 std::int16_t(tensor.device_index), std::int16_t(tensor.rank),
                                 tensor.code, tensor.bits};
    key += 't';
    append(key, kind, std::size(kind));
    append(key, tensor.shape, tensor.rank);
    append(key, tensor.strides, tensor.rank);
  }

  // A tensor whose storage was freed starts at null plus its offset. The kernels would take that
  // for an absent argument, or read it. Asking costs a call, so only a low address is asked about.
  static void check_storage(pybind11::handle object, const Tensor& tensor) {
    constexpr std::uint64_t kLargestOffset = 1ull << 40;
    if (reinterpret_cast<std::uintptr_t>(tensor.start()) >= kLargestOffset) return;
    if (object.attr("untyped_storage")().attr("nbytes")().cast<Index>() > 0) return;
    if (object.attr("numel")().cast<Index>() == 0) return;
    const std::string shape = pybind11::str(pybind11::list(object.attr("shape")));
    throw pybind11::value_error("the storage of a tensor of shape " + shape + " has been freed");
  }

  template <class T>
  static void append(std::string& key, const T* items, std::size_t count = 1) {
    key.append(reinterpret_cast<const char*>(items), count * sizeof(T));
  }

  const pybind11::tuple& args_;
  std::vector<Tensor> tensors_, listed_;
};

}  // namespace torch_pypto
