// The names of an op's arguments, as Python declares them.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>
#include <vector>

#include "binding/indices.h"
#include "binding/values.h"

namespace torch_pypto {

// Where an argument stands. One that the op does not take stands past the end, and is None.
struct Argument {
  std::string name;
  std::size_t position;
  pybind11::object otherwise;  // the dispatcher leaves trailing defaults out

  pybind11::handle object(const Values& values) const {
    return position < values.size() ? values.object(position) : pybind11::handle(otherwise);
  }
  Tensor tensor(const Values& values) const { return values.tensor(position); }
  IndexTensor indices(const Values& values) const { return {tensor(values), name.c_str()}; }
};

// Notes which names are asked for, so that none can be ignored unnoticed.
class Schema {
 public:
  Schema(std::string op, std::vector<std::string> names, pybind11::tuple defaults)
      : op_(op), names_(names), defaults_(defaults), is_known_(names.size()) {
    (*this)["executor"];
  }

  Argument operator[](const std::string& name) {
    const std::size_t position = std::find(names_.begin(), names_.end(), name) - names_.begin();
    if (position == names_.size()) return {name, position, pybind11::none()};
    is_known_[position] = true;
    return {name, position, defaults_[position]};
  }

  void require_all_known() const {
    for (std::size_t i = 0; i < names_.size(); ++i) {
      if (!is_known_[i]) unknown("the argument " + names_[i]);
    }
  }

  [[noreturn]] void unknown(const std::string& what) const {
    pybind11::set_error(PyExc_NotImplementedError,
                        (op_ + ": the host kernels do not know " + what).c_str());
    throw pybind11::error_already_set();
  }

 private:
  std::string op_;
  std::vector<std::string> names_;
  pybind11::tuple defaults_;
  std::vector<bool> is_known_;
};

}  // namespace torch_pypto
