from dataclasses import replace

import torch

from tests.ops.cases.formats import in_each_format
from torch_pypto._ops.families import gqa
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample, Widths

PLAIN = Sample(new_tokens=(70, 1, 5))
STAGES = {
    "ragged": PLAIN,
    "fp16_biases": replace(PLAIN, dtype=torch.float16, biases=True, norms=False, interleaved=True),
    "fp32": replace(PLAIN, dtype=torch.float32, biases=True),
}
INT8 = {
    "int8": Sample(
        Widths(64, 2, 1, 64, 96, 100),
        contexts=(131, 9),
        new_tokens=(3, 9),
        biases=True,
        int8=PROJECTIONS,
        norm_biases=True,
    )
}
# As Qwen3.5's attention is.
GATED = Sample(Widths(128, 4, 2, 256, 96, 100), rope_dim=64, zero_centered=True, q_gated=True)
STAGES |= {"gated": GATED}
GATED_PREFILL = {"gated_ragged": replace(GATED, new_tokens=(70, 1, 5), biases=True)}
CODED = in_each_format(replace(INT8["int8"], int8=()))
# The stages share their pieces with the layers, so only these have every option.
LAYERS = STAGES | {
    "one": Sample(Widths(heads=4, kv_heads=1, head_dim=128), contexts=(131,), new_tokens=(3,)),
    "masked_by_head": replace(PLAIN, masked=True, head_major=True, page_size=200),
    "window": replace(PLAIN, window=40, page_size=48),
    **CODED,
    **INT8,
}
A_BUCKET_AND_ONE_MORE = {
    f"batch_{batch}": Sample(contexts=tuple(range(1, batch + 1)), page_size=16)
    for batch in (16, 17)
}
LONGER_THAN_A_CHUNK = Sample(Widths(64, 2, 1, 64, 64), contexts=(270, 9), new_tokens=(270, 3))
BLOCKS = {
    "gated": GATED,
    "ragged": Sample(),
    "fp32": Sample(dtype=torch.float32),
    "packed_int8": replace(PLAIN, biases=True, int8=PROJECTIONS),
    **CODED,
    **INT8,
}

SAMPLES = {
    gqa.DECODE_LAYER: LAYERS | A_BUCKET_AND_ONE_MORE,
    gqa.PREFILL_LAYER: LAYERS
    | {"gated": GATED_PREFILL["gated_ragged"]}
    | {"long": LONGER_THAN_A_CHUNK},
    gqa.QKV_ROPE_CACHE: STAGES | CODED | INT8,
    gqa.PAGED_ATTENTION: STAGES,
    gqa.ATTENTION_FRONT: GATED_PREFILL | BLOCKS,
    gqa.OUTPUT_MLP: STAGES | CODED | INT8,
    gqa.LM_HEAD: STAGES | CODED | INT8,
    gqa.INT8_LINEAR: STAGES | CODED,
    gqa.ATTENTION_BLOCK: BLOCKS,
    gqa.MLP_BLOCK: BLOCKS,
}
DECLINED = {
    "ascend-cann": {
        "*-masked_by_head": "CANN's attention takes pages that",
        "prefill_layer-window": "CANN's attention takes a multiple of 128",
        "*_layer-gated": "CANN's attention has no output gate",
        "attention_front-gated*": "CANN's attention has no output gate",
        "attention_block-*": "CANN's attention serves",
    }
}
# Triton has one product for all ops, so `int8_linear` and the LM head stand for them in CI.
THOROUGH = {
    "triton": [
        *("*-packed_int8", "*_layer-in_*", "*_block-in_*", "qkv*-in_*", "output*-in_*"),
        *("prefill_layer-gated", "*-gated_ragged", "prefill_layer-long"),
    ]
}
