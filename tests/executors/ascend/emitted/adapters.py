"""LoRA adapters, whose ranks need be no multiple of a tile's."""

from dataclasses import replace

import torch

from tests.executors.ascend.emitted.checks import assert_emitted_code_conforms, cases
from tests.executors.ascend.emitted.ops import NARROW, SMALL, any_sample, batch
from tests.helpers.adapters import Adapted
from tests.helpers.calls import sample
from tests.ops.cases.formats import CODINGS
from torch_pypto._ops.families import deepseek_v4, gated_delta, gqa, mla, moe
from torch_pypto._ops.samples.gqa import Sample, Widths

MIXED = torch.float32, None, None


def case(contract, tokens, int8=False, **options):
    return contract, Adapted(any_sample(contract, tokens, int8), **options)


QUICK = {"a layer": case(gqa.DECODE_LAYER, 1)}
THOROUGH = {
    "int8, 17 tokens": case(gqa.OUTPUT_MLP, 17, int8=True, dtypes=MIXED),
    "four bits": (gqa.MLP_BLOCK, Adapted(Sample(SMALL, contexts=(1,), coding=CODINGS["int4"]))),
    "a prefill": case(gqa.PREFILL_LAYER, 129, dtypes=MIXED),
    "latent attention": case(mla.MLA_BLOCK, 3),
    "absorbed in the model's dtype": (
        mla.LATENT_ATTENTION,
        Adapted(sample(NARROW | {"top_k": 0}, contexts=batch(17)), ranks=(5,), dtypes=(None,)),
    ),
    "Gated DeltaNet": case(gated_delta.DELTA_LAYER, 1),
    "experts": case(moe.OUTPUT_MOE, 1),
    "V4": case(deepseek_v4.HYPER_ATTENTION, 1, dtypes=MIXED),
    "a head in waves": (gqa.LM_HEAD, Adapted(Sample(replace(SMALL, vocab=6200), contexts=(1,)))),
    "an int8 head": (gqa.LM_HEAD, Adapted(Sample(SMALL, contexts=(1,), int8=("head",)))),
    "wide, of high ranks": (
        gqa.MLP_BLOCK,
        Adapted(Sample(Widths(hidden=1104, inner=4400), contexts=(1, 1)), ranks=(256, 16, 72)),
    ),
}


@cases(QUICK, THOROUGH)
def test_matches_the_reference(contract, sample):
    assert_emitted_code_conforms(contract, sample)
