// Reads a tensor's address, shape and strides through DLPack's C exchange interface, which needs
// no libtorch and no Python call. torch 2.9 lacks that, and is asked in Python.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "binding/tensor.h"

namespace torch_pypto {

class TensorReader {
 public:
  explicit TensorReader(pybind11::handle tensor_type)
      : type_(reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) {
    const auto table =
        pybind11::getattr(tensor_type, "__dlpack_c_exchange_api__", pybind11::none());
    if (table.is_none()) return;
    table_ = table.cast<pybind11::capsule>();
    if (table_->major != 1) throw pybind11::import_error("torch does not speak DLPack 1.x");
  }

  bool accepts(pybind11::handle object) const { return PyObject_TypeCheck(object.ptr(), type_); }

  Tensor operator()(pybind11::handle object) const {
    if (!table_) return ask(object);
    Tensor tensor;
    if (table_->describe(object.ptr(), &tensor) != 0) throw pybind11::error_already_set();
    return tensor;
  }

 private:
  // The start of DLPackExchangeAPI.
  struct Table {
    std::uint32_t major, minor;
    void* previous;
    void* owning_conversions[3];
    int (*describe)(void* object, Tensor* out);
  };

  static Tensor ask(pybind11::handle object) {
    constexpr std::int32_t kHost = 1, kOtherDevice = 12;
    const pybind11::tuple shape = object.attr("shape"), strides = object.attr("stride")();
    const std::string dtype = pybind11::str(object.attr("dtype"));
    const std::size_t rank = shape.size();
    Tensor tensor;
    tensor.data = reinterpret_cast<void*>(object.attr("data_ptr")().cast<std::uintptr_t>());
    tensor.device_type = object.attr("is_cpu").cast<bool>() ? kHost : kOtherDevice;
    tensor.device_index = object.attr("get_device")().cast<std::int32_t>();
    tensor.rank = rank;
    tensor.code = dtype == "torch.bfloat16"            ? Tensor::kBFloat
                  : dtype.rfind("torch.float", 0) == 0 ? Tensor::kFloat
                  : dtype.rfind("torch.int", 0) == 0   ? Tensor::kInt
                                                       : Tensor::kOther;
    tensor.bits = 8 * object.attr("itemsize").cast<int>();
    tensor.sizes.reset(new Index[2 * rank]);
    for (std::size_t axis = 0; axis < rank; ++axis) {
      tensor.sizes[axis] = shape[axis].cast<Index>();
      tensor.sizes[rank + axis] = strides[axis].cast<Index>();
    }
    tensor.shape = tensor.sizes.get();
    tensor.strides = tensor.shape + rank;
    return tensor;
  }

  PyTypeObject* type_;
  const Table* table_ = nullptr;
};

}  // namespace torch_pypto
