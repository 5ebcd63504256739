from dataclasses import replace

import torch

from tests.helpers.calls import sample
from tests.ops.cases.formats import in_each_format
from torch_pypto._ops.families import mla

PACKED = {"new_tokens": (20, 1, 5)}
SPARSE = {
    "ragged": sample(),
    "fp32": sample(dtype=torch.float32),
    "packed_fp16": sample(dtype=torch.float16, deinterleave=False, biases=True, **PACKED),
    "shifted": sample(index_shift=3, masked=True, page_size=304, wide=False, residual=False),
    "int8": sample(int8=True, biases=True, seed=1),
    "interleaved": sample(interleaved=True, deinterleave=False, **PACKED),
}
EVERY = SPARSE | {
    "no_indexer": sample({"top_k": 0}, page_size=48),
    "no_q_rank": sample({"top_k": 0, "q_rank": 0}, masked=True, **PACKED),
    "reusing": sample(reuses=True, masked=True, **PACKED),
}
CODED = in_each_format(sample())
# With seed 0 two index scores lie just beyond `least_margin`, and expanding to fp16 swaps them.
CODED["in_uint4"] = replace(CODED["in_uint4"], seed=1)


def _named(*names):
    return {name: EVERY[name] for name in names}


SAMPLES = {
    mla.MLA_PROLOG: CODED | _named("ragged", "fp32", "int8", "no_q_rank", "interleaved"),
    mla.LIGHTNING_INDEXER: CODED
    | SPARSE
    | {"deinterleaved": sample(index_deinterleave=True, **PACKED)},
    mla.LATENT_ATTENTION: _named("ragged", "fp32", "no_indexer"),
    mla.MLA_FRONT: CODED | EVERY,
    mla.MLA_BLOCK: CODED
    | {
        "shifted": SPARSE["shifted"],
        "fp32": replace(SPARSE["shifted"], dtype=torch.float32),
        **_named("int8", "no_indexer", "reusing"),
    },
}
ATTENDING = "lightning_indexer-*", "latent_attention-*", "mla_front-*", "mla_block-*"
DECLINED = {
    "triton": {"*": "no kernel for this op"},
    "ascend-cann": dict.fromkeys(ATTENDING, "CANN's attention"),
}
