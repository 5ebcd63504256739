// Reads a tensor's address, shape and strides through DLPack's C exchange interface, which needs
// no libtorch and no Python call.
#pragma once

#include <pybind11/pybind11.h>

#include "tensor.h"

namespace torch_pypto {

class TensorReader {
 public:
  explicit TensorReader(pybind11::handle tensor_type)
      : type_(reinterpret_cast<PyTypeObject*>(tensor_type.ptr())),
        table_(tensor_type.attr("__dlpack_c_exchange_api__").cast<pybind11::capsule>()) {
    if (table_->major != 1) throw pybind11::import_error("torch does not speak DLPack 1.x");
  }

  bool accepts(pybind11::handle object) const { return PyObject_TypeCheck(object.ptr(), type_); }

  Tensor operator()(pybind11::handle object) const {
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

  PyTypeObject* type_;
  const Table* table_;
};

}  // namespace torch_pypto
