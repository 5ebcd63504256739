"""The `ascend` executor."""

import argparse
import json
import os
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch_npu

from tests.executors.ascend.stand_in import device, kernels, operators
from tests.executors.ascend.stand_in.inputs import (
    assert_decodes_right,
    assert_matches,
    on_card,
    prefilled,
    run,
    twins,
)
from tests.executors.ascend.stand_in.plugin import CARD, no_waiting
from tests.helpers.calls import UNSPLIT
from torch_pypto import FusionError, FusionWarning, from_pretrained
from torch_pypto._executors.ascend.npu import workspace
from torch_pypto._ops.families.gqa import DECODE_LAYER, LM_HEAD
from torch_pypto._ops.samples.gqa import Sample, Widths
from torch_pypto._ops.tolerance import TOLERANCE, error
from torch_pypto._tools.cli import doctor

pytestmark = pytest.mark.uncompiled

SAMPLE = Sample(new_tokens=(70, 1, 9))


def doctors_report(capsys):
    doctor.run(argparse.Namespace(json=True))
    return json.loads(capsys.readouterr().out)


def test_the_stand_in_sees_a_read_and_a_pageable_upload():
    ones = torch.ones(2, device=CARD)
    with pytest.raises(AssertionError), no_waiting():
        ones[0].item()
    with pytest.raises(AssertionError), no_waiting():
        torch.ones(2).to(CARD, non_blocking=True)


@pytest.mark.parametrize("contract", UNSPLIT.values(), ids=UNSPLIT)
def test_auto_launches_one_kernel_on_the_tensors_own_memory(contract, ran):
    call = on_card(SAMPLE.operands(contract))
    with no_waiting():
        out = run(contract, call)
    assert ran.launches == [(contract.name, "ascend")]
    (launch,) = kernels.launches
    for name, tensor in call.tensors().items():
        if name.endswith(("_weight", "_cache")):
            assert launch.addresses[name] == tensor.data_ptr()
    assert_matches(contract, out, call, SAMPLE.operands(contract))


def test_launches_on_the_current_stream_of_the_tensors_card():
    call, side = on_card(SAMPLE.operands(LM_HEAD)), torch.npu.Stream(CARD)
    run(LM_HEAD, call)
    with torch.npu.stream(side), torch.npu.device(0):
        run(LM_HEAD, call)
        assert torch.npu.current_device() == 0
    streams = [torch.npu.default_stream(CARD).npu_stream, side.npu_stream]
    assert [launch.stream for launch in kernels.launches] == streams
    assert {device.card_of(stream) for stream in streams} == {CARD.index}
    assert {launch.current_card for launch in kernels.launches} == {CARD.index}


@pytest.mark.parametrize("overtakes", [False, True])
def test_runs_behind_work_that_is_still_in_the_task_queue(monkeypatch, overtakes):
    """With a handle that was looked up earlier it does not, so this test can fail."""
    sample = Sample(contexts=(5,))
    call, expected = on_card(sample.operands(LM_HEAD)), sample.operands(LM_HEAD)
    run(LM_HEAD, call).cpu()
    if overtakes:
        handle = torch.npu.current_stream(CARD).npu_stream
        monkeypatch.setattr(torch.npu.Stream, "npu_stream", handle)
    device.enqueue(CARD, device.on_host(call.hidden).neg_, delay_ms=1000 if overtakes else 200)
    out = run(LM_HEAD, call)
    expected.hidden.neg_()
    assert (error(out, LM_HEAD.reference(expected)) > TOLERANCE[sample.dtype]) == overtakes


def test_no_other_thread_is_given_the_workspace(monkeypatch):
    call, others = on_card(SAMPLE.operands(LM_HEAD)), []

    def allocate():
        others.append(torch.zeros(kernels.WORKSPACE, dtype=torch.int8, device=CARD))
        assert torch.npu.current_stream().npu_stream

    monkeypatch.setattr(kernels, "while_launching", allocate)
    run(LM_HEAD, call)
    assert not others[0].cpu().any()


def test_kernels_on_a_stream_share_one_workspace(monkeypatch):
    given, at_least = [], workspace.at_least
    monkeypatch.setattr(workspace, "at_least", lambda *a: given.append(at_least(*a)) or given[-1])
    for contract in (LM_HEAD, DECODE_LAYER):
        run(contract, on_card(SAMPLE.operands(contract)))
    call = on_card(SAMPLE.operands(LM_HEAD))
    with torch.npu.stream(torch.npu.Stream(CARD)):
        run(LM_HEAD, call)
    assert given[0].data_ptr() == given[1].data_ptr() != given[2].data_ptr()


def test_only_a_kernels_first_launch_shows_progress(monkeypatch):
    shown = []
    elapsed = "torch_pypto._executors.ascend.launch.elapsed"
    monkeypatch.setattr(elapsed, lambda doing: nullcontext(shown.append(doing)))
    for _ in range(2):
        run(LM_HEAD, on_card(Sample(Widths(vocab=48)).operands(LM_HEAD)))
    assert shown == ["Compiling lm_head for up to 4 tokens"]


