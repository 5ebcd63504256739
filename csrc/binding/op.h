// An op's definition, joined by name to the schema that Python declares.
#pragma once

#include "binding/families/deepseek_v4.h"
#include "binding/families/gated_delta.h"
#include "binding/families/gqa.h"
#include "binding/families/mla.h"
#include "binding/families/moe.h"

namespace torch_pypto {

class Op {
 public:
  Op(const std::string& name, const std::vector<std::string>& names, pybind11::tuple defaults)
      : schema_(name, names, defaults), definition_(find(name)) {
    for (const auto make : definition_.index_checks) checks_.push_back(make(schema_));
  }

  CheckedIndices indices(const Values& values) const {
    CheckedIndices checked;
    for (const IndexCheck& check : checks_) check(values, checked);
    return checked;
  }

  // For all calls with the signature of `values`.
  CallTemplate bind(const Values& values, const Formats& formats, const Adapted& adapted) const {
    Schema schema = schema_;
    CallTemplate bound;
    bound.call.kernel = definition_.kernel;
    bound.call.dtype = values.tensor(0).dtype();
    bound.call.tokens = values.tensor(0).shape[0];
    Arguments args(schema, values, formats, adapted, bound);
    for (const Stage stage : definition_.stages) stage(args, bound.call);
    schema.require_all_known();
    args.require_all_adapters_read();
    return bound;
  }

 private:
  Definition find(const std::string& name) const {
    for (const auto family : {gqa::ops, moe::ops, mla::ops, deepseek_v4::ops, gated_delta::ops}) {
      for (const Definition& definition : family()) {
        if (definition.name == name) return definition;
      }
    }
    schema_.unknown("this op");
  }

  Schema schema_;
  Definition definition_;
  std::vector<IndexCheck> checks_;
};

}  // namespace torch_pypto
