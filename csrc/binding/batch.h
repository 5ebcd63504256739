// Calls of the host kernels that are checked one by one, and then run by one team of threads.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "binding/instruction_sets.h"
#include "binding/op.h"

namespace torch_pypto {

// How to make any call of one signature, and no other. `allocate()` makes its result.
struct Launcher {
  Op op;
  CallTemplate bound;
  InstructionSet kernels;
  pybind11::object allocate;
};

class Batch {
 public:
  explicit Batch(const TensorReader& tensors) : tensors_(tensors) {}

  // Returns the call's result, which holds nothing until `run`.
  pybind11::object add(const Launcher& launcher, const Values& values) {
    const pybind11::object out = launcher.allocate();
    std::unique_ptr<Entry> entry(new Entry{launcher.op.indices(values), launcher.bound.call,
                                           launcher.kernels.run, values.objects(), out});
    launcher.bound.fill(entry->call, values);
    entry->call.out = as_matrix(tensors_(out));
    entries_.push_back(std::move(entry));
    return out;
  }

  void run(int threads) {
    const auto entries = std::exchange(entries_, {});
    const pybind11::gil_scoped_release unlocked;
    std::vector<const Call*> calls;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      Entry& entry = *entries[i];
      entry.indices.lend(entry.call);
      calls.push_back(&entry.call);
      if (i + 1 < entries.size() && entries[i + 1]->run == entry.run) continue;
      entry.run(calls.data(), calls.size(), threads);
      calls.clear();
    }
  }

 private:
  struct Entry {
    CheckedIndices indices;
    Call call;
    Kernels* run;
    pybind11::object args, out;  // keep the memory alive
  };

  TensorReader tensors_;
  std::vector<std::unique_ptr<Entry>> entries_;
};

}  // namespace torch_pypto
