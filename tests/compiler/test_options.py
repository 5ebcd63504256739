"""The backend's modes and options, and `explain`."""

import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._dynamo.exc import BackendCompilerFailed

import torch_pypto
from tests.compiler.decoder import Decoder, logits
from tests.helpers.models import assert_close_in_fp32, step, tiny
from torch_pypto import FusionError, FusionWarning
from torch_pypto._runtime import events

INPUTS = torch.tensor([[1], [2]]), torch.tensor([0])
GELU = {"gate": lambda gate, up: F.gelu(gate) * up}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"options": {"strcit": True}},
            "unknown option 'strcit': the options are executor, strict",
        ),
        ({"options": {"strict": "no"}}, "strict must be True or False"),
        ({"options": {"executor": "npu"}}, "executor must be one of auto, ascend"),
        ({"mode": "fastest"}, "unknown mode 'fastest': the modes are default, reduce-overhead"),
    ],
)
def test_a_wrong_argument_lists_the_right_ones(arguments, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(Decoder(), backend="pypto", **arguments)(*INPUTS)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_mode_is_taken_on_the_host(mode, ran):
    model = Decoder()
    actual = logits(model, torch.compile(model, backend="pypto", mode=mode))
    assert_close_in_fp32(actual, logits(Decoder()))
    assert ran.launches.count(("decode_layer", "cpu")) == 6


@pytest.mark.parametrize(
    ("spelling", "executor", "cause"), [(GELU, "auto", "not SwiGLU"), ({}, "sim", "float32")]
)
def test_strict_makes_a_refusal_an_error(spelling, executor, cause):
    options = {"strict": True, "executor": executor}
    with pytest.raises(BackendCompilerFailed, match=f"FusionError: .*strict=True.*{cause}"):
        torch.compile(Decoder(**spelling), backend="pypto", options=options)(*INPUTS)


def test_an_executor_that_declines_drops_to_the_reference_with_one_warning(ran):
    model = Decoder()
    with pytest.warns(FusionWarning, match="the sim executor cannot run") as warned:
        actual = logits(model, torch.compile(model, backend="pypto", options={"executor": "sim"}))
    assert sum(each.category is FusionWarning for each in warned) == 1
    assert_close_in_fp32(actual, logits(Decoder()))
    assert {executor for _, executor in ran.launches} == {"reference"}


def test_verify_catches_a_wrong_op():
    compiled = torch.compile(Decoder(), backend="pypto", options={"verify": True})
    with (
        events.intercept(lambda _, run: run() * 1.01),
        pytest.raises(FusionError, match="decode_layer"),
    ):
        compiled(*INPUTS)


def test_verify_compares_each_distinct_match_once(monkeypatch):
    from torch_pypto._compiler.passes import verify

    compared = []
    monkeypatch.setattr(verify, "error", lambda got, _: compared.append(got.shape[-1]) or 0.0)
    model = Decoder(layers=3)
    logits(model, torch.compile(model, backend="pypto", options={"verify": True}))
    assert compared == [48, 16, 16, 50]  # one layer with its caches, and the head


def test_explain(capsys):
    report = torch_pypto.explain(Decoder(**GELU), *INPUTS)
    assert capsys.readouterr().out == f"{report}\n"
    assert_expected_inline(
        re.sub(r"/\S+/(\w+\.py):\d+", r"\1", str(report)),
        """\
op               executor  calls
attention_front  cpu       2
lm_head          cpu       1

Not fused:
  pattern: the MLP is not SwiGLU: it has gelu
    at test_options.py""",
    )


def test_an_exported_program_fuses(ran):
    ids, options = torch.tensor([[5, 6, 7]]), {"strict": True}
    exported = torch.export.export(tiny(), (ids,), {"use_cache": False}).module()
    found = torch.compile(exported, backend="pypto", options=options)(ids, use_cache=False)
    assert_close_in_fp32(found.logits, tiny()(ids).logits)
    assert ran.launches == step(op="prefill_layer")
