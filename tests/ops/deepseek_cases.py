"""The calls on which every executor runs the ops beyond the dense layer's."""

from dataclasses import replace

import torch

from tests.calls import bits, changed, launch
from torch_pypto._ops.deepseek_samples import DeepseekSample, DeepseekWidths
from torch_pypto._ops.families import deepseek_v4, gqa, mla, moe
from torch_pypto._ops.samples import PROJECTIONS, Sample
from torch_pypto._ops.selection import margins
from torch_pypto._ops.tolerance import error, least_margin, tolerance


def sample(widths=(), **values):
    return DeepseekSample(DeepseekWidths(**dict(widths)), **values)


PACKED = {"new_tokens": (20, 1, 5)}
SPARSE = {
    "ragged": sample(),
    "packed_fp16": sample(dtype=torch.float16, deinterleave=False, biases=True, **PACKED),
    "shifted": sample(index_shift=3, masked=True, page_size=304, wide=False, residual=False),
    "int8": sample(int8=True, biases=True, seed=1),
}
DENSE = {
    "dense": sample({"top_k": 0}, page_size=48),
    "no_q_rank": sample({"top_k": 0, "q_rank": 0}, masked=True, **PACKED),
}
MIXTURES = {
    "grouped": sample(),
    "softmax": sample({"inner": 0}, scoring="softmax", groups=(1, 1), wide=False),
    "many_fp16": sample(dtype=torch.float16, contexts=(1,) * 19, biases=True),
    "hashed": sample(scoring="sqrt_softplus", groups=(1, 1), hashed=True, swiglu_limit=0.8),
    "some_held": sample(held=range(4, 12), residual=False),
    "int8": sample(int8=True),
}
HEAVY = {"rate": 16, "overlap": False, "top_k": 0}
COMPRESSED = {
    "sliding": sample({"rate": 0}, page_size=16, masked=True),
    "heavy": sample(HEAVY, contexts=(304, 1, 129, 16), page_size=16, entry_page_size=1),
    "heavy_packed": sample(HEAVY, page_size=64, dtype=torch.float16, wide=False, **PACKED),
    "sparse": sample(contexts=(300, 1, 129, 4), page_size=16),
    "sparse_packed": sample(contexts=(300, 9, 129), new_tokens=(20, 9, 5), page_size=32),
}
BLOCKS = {
    "ragged": Sample(),
    "packed_int8": Sample(new_tokens=(70, 1, 5), biases=True, int8=PROJECTIONS),
}
SAMPLES = {
    gqa.ATTENTION_BLOCK: BLOCKS,
    gqa.MLP_BLOCK: BLOCKS,
    mla.MLA_PROLOG: {"ragged": sample(), "no_q_rank": DENSE["no_q_rank"]},
    mla.LIGHTNING_INDEXER: SPARSE,
    mla.LATENT_ATTENTION: {"ragged": sample(), "dense": DENSE["dense"]},
    mla.MLA_FRONT: SPARSE | DENSE,
    mla.MLA_BLOCK: {"shifted": SPARSE["shifted"], "dense": DENSE["dense"]},
    moe.OUTPUT_MOE: MIXTURES,
    moe.MOE_BLOCK: {name: MIXTURES[name] for name in ("grouped", "some_held")},
    deepseek_v4.HYPER_ATTENTION: COMPRESSED,
    deepseek_v4.HYPER_MOE: {
        "hashed": MIXTURES["hashed"],
        "ranked": replace(MIXTURES["hashed"], hashed=False),
    },
    deepseek_v4.HYPER_HEAD: {"ragged": sample()},
}
CASES = {
    f"{contract.name}-{name}": (contract, each)
    for contract, samples in SAMPLES.items()
    for name, each in samples.items()
}


def assert_conforms(contract, make, executor):
    """Leaves out the tokens at a near tie, which must be few. Rows not written keep their bits."""
    actual, expected, before = make(), make(), make()
    if executor == "ascend":
        actual = changed(actual, **{name: t.to("npu") for name, t in actual.tensors().items()})
    out = launch(contract, actual, executor).cpu()
    with margins(len(out)) as margin:
        wanted = contract.reference(expected)
    settled, cutting = margin > least_margin(expected), margin.isfinite()
    assert 2 * (settled & cutting).sum() >= cutting.sum()
    assert (out.shape, out.dtype) == (wanted.shape, wanted.dtype)
    assert not wanted.isnan().any()
    assert error(out[settled], wanted[settled]) <= tolerance(expected)
    for name in set(contract.written) & set(expected.tensors()):
        got, want, old = (getattr(c, name).cpu().flatten(0, 1) for c in (actual, expected, before))
        written = (bits(want) != bits(old)).flatten(1).any(1)
        assert written.any()
        assert error(got[written], want[written]) <= tolerance(expected)
        assert torch.equal(bits(got[~written]), bits(want[~written]))
