from dataclasses import replace

import torch

from tests.helpers.calls import sample
from tests.ops.cases.formats import in_each_format
from tests.ops.cases.mla import PACKED
from tests.ops.cases.moe import MIXTURES
from torch_pypto._ops.families import deepseek_v4

HEAVY = {"rate": 16, "overlap": False, "top_k": 0}
COMPRESSED = {
    "sliding": sample({"rate": 0}, page_size=16, masked=True),
    "fp32": sample({"rate": 0}, page_size=16, masked=True, dtype=torch.float32),
    "heavy": sample(HEAVY, contexts=(304, 1, 129, 16), page_size=16, entry_page_size=1),
    "heavy_packed": sample(HEAVY, page_size=64, dtype=torch.float16, wide=False, **PACKED),
    "sparse": sample(contexts=(300, 1, 129, 4), page_size=16),
    "sparse_fp16": sample(contexts=(40, 3), page_size=16, dtype=torch.float16),
    "sparse_packed": sample(contexts=(300, 9, 129), new_tokens=(20, 9, 5), page_size=32),
}
CODED = replace(COMPRESSED["sparse"], seed=2)
HASHED = MIXTURES["hashed"]
PART = replace(HASHED, held=range(4, 12))
PARTS = in_each_format(PART) | {
    "fp32": replace(PART, dtype=torch.float32),
    "int8": replace(PART, int8=True),
    "hashed": PART,
}

SAMPLES = {
    deepseek_v4.HYPER_ATTENTION: in_each_format(CODED)
    | {"int8": replace(CODED, int8=True)}
    | COMPRESSED,
    deepseek_v4.HYPER_MOE: in_each_format(HASHED)
    | {
        "hashed": HASHED,
        "fp32": replace(HASHED, dtype=torch.float32),
        "int8": replace(HASHED, int8=True),
        "ranked": replace(HASHED, hashed=False),
    },
    deepseek_v4.HYPER_MOE_BLOCK: PARTS,
    deepseek_v4.HYPER_MLP_BLOCK: PARTS,
    deepseek_v4.HYPER_WRITE: {"ragged": sample(), "fp32": sample(dtype=torch.float32)},
    deepseek_v4.HYPER_HEAD: {"ragged": sample(), "fp32": sample(dtype=torch.float32)},
}
DECLINED = {
    "triton": {"*": "no kernel for this op"},
    "ascend-cann": {"hyper_attention-*": "CANN's attention"},
}
