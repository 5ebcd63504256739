from dataclasses import replace

import torch

from tests.ops.cases.formats import in_each_format
from torch_pypto._ops.families import gated_delta
from torch_pypto._ops.samples.gated_delta import DeltaSample, DeltaWidths

SMALL = DeltaSample(DeltaWidths(64, 1, 2, 64, 64, 4, 96), contexts=(131, 9), new_tokens=(3, 9))
RAGGED = DeltaSample(new_tokens=(70, 1, 5), masked=True)
STAGES = {
    "decode": DeltaSample(),
    "packed_fp16": replace(RAGGED, dtype=torch.float16, packed=True, wide=True),
    "fp32": replace(RAGGED, dtype=torch.float32),
    **in_each_format(SMALL),
    "int8": replace(SMALL, int8=True),
}
# The stages share their pieces with the layer, so only this has every option.
LAYERS = {
    "ragged": RAGGED,
    "one": DeltaSample(DeltaWidths(128, 1, 2, 128, 128), contexts=(5,), zero_centered=False),
    "packed_apart": DeltaSample(packed=True, in_place=False),
    "batch_17": replace(SMALL, contexts=tuple(range(1, 18)), new_tokens=None),
    "kept": replace(SMALL, contexts=(131, 2, 80), new_tokens=(4, 2, 67), kept=3, in_place=False),
    "long": replace(SMALL, contexts=(270, 9), new_tokens=(270, 3)),
    **STAGES,
}

SAMPLES = {
    gated_delta.DELTA_LAYER: LAYERS,
    gated_delta.DELTA_FRONT: STAGES,
    gated_delta.DELTA_INPUTS: STAGES,
    gated_delta.DELTA_OUTPUT: STAGES,
}
DECLINED = {}
# Triton's interpreter takes a tenth of a second a token. tests/executors/triton has smaller calls.
THOROUGH = {
    "triton": [
        *("*-in_*", "*-ragged", "*-batch_17", "*-kept", "*-long", "delta_front-*"),
        *(
            "delta_layer-packed_fp16",
            "delta_layer-int8",
            "delta_layer-decode",
            "delta_output-[pi]*",
        ),
    ],
    # `delta_layer` is made of the stages' pieces, and stands for them in CI.
    "sim": ["delta_[fio]*-packed*", "delta_[fio]*-in*", "delta_layer-in_*"],
}
