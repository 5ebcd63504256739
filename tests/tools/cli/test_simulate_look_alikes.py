"""`simulate` prices the kernels that `patch` would launch for a model of that config."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import deepseek, published
from tests.helpers.models import prompts
from torch_pypto import PagedCache, patch
from torch_pypto._executors.ascend.lowering import lower
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.operands import Operands
from torch_pypto._runtime import events
from torch_pypto._tools.simulate.families import shape_of
from torch_pypto._tools.simulate.workload import Step

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

_ONE = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}


def _costly(spec):
    """Without the scalars and dtypes that a kernel's time does not depend on."""
    scalars = {name: 0 for name in ("eps", "qk_eps", "index_eps", "scale") if hasattr(spec, name)}
    if hasattr(spec, "routing"):
        scalars["routing"] = spec.routing._replace(normalize=True, routed_scale=1)
    shapes = {each.name: each.shape for each in spec.parameters}
    return replace(spec, parameters=(), **scalars), shapes


@pytest.mark.parametrize("name", [*deepseek.LOOK_ALIKES, "qwen3_vl", "qwen3_vl_moe", "kimi_k25"])
def test_the_kernels_are_those_of_a_decode_step(name):
    make = deepseek.tiny if name in deepseek.LOOK_ALIKES else published.tiny
    own = {"indexer_types": ["full"]} if name == "glm_moe_dsa" else {}
    model, launched = patch(make(name, torch.bfloat16, **_ONE | own), strict=True), []

    def note(launch, run):
        call = launch.contract.bind(launch.args)
        launched.append(lower(launch.contract, call | Operands(executor="sim")).spec)
        return run()

    with events.intercept(note):
        model.base_model(prompts(1)[0], cache=PagedCache())
    kernels = shape_of(model.config).workload(Step(context=1)).kernels
    assert [_costly(each.spec) for each in kernels] == list(map(_costly, launched))


@pytest.mark.thorough
@pytest.mark.slow
def test_a_layer_of_glm_5_with_its_indexer(cli):
    published.tiny("glm_moe_dsa").config.save_pretrained("model")
    found = cli("simulate", "model", "--context", 100, "--json").json
    stages = ["prolog", "attention", "values", "output", "router", "experts"]
    assert [stage["name"] for stage in found["stages"]] == stages
    assert all(stage["cycles"] > stage["floor_cycles"] for stage in found["stages"])
    assert "has an indexer" in found["notes"][0]
