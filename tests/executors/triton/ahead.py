"""Compiles what the ops launch at real models' shapes, with no card. Prints a line of JSON each.

    python tests/executors/triton/ahead.py cuda|npu

The tensors are on the meta device, which also shows that no op reads a value on the host.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from torch_pypto._executors.triton import stages, tiles
from torch_pypto._ops.families import gated_delta, gqa
from torch_pypto._ops.samples.gated_delta import DeltaSample, DeltaWidths
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample, Widths
from torch_pypto._ops.samples.making import Maker

TARGETS = {"cuda": GPUTarget("cuda", 90, 32), "npu": GPUTarget("npu", "Ascend910B4", 0)}

lowered = []  # what triton-ascend hands to its compiler


def weightless(maker, name, shape):
    return torch.empty(shape, device="meta")


# Qwen3-14B
ONE = Sample(Widths(5120, 40, 8, 128, 17408, 151936), contexts=(4096,))
BATCH = replace(ONE, contexts=(300,) * 16)
INT8 = replace(BATCH, int8=PROJECTIONS, dtype=torch.float16, biases=True, norm_biases=True)
OPTIONS = {"masked": True, "window": 128, "interleaved": True}
PACKED = replace(ONE, contexts=(600, 9), new_tokens=(512, 2))
# Qwen3.5-27B
GATED = replace(ONE, widths=Widths(5120, 24, 4, 256), rope_dim=64, zero_centered=True, q_gated=True)
DELTA = DeltaSample(DeltaWidths(5120, 16, 48, 128, 128, 4, 17408), contexts=(9,))
DELTA_PACKED = replace(
    DELTA, contexts=(99, 9), new_tokens=(50, 2), packed=True, masked=True, kept=2
)
CALLS = [
    (gqa.DECODE_LAYER, ONE),
    (gqa.DECODE_LAYER, BATCH),
    (gqa.DECODE_LAYER, replace(INT8, **OPTIONS)),
    (gqa.LM_HEAD, ONE),
    (gqa.LM_HEAD, replace(INT8, contexts=(1,) * 70)),
    (gqa.PREFILL_LAYER, replace(PACKED, new_tokens=(50, 2))),
    (gqa.PAGED_ATTENTION, replace(PACKED, **OPTIONS)),
    (gqa.ATTENTION_FRONT, GATED),
    (gqa.ATTENTION_FRONT, replace(GATED, contexts=(600, 9), new_tokens=(50, 2))),
    (gated_delta.DELTA_FRONT, DELTA),
    (gated_delta.DELTA_FRONT, DELTA_PACKED),
    # The executor's limits.
    (gated_delta.DELTA_FRONT, replace(DELTA_PACKED, widths=DeltaWidths(64, 16, 16, 256, 256))),
    (gqa.PAGED_ATTENTION, replace(ONE, widths=Widths(heads=32, kv_heads=1, head_dim=256))),
    (gqa.PAGED_ATTENTION, replace(PACKED, widths=Widths(head_dim=256))),
]


def through_cuda(compile_):
    kernel = compile_()
    return {"shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}


def through_ascend(compile_):
    """It ends in an error at best: only CANN has `hivmc`, which comes after memory planning."""
    try:
        compile_()
    except Exception as error:
        return {"log": str(error), "ir": lowered.pop() if lowered else ""}
    return {"log": "", "ir": lowered.pop()}


def without_cann():
    compiler = backends["ascend"].compiler.add_stages.__globals__
    compiler["NPUUtils"] = lambda: SimpleNamespace(get_arch=lambda: TARGETS["npu"].arch)
    to_linalg = compiler["ttir_to_linalg"]

    def keeping(*args, **kwargs):
        lowered.append(to_linalg(*args, **kwargs))
        return lowered[-1]

    compiler["ttir_to_linalg"] = keeping


def main(device):
    Maker._values = weightless
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: TARGETS[device],
    )
    triton.runtime.driver.set_active(driver)
    if device == "npu":
        without_cann()
    through = through_ascend if device == "npu" else through_cuda

    def compile_only(kernel, grid):
        def launch(*args):
            result = through(lambda: kernel.run(*args, grid=grid, warmup=True))
            print(json.dumps({"kernel": kernel.__name__} | result))

        return launch

    type(stages.attention.attend).__getitem__ = compile_only
    for contract, sample in CALLS:
        stages.OPS[contract.name](sample.operands(contract), tiles.BY_DEVICE[device])
    if device == "npu":  # to show that an overflow would be seen
        oversized = replace(tiles.ASCEND, few_tokens=tiles.Tile(16, 512, 2048))
        stages.lm_head(replace(ONE, norms=False).operands(gqa.LM_HEAD), oversized)


if __name__ == "__main__":
    main(sys.argv[1])
