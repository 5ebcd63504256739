// Notices when anything that a plan was made from has changed. Every step asks, about thousands of
// entries, so they are compared by address and never followed.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace torch_pypto {

class Watch {
 public:
  // Every key and value of a dictionary or of a class's own namespace, or every item of a list.
  void contents(const pybind11::object& container) {
    const std::size_t first = items_.size();
    for_each_item(container.ptr(), [&](PyObject* item) {
      items_.push_back(pybind11::reinterpret_borrow<Object>(item));
      return true;
    });
    containers_.push_back({container, first, items_.size(), version(container.ptr())});
  }

  // One entry of a dictionary, which may be absent.
  void entry(const pybind11::dict& owner, const pybind11::str& key) {
    entries_.push_back({owner, key, pybind11::reinterpret_borrow<Object>(get(owner, key))});
  }

  // An attribute whose values can be compared with ==.
  void attribute(const pybind11::object& owner, const pybind11::str& name) {
    attributes_.push_back({owner, name, owner.attr(name)});
  }

  // A function's code and defaults.
  void function(const pybind11::object& function) {
    PyObject* own = function.ptr();
    if (!PyFunction_Check(own)) throw pybind11::type_error("not a function");
    functions_.push_back(
        {function, part_of(PyFunction_GET_CODE(own)), part_of(PyFunction_GET_DEFAULTS(own))});
  }

  void type(const pybind11::object& object) {
    types_.push_back({object, pybind11::type::of(object)});
  }

  // A module's class and attributes, and the tables in which it keeps tensors, children and hooks.
  void module(const pybind11::object& module) {
    const pybind11::dict state = module.attr("__dict__");
    type(module);
    contents(state);
    static PyObject* const tables[] = {
        PyUnicode_InternFromString("_parameters"), PyUnicode_InternFromString("_buffers"),
        PyUnicode_InternFromString("_modules"), PyUnicode_InternFromString("_forward_hooks"),
        PyUnicode_InternFromString("_forward_pre_hooks")};
    for (PyObject* table : tables) contents(part_of(get(state, table).ptr()));
  }

  void include(const pybind11::object& other) {
    others_.push_back({other, &other.cast<const Watch&>()});
  }

  bool is_unchanged() const {
    constexpr std::size_t kAhead = 8;  // the last step's weights have pushed all this out of cache
    for (std::size_t i = 0; i < containers_.size(); ++i) {
      if (i + kAhead < containers_.size()) __builtin_prefetch(containers_[i + kAhead].object.ptr());
      const std::uint64_t now = version(containers_[i].object.ptr());
      if (now && now == containers_[i].version) continue;
      std::size_t at = containers_[i].first;
      const std::size_t end = containers_[i].end;
      const auto is_same = [&](PyObject* item) { return at < end && items_[at++].ptr() == item; };
      if (!for_each_item(containers_[i].object.ptr(), is_same) || at != end) return false;
    }
    for (const auto& [owner, key, value] : entries_) {
      if (!get(owner, key).is(value)) return false;
    }
    for (const auto& [owner, name, value] : attributes_) {
      const Object now = owner.attr(name);
      if (!now.is(value) && !now.equal(value)) return false;
    }
    for (const auto& [function, code, defaults] : functions_) {
      if (PyFunction_GET_CODE(function.ptr()) != code.ptr()) return false;
      if (PyFunction_GET_DEFAULTS(function.ptr()) != defaults.ptr()) return false;
    }
    for (const auto& [object, type] : types_) {
      if (!pybind11::type::handle_of(object).is(type)) return false;
    }
    for (const auto& other : others_) {
      if (!other.second->is_unchanged()) return false;
    }
    return true;
  }

  static void set_up_type(PyHeapTypeObject* type) {
    // Dynamo traces into a property, but reads a C attribute and guards the graph on its value.
    static PyGetSetDef attributes[] = {{"is_unchanged", get_is_unchanged}, {}};
    type->ht_type.tp_getset = attributes;
    // A hook or an attribute may lead back to the watch.
    type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    type->ht_type.tp_traverse = traverse;
  }

 private:
  using Object = pybind11::object;

  struct Container {
    Object object;
    std::size_t first, end;  // in `items_`
    std::uint64_t version;
  };

  struct Entry {
    Object owner, key, value;
  };

  static PyObject* namespace_of(PyObject* container) {
    return PyType_Check(container) ? reinterpret_cast<PyTypeObject*>(container)->tp_dict
                                   : container;
  }

  // Up to Python 3.11 a dictionary is stamped at every change, which saves comparing it. Otherwise
  // 0.
  static std::uint64_t version([[maybe_unused]] PyObject* container) {
#if PY_VERSION_HEX < 0x030C0000
    PyObject* dict = namespace_of(container);
    if (dict && PyDict_Check(dict)) return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#endif
    return 0;
  }

  static Object part_of(PyObject* part) { return pybind11::reinterpret_borrow<Object>(part); }

  // Stops, and returns false, when `visit` does.
  template <class Visit>
  static bool for_each_item(PyObject* container, Visit visit) {
    if (PyList_Check(container)) {
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(container); ++i) {
        if (!visit(PyList_GET_ITEM(container, i))) return false;
      }
      return true;
    }
    PyObject* dict = namespace_of(container);
    if (!dict || !PyDict_Check(dict)) throw pybind11::type_error("not a dict, a list or a class");
    PyObject *key, *value;
    for (Py_ssize_t at = 0, left = PyDict_GET_SIZE(dict); left > 0; --left) {
      if (!PyDict_Next(dict, &at, &key, &value) || !visit(key) || !visit(value)) return false;
    }
    return true;
  }

  static pybind11::handle get(pybind11::handle owner, pybind11::handle key) {
    PyObject* value = PyDict_GetItem(owner.ptr(), key.ptr());
    return value ? value : Py_None;
  }

  static PyObject* get_is_unchanged(PyObject* self, void*) {
    try {
      return PyBool_FromLong(pybind11::cast<const Watch&>(self).is_unchanged());
    } catch (pybind11::error_already_set& error) {
      error.restore();
      return nullptr;
    }
  }

  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!pybind11::detail::is_holder_constructed(self)) return 0;
    const Watch& watch = pybind11::cast<const Watch&>(self);
    for (const Container& each : watch.containers_) Py_VISIT(each.object.ptr());
    for (const Object& each : watch.items_) Py_VISIT(each.ptr());
    for (const auto* entries : {&watch.entries_, &watch.attributes_, &watch.functions_}) {
      for (const Entry& each : *entries) {
        Py_VISIT(each.owner.ptr());
        Py_VISIT(each.value.ptr());
      }
    }
    for (const auto& each : watch.types_) Py_VISIT(each.first.ptr());
    for (const auto& each : watch.others_) Py_VISIT(each.first.ptr());
    return 0;
  }

  std::vector<Container> containers_;
  std::vector<Object> items_;  // held, so that no other object can take one's address
  std::vector<Entry> entries_, attributes_, functions_;
  std::vector<std::pair<Object, Object>> types_;
  std::vector<std::pair<Object, const Watch*>> others_;
};

}  // namespace torch_pypto
