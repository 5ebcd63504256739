// torch_pypto._host: the host kernels, and the per-call work that every executor shares.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <vector>

#include "arguments.h"
#include "watch.h"

namespace py = pybind11;

namespace torch_pypto {
namespace {

struct InstructionSet {
  std::string name;
  void (*run)(const Call&, int);
};

// Those that this machine can run, the widest first.
std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16")) found.push_back({"avx512_bf16", run_avx512_bf16});
      found.push_back({"avx512_vnni", run_avx512_vnni});
    }
    found.push_back({"avx512", run_avx512});
  }
  // Every processor with these two has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", run_avx2});
  }
#endif
  found.push_back({"portable", run_portable});
  return found;
}

// Calls that have been checked and wait to run, in order.
class Queue {
 public:
  void push(const ArgumentReader& op, const py::tuple& args, py::object out,
            const InstructionSet& kernels) {
    Entry entry{op.indices(args), op.call(args, out), kernels.run, args, out};
    entries_.push_back(std::move(entry));
  }

  void run(int threads) {
    std::vector<Entry> entries = std::move(entries_);
    entries_.clear();
    const py::gil_scoped_release unlocked;
    for (Entry& entry : entries) {
      entry.indices.lend(entry.call);
      entry.run(entry.call, threads);
    }
  }

 private:
  struct Entry {
    CheckedIndices indices;
    Call call;
    void (*run)(const Call&, int);
    py::object args, out;  // keep the memory alive
  };

  std::vector<Entry> entries_;
};

template <class T>
void append(std::string& key, const T* items, std::size_t count = 1) {
  key.append(reinterpret_cast<const char*>(items), count * sizeof(T));
}

// Bytes that are equal for two calls that differ only in their tensors' contents.
py::bytes signature(const TensorReader& tensors, const py::tuple& args) {
  std::string key;
  key.reserve(2048);
  for (const py::handle arg : args) {
    if (arg.is_none()) {
      key += 'n';
    } else if (tensors.accepts(arg)) {
      const Tensor tensor = tensors(arg);
      const std::int32_t kind[] = {tensor.device_type, tensor.device_index, tensor.rank,
                                   tensor.code, tensor.bits};
      key += 't';
      append(key, kind, std::size(kind));
      append(key, tensor.shape, tensor.rank);
      append(key, tensor.strides, tensor.rank);
    } else if (PyUnicode_Check(arg.ptr())) {
      key += 's';
      key += arg.cast<std::string_view>();
    } else {
      const double number = arg.cast<double>();
      key += 'd';
      append(key, &number);
    }
  }
  return key;
}

}  // namespace

PYBIND11_MODULE(_host, module) {
  const TensorReader tensors(py::module_::import("torch").attr("Tensor"));

  module.def("signature", [tensors](const py::tuple& args) { return signature(tensors, args); });
  module.def("instruction_sets", instruction_sets);

  py::class_<InstructionSet>(module, "InstructionSet").def_readonly("name", &InstructionSet::name);

  py::class_<ArgumentReader>(module, "Op")
      .def(py::init([tensors](const std::vector<std::string>& names, py::tuple defaults) {
        return ArgumentReader(tensors, names, std::move(defaults));
      }))
      .def("check_indices",
           [](const ArgumentReader& op, const py::tuple& args) { op.indices(args); });

  py::class_<Queue>(module, "Queue")
      .def(py::init())
      .def("push", &Queue::push)
      .def("run", &Queue::run);

  py::class_<Watch>(module, "Watch", py::custom_type_setup(Watch::join_collection))
      .def(py::init())
      .def("entry", &Watch::entry)
      .def("module", &Watch::module)
      .def("is_unchanged", &Watch::is_unchanged);
}

}  // namespace torch_pypto
