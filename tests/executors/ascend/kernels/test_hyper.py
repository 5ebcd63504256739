"""DeepSeek V4's kernels compiled, at its real rates, on wrong indices, and as the context grows."""

import copy
from dataclasses import replace

import pytest
import torch

from tests.executors.ascend.kernels.test_compile import assert_compile_unchanged, lowered
from tests.helpers.calls import assert_conforms, bits, changed, sample
from tests.ops.cases.deepseek_v4 import COMPRESSED, HEAVY
from tests.ops.cases.moe import MIXTURES
from torch_pypto._executors.ascend import lowering, sim
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.families.deepseek_v4 import HYPER_ATTENTION, HYPER_HEAD, HYPER_MOE
from torch_pypto._ops.tolerance import error, tolerance

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

LONG = {
    "the real rate and window": sample(
        HEAVY | {"rate": 128, "window": 128}, contexts=(384, 127, 128, 129), page_size=64
    ),
    "three turns of entries": sample(HEAVY | {"rate": 2}, contexts=(1100,)),
    "two turns of the indexer": sample(
        {"top_k": 40, "streams": 3}, contexts=(8400, 8), entry_page_size=128, wide=False
    ),
    "a prompt of two chunks": sample(contexts=(140,), new_tokens=(130,)),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", LONG)
def test_matches_the_reference(case):
    assert_conforms(HYPER_ATTENTION, lambda: LONG[case].operands(HYPER_ATTENTION), "sim")


@pytest.mark.slow
@pytest.mark.thorough
def test_every_kernel_compiles_unchanged():
    """Each way through the loops is taken: a first and a later group, and one to three turns."""
    narrow = {"hidden": 64, "heads": 2, "index_heads": 2}
    samples = (
        sample(narrow | {"rate": 0}, contexts=(40,), masked=True, wide=False),
        sample(narrow | HEAVY | {"rate": 2}, contexts=(600, 1)),
        sample(narrow, contexts=(300, 1, 4)),
    )
    mixture = replace(MIXTURES["hashed"], widths=samples[0].widths, contexts=(1, 1))
    others = (HYPER_MOE, mixture), (HYPER_HEAD, sample({"hidden": 4096}))
    assert_compile_unchanged([*((HYPER_ATTENTION, each) for each in samples), *others])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["heavy", "sparse"])
def test_wrong_indices_stay_within_the_caches(case):
    """No host checks them on a card. Only the first token's are right."""
    call = COMPRESSED[case].operands(HYPER_ATTENTION)
    wild = torch.tensor([-(2**31), 2**31 - 16, -5], dtype=torch.int32)
    for name in ("block_table", "entry_table", "state_table"):
        call = changed(call, **{name: getattr(call, name).clone()})
        getattr(call, name)[1:] = -7
    for name in ("slots", "lengths", "counts", "state_lengths"):
        call = changed(call, **{name: torch.cat([getattr(call, name)[:1], wild])})
    wanted = HYPER_ATTENTION.reference(copy.deepcopy(call))
    spec, tensors = lowering.lower(HYPER_ATTENTION, call)
    tensors["out"].zero_()
    for rows, cache in (("window", "latent"), ("state", "state"), ("entry", "entry")):
        found = tensors[f"{rows}_rows"]
        assert 0 <= found.min() <= found.max() < len(tensors[f"{cache}_cache"])
    assert 0 <= tensors["closed"].min() <= tensors["closed"].max() <= tensors["entry_rows"].shape[1]

    caches = [name for name in HYPER_ATTENTION.written if name in tensors]
    results = sim._interpret(spec, sim._with_spare_row(tensors, caches), ["out", *caches])
    for name in caches:
        before = tensors[name]
        assert 1 <= (bits(results[name][: len(before)]) != bits(before)).any(1).sum() <= 2
    assert wanted[0].isfinite().all()
    assert error(results["out"][0].view_as(wanted[0]), wanted[0]) <= tolerance(
        HYPER_ATTENTION, call
    )


@pytest.mark.parametrize("case", ["sliding", "heavy", "sparse"])
@pytest.mark.parametrize(
    "batches",
    [
        [(1, 2), (15, 16, 17), (9000, 128, 3), tuple(range(100, 104))],
        [(1, 2, 15, 16, 17), (9000, 128, 3, 1, 1, 1), tuple(range(100, 116))],
    ],
    ids=["4 tokens", "16 tokens"],
)
def test_context_and_closing_groups_share_a_kernel(case, batches):
    specs = {lowered(HYPER_ATTENTION, replace(COMPRESSED[case], contexts=c))[0] for c in batches}
    assert len(specs) == 1


@pytest.mark.parametrize(
    ("widths", "scalars", "cause"),
    [
        ({"rope_dim": 24}, {}, "cos is 24 wide"),
        ({"heads": 127, "kv_rank": 1024, "o_groups": 2}, {}, "127 heads of 1024 in 2 groups"),
        ({"rate": 256}, {}, "the rate of compression is 256"),
        ({}, {"window": 4096}, "window is 4,096, and the PyPTO kernels take 1,024"),
        ({}, {"sinkhorn_steps": 500}, "sinkhorn_steps is 500"),
    ],
)
def test_what_the_kernels_decline_is_named(widths, scalars, cause):
    call = changed(sample(widths).operands(HYPER_ATTENTION), **scalars)
    assert cause in lowering.declines(HYPER_ATTENTION, call)
