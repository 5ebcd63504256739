// torch_pypto._host: the host kernels, and the per-call work that every executor shares.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "binding/batch.h"
#include "binding/watch.h"

namespace py = pybind11;

namespace torch_pypto {
namespace {

// Adds a call if `plans` has (executor, Launcher) for its signature. Otherwise returns None.
py::object add_planned(Batch& batch, const py::dict& plans, const Values& values) {
  PyObject* plan = PyDict_GetItem(plans.ptr(), values.signature().ptr());
  if (!plan) return py::none();
  const py::object runner = py::reinterpret_borrow<py::tuple>(plan)[1];
  if (!py::isinstance<Launcher>(runner)) return py::none();
  return batch.add(runner.cast<const Launcher&>(), values);
}

}  // namespace

PYBIND11_MODULE(_host, module) {
  const TensorReader tensors(py::module_::import("torch").attr("Tensor"));

  module.def("signature",
             [tensors](const py::tuple& args) { return Values(tensors, args).signature(); });
  module.def("instruction_sets", instruction_sets);

  py::class_<InstructionSet>(module, "InstructionSet").def_readonly("name", &InstructionSet::name);

  py::list formats;
  for (const FormatLayout& layout : kFormatLayouts) formats.append(layout.name);
  module.attr("FORMATS") = formats;

  py::class_<Op>(module, "Op")
      .def(py::init<std::string, std::vector<std::string>, py::tuple>())
      .def("check_indices",
           [tensors](const Op& op, const py::tuple& args) { op.indices({tensors, args}); });

  py::class_<Launcher>(module, "Launcher")
      .def(py::init([tensors](const Op& op, const py::tuple& args, const Formats& formats,
                              const InstructionSet& kernels, const py::object& allocate,
                              const Adapted& adapted) {
        return Launcher{op, op.bind({tensors, args}, formats, adapted), kernels, allocate};
      }));

  py::class_<Batch>(module, "Batch")
      .def(py::init([tensors] { return Batch(tensors); }))
      .def("add", [tensors](Batch& batch, const Launcher& launcher,
                            const py::tuple& args) { return batch.add(launcher, {tensors, args}); })
      .def("add_planned",
           [tensors](Batch& batch, const py::dict& plans, const py::tuple& args) {
             return add_planned(batch, plans, {tensors, args});
           })
      .def("run", &Batch::run);

  py::class_<Watch>(module, "Watch", py::custom_type_setup(Watch::set_up_type))
      .def(py::init())
      .def("contents", &Watch::contents)
      .def("entry", &Watch::entry)
      .def("attribute", &Watch::attribute)
      .def("function", &Watch::function)
      .def("type", &Watch::type)
      .def("module", &Watch::module)
      .def("include", &Watch::include);
}

}  // namespace torch_pypto