def test_any_batch_and_context_is_right_with_seven_kernels():
    by_batch = {}
    for batch in (1, 2, 4, 5, 16, 17, 32, 33, 64, 100, 128, 129, 300):
        sample = Sample(Widths(64, 2, 1, 64, 64), contexts=(batch % 40 + 1,) * batch, page_size=16)
        call = on_card(sample.operands(DECODE_LAYER))
        assert_matches(DECODE_LAYER, run(DECODE_LAYER, call), call, sample.operands(DECODE_LAYER))
        by_batch[batch] = kernels.launches[-1]
    assert len({launch.kernel for launch in by_batch.values()}) == 7
    assert [by_batch[n].spec.rows for n in (1, 4, 5, 16)] == [1, 4, 16, 16]


def test_no_kernel_serves_a_call_that_it_was_not_compiled_for():
    samples = [
        SAMPLE,
        replace(SAMPLE, dtype=torch.float16),
        replace(SAMPLE, head_major=True),
        replace(SAMPLE, widths=Widths(inner=336)),
        replace(SAMPLE, biases=True),
        replace(SAMPLE, window=7),
        replace(SAMPLE, interleaved=True),
    ]
    for sample in samples:
        call = on_card(sample.operands(DECODE_LAYER))
        assert_matches(DECODE_LAYER, run(DECODE_LAYER, call), call, sample.operands(DECODE_LAYER))
    run(DECODE_LAYER, on_card(SAMPLE.operands(DECODE_LAYER), eps=1e-3))
    # PyPTO has a cache of its own, by a key that knows nothing of a KernelSpec.
    assert len({id(launch.kernel.kmodule) for launch in kernels.launches}) == len(samples) + 1


def test_index_tensors_that_change_in_place_are_read_again():
    with torch.inference_mode():
        call, expected = on_card(SAMPLE.operands(DECODE_LAYER)), SAMPLE.operands(DECODE_LAYER)
        run(DECODE_LAYER, call)
        DECODE_LAYER.reference(expected)
        for each in (call, expected):
            each.slots[::2] -= 1
            each.cos.neg_()
        assert_matches(DECODE_LAYER, run(DECODE_LAYER, call), call, expected)


@pytest.mark.parametrize("name", ["Ascend310P3", "Ascend910B", "Ascend910ProB", "Ascend950PR"])
def test_refuses_other_chips(chip, name):
    call = on_card(SAMPLE.operands(LM_HEAD), executor="ascend")
    chip(name)
    with pytest.raises(ValueError, match=f"npu:1 is an {name}, and the kernels are for Atlas A2"):
        run(LM_HEAD, call)
    assert not kernels.launches


@pytest.mark.parametrize("name", ["Ascend910B4-1", "Ascend910_9391"])
def test_compiles_again_for_another_chip_that_it_takes(chip, name):
    call = on_card(SAMPLE.operands(LM_HEAD))
    run(LM_HEAD, call)
    chip(name)
    call.executor = "ascend"
    run(LM_HEAD, call)
    assert kernels.launches[0].kernel is not kernels.launches[1].kernel


def test_refuses_without_canns_environment(monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH")
    with pytest.raises(ValueError, match=r"source CANN's set_env\.sh"):
        run(LM_HEAD, on_card(SAMPLE.operands(LM_HEAD), executor="ascend"))


def test_refuses_without_pto_isa(monkeypatch, tmp_path):
    monkeypatch.setenv("PTO_TILE_LIB_CODE_PATH", str(tmp_path))
    with pytest.raises(ValueError, match="install pto-isa"):
        run(LM_HEAD, on_card(SAMPLE.operands(LM_HEAD), executor="ascend"))


@pytest.mark.parametrize(
    "program",
    ["make", "g++", "ld", "objcopy", "bisheng", "ld.lld", "gnu-g++", "gnu-objcopy"],
)
def test_refuses_without_a_program_that_pypto_calls(monkeypatch, capsys, program):
    def is_gone(name):
        return name == program or (program.startswith("gnu-") and name.endswith(program))

    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if is_gone(name) else which(name))
    with pytest.raises(ValueError, match=re.escape(program) + "(:| is not on the PATH)"):
        run(LM_HEAD, on_card(SAMPLE.operands(LM_HEAD), executor="ascend"))
    report = doctors_report(capsys)
    (problem,) = (each["problem"] for each in report["ascend_stack"].values() if each["problem"])
    assert program in problem and report["executors"]["ascend"]["detail"] == problem


def test_a_second_card_gets_the_reference_and_a_warning(ran):
    run(LM_HEAD, on_card(SAMPLE.operands(LM_HEAD)))
    with pytest.warns(FusionWarning, match="one card in a process, which is npu:1"):
        out = run(LM_HEAD, on_card(SAMPLE.operands(LM_HEAD), "npu:0"))
    assert ran.launches == [("lm_head", "ascend"), ("lm_head", "reference")]
    assert error(out, LM_HEAD.reference(SAMPLE.operands(LM_HEAD))) <= TOLERANCE[torch.float32]


