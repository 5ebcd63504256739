import torch

from tests.helpers.calls import sample
from tests.ops.cases.formats import in_each_format
from torch_pypto._ops.families import moe

MIXTURES = {
    "grouped": sample(),
    "fp32": sample(dtype=torch.float32),
    "softmax": sample({"inner": 0}, scoring="softmax", groups=(1, 1), wide=False),
    "best_of_group": sample(scoring="softmax", ranked_by=1, contexts=(1,) * 12),
    "many_fp16": sample(dtype=torch.float16, contexts=(1,) * 19, biases=True),
    "hashed": sample(scoring="sqrt_softplus", groups=(1, 1), hashed=True, swiglu_limit=0.8),
    "some_held": sample(held=range(4, 12), residual=False),
    "shared_gate": sample(scoring="softmax", groups=(1, 1), shared_gate=True, zero_centered=True),
    "int8": sample(int8=True),
}
CODED = in_each_format(sample())

SAMPLES = {
    moe.OUTPUT_MOE: CODED | MIXTURES,
    moe.MOE_BLOCK: CODED
    | {name: MIXTURES[name] for name in ("grouped", "fp32", "shared_gate", "int8", "some_held")},
}
DECLINED = {"triton": {"*": "no kernel for this op"}}
