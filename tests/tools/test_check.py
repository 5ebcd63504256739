"""The file of `check --save`. Later versions replay it, so it is spelled out here."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from torch_pypto._ops.families import gqa
from torch_pypto._tools import check

INPUTS = {
    "input.hidden": torch.tensor([[127.0, 2]]),
    "input.head_weight": torch.tensor([[1, 2], [0, -3]], dtype=torch.int8),
    "input.head_weight_scale": torch.tensor([[2.0], [0.5]]),
}
# The first release's arguments. Those that an op has gained since are absent from its files.
SCALARS = {"final_norm": None, "head_bias": None, "eps": 1e-5, "executor": "sim"}
METADATA = {"format": "torch_pypto.check/1", "op": "lm_head"}
LOGITS = torch.tensor([[262.0, -3]])


def test_a_saved_call_is_replayed_and_saved_in_the_same_format(tmp_path, ran):
    save_file(INPUTS, tmp_path / "old", METADATA | {"scalars": json.dumps(SCALARS)})
    contract, call = check.load(tmp_path / "old")
    assert contract is gqa.LM_HEAD
    check.save(check.rerun(contract, call, "cpu", "cpu"), tmp_path / "new")
    assert ran.launches == [("lm_head", "cpu")]

    expected = INPUTS | {"expected.out": LOGITS, "actual.out": LOGITS}
    torch.testing.assert_close(load_file(tmp_path / "new"), expected, rtol=0, atol=0)
    with safe_open(tmp_path / "new", "pt") as file:
        metadata = file.metadata()
    scalars = json.loads(metadata.pop("scalars"))
    assert metadata == METADATA
    assert scalars.items() >= (SCALARS | {"executor": "cpu"}).items()