def test_layers_that_a_device_map_spreads_fuse_where_they_lie(ran, tmp_path):
    plain = twins()[0]
    plain.save_pretrained(tmp_path)
    places = dict.fromkeys(("embed_tokens", "rotary_emb", "layers.0", "norm"), str(CARD))
    places = {f"model.{name}": place for name, place in (places | {"layers.1": "npu:0"}).items()}
    model = from_pretrained(tmp_path, device_map=places | {"lm_head": str(CARD)})
    with pytest.warns(FusionWarning, match="one card in a process"):
        assert_decodes_right(model, plain, (9, 5), 2, "paged")
    step = [("decode_layer", "ascend"), ("decode_layer", "reference"), ("lm_head", "ascend")]
    assert ran.launches[-3:] == step


def as_nz(tensor):
    torch.npu.config.allow_internal_format = True
    made = torch_npu.empty_with_format(tensor.shape, dtype=tensor.dtype, device=CARD, acl_format=29)
    assert torch_npu.get_npu_format(made) == 29
    return made


@pytest.mark.parametrize("executor", ["auto", "ascend-cann"])
def test_refuses_nz_even_after_the_same_shapes_ran_as_nd(executor):
    call = on_card(SAMPLE.operands(DECODE_LAYER), executor=executor)
    run(DECODE_LAYER, call)
    kernels.launches.clear()
    call.down_weight = as_nz(call.down_weight)
    with pytest.raises(ValueError, match=r"down_weight is in the NZ format.*npu_format_cast"):
        run(DECODE_LAYER, call)
    assert not kernels.launches


def test_a_strict_model_refuses_nz():
    _, model = twins()
    weight = model.model.layers[0].mlp.up_proj.weight
    model.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(as_nz(weight))
    with pytest.raises(FusionError, match="up_weight is in the NZ format"):
        prefilled(model, 4)


@pytest.mark.parametrize("cache", ["paged", "static", "dynamic"])
def test_a_patched_model_is_right(cache, ran):
    plain, model = twins()
    assert_decodes_right(model, plain, (20, 12, 9), 6, cache)
    assert {executor for _, executor in ran.launches} == {"ascend"}
    assert ran.launches.count(("decode_layer", "ascend")) == 12


@pytest.mark.parametrize("executor", ["ascend", "ascend-cann"])
@pytest.mark.parametrize("lengths", [(127,), (127, 127, 127)])
def test_decode_steps_never_wait_for_the_card(executor, lengths):
    step = prefilled(twins(executor=executor)[1], *lengths)
    with no_waiting():
        for _ in range(3):  # the pool grows in the second
            step()


def test_a_padded_batch_never_waits_either():
    step = prefilled(twins()[1], 9, 4)
    with no_waiting():
        step()


def test_nothing_but_the_kernel_is_launched_for_each_further_layer():
    counts = []
    for layers in (1, 3):
        step = prefilled(twins(overrides={"num_hidden_layers": layers})[1], 9, 4, 7)
        operators.calls.clear()
        step()
        counts.append(dict(operators.calls))
    assert counts[0] == counts[1]


def test_pypto_builds_outside_the_working_directory():
    run(LM_HEAD, on_card(SAMPLE.operands(LM_HEAD)))
    folder = Path(os.environ["TILE_FWK_OUTPUT_DIR"])
    assert folder.is_dir() and not folder.is_relative_to(Path.cwd())


@pytest.mark.parametrize(("name", "usable"), [("Ascend910B3", True), ("Ascend310P3", False)])
def test_doctor_names_the_chip(chip, capsys, name, usable):
    chip(name)
    status = doctors_report(capsys)["executors"]["ascend"]
    assert status["usable"] == usable and name in status["detail"]


@pytest.mark.parametrize(
    ("cann", "driver", "problem"),
    [
        ("9.0.0", "25.5.1", None),
        ("9.0.0-beta.2", "26.0.rc1", None),
        ("", "", None),
        ("8.3.RC1", "25.5.1", "CANN is 8.3.RC1, and PyPTO 0.2.0 goes with CANN 9.0"),
        ("9.0.0", "24.1.rc3", "the driver is 24.1.rc3"),
    ],
)
def test_doctor_checks_the_versions(monkeypatch, capsys, cann, driver, problem):
    monkeypatch.setattr(torch_npu.utils, "get_cann_version", {"CANN": cann, "DRIVER": driver}.get)
    status = doctors_report(capsys)["executors"]["ascend"]
    assert (
        status["usable"] == (problem is None) and (problem or "24 cube cores") in status["detail"]
    )
    doctor.run(argparse.Namespace(json=False))
    assert re.search(rf"^CANN +{'(yes|no)' if cann else 'unknown'}", capsys.readouterr().out, re.M)
