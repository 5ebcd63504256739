// Notices when anything that was read from a model's modules has changed. Every step asks, about
// thousands of entries.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace torch_pypto {

class Watch {
 public:
  // owner.get(key), which is watched from now on.
  pybind11::object entry(const pybind11::dict& owner, const pybind11::str& key) {
    entries_.push_back({owner, key, pybind11::reinterpret_borrow<Object>(get(owner, key))});
    return entries_.back().value;
  }

  // Its class, its own `forward`, and how many hooks it has.
  void module(const pybind11::object& module) {
    const pybind11::dict state = module.attr("__dict__");
    entry(state, forward_);
    modules_.push_back({module, pybind11::type::of(module)});
    for (const pybind11::str& key : hook_keys_) {
      const pybind11::dict hooks = entry(state, key);
      sizes_.push_back({hooks, PyDict_GET_SIZE(hooks.ptr())});
    }
  }

  bool is_unchanged() const {
    constexpr std::size_t kAhead = 16;  // the last step's weights have pushed all this out of cache
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (i + kAhead < entries_.size()) __builtin_prefetch(entries_[i + kAhead].owner.ptr());
      if (!get(entries_[i].owner, entries_[i].key).is(entries_[i].value)) return false;
    }
    for (const auto& [module, type] : modules_) {
      if (!pybind11::type::handle_of(module).is(type)) return false;
    }
    for (const auto& [hooks, size] : sizes_) {
      if (PyDict_GET_SIZE(hooks.ptr()) != size) return false;
    }
    return true;
  }

  // Shows the garbage collector what it holds, since a hook or attribute may lead back to it.
  static void join_collection(PyHeapTypeObject* type) {
    type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
      Py_VISIT(Py_TYPE(self));
      if (!pybind11::detail::is_holder_constructed(self)) return 0;
      const Watch& watch = pybind11::cast<const Watch&>(self);
      for (const Entry& entry : watch.entries_) {
        Py_VISIT(entry.owner.ptr());
        Py_VISIT(entry.value.ptr());
      }
      for (const auto& each : watch.modules_) Py_VISIT(each.first.ptr());
      for (const auto& each : watch.sizes_) Py_VISIT(each.first.ptr());
      return 0;
    };
  }

 private:
  using Object = pybind11::object;

  struct Entry {
    Object owner, key, value;
  };

  static pybind11::handle get(pybind11::handle owner, pybind11::handle key) {
    PyObject* value = PyDict_GetItem(owner.ptr(), key.ptr());
    return value ? value : Py_None;
  }

  // A dictionary finds an interned name by its address.
  static pybind11::str interned(const char* name) {
    return pybind11::reinterpret_steal<pybind11::str>(PyUnicode_InternFromString(name));
  }

  const pybind11::str forward_ = interned("forward");
  const pybind11::str hook_keys_[2] = {interned("_forward_hooks"), interned("_forward_pre_hooks")};
  std::vector<Entry> entries_;
  std::vector<std::pair<Object, Object>> modules_;
  std::vector<std::pair<Object, Py_ssize_t>> sizes_;
};

}  // namespace torch_pypto
