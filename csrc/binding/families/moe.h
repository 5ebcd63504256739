// The ops of a mixture of experts.
#pragma once

#include "binding/families/gqa.h"

namespace torch_pypto::moe {

inline Scoring read_scoring(Arguments& args) {
  std::string name;
  args.read(name, "scoring");
  if (name == "softmax") return Scoring::kSoftmax;
  if (name == "sigmoid") return Scoring::kSigmoid;
  if (name == "sqrt_softplus") return Scoring::kSqrtSoftplus;
  args.unknown("the scoring " + name);
}

inline void experts(Arguments& args, Call& call) {
  call.stages.experts = true;
  call.stages.mlp = args.has("gate_weight");  // a shared expert is optional
  gqa::read_mlp(args, call);
  args.read(call.swiglu_limit, "swiglu_limit");
  args.read(call.moe.router, "router");
  args.read(call.moe.shared_gate, "shared_gate");
  args.read(call.moe.choice_bias, "choice_bias");
  args.read(call.moe.in, "experts_in");
  args.read(call.moe.out, "experts_out");
  args.read(call.moe.first, "first_expert");
  args.read(call.moe.top, "top_experts");
  args.read(call.moe.groups, "groups");
  args.read(call.moe.top_groups, "top_groups");
  args.read(call.moe.ranked_by, "ranked_by");
  args.read(call.moe.normalize, "normalize");
  args.read(call.moe.scale, "routed_scale");
  call.moe.held = args.tensor("experts_in_weight").shape[0];
  call.moe.scoring = read_scoring(args);
}

inline IndexCheck choices(Schema& schema) {
  return [chosen = schema["chosen"], router = schema["router_weight"]](const Values& values,
                                                                       CheckedIndices& checked) {
    if (!chosen.tensor(values)) return;
    checked.read_chosen(chosen.indices(values), router.tensor(values).shape[0]);
  };
}

inline std::vector<Definition> ops() {
  return {
      {"output_moe", Kernel::kGqaLayer, {gqa::output, experts}, {choices}},
      {"moe_block", Kernel::kGqaLayer, {experts}, {choices}},
  };
}

}  // namespace torch_pypto::moe
