import json
from xml.etree import ElementTree

import pytest
import torch

import torch_pypto
from tests.helpers.calls import launch
from tests.helpers.models import tiny
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.families.gqa import LM_HEAD
from torch_pypto._ops.samples.gqa import Sample


def read(path):
    """The spans' names in order of time, the number of dependencies, and the notes."""
    trace = json.loads(path.read_text())
    events = trace["traceEvents"]
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda span: span["ts"])
    assert all(span["dur"] >= 0 for span in spans)
    picture = " ".join(ElementTree.parse(path.with_suffix(".svg")).getroot().itertext())
    names, notes = [span["name"] for span in spans], trace["otherData"]["notes"]
    assert all(text in picture for text in (*names, *notes))
    return names, sum(event["ph"] == "s" for event in events), notes


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_each_level_adds_to_the_one_before(level, tmp_path, ran):
    model, tokens = torch_pypto.patch(tiny(), strict=True), torch.tensor([[1, 2, 3]])
    with torch_pypto.profile(tmp_path / "a" / "b", level):
        logits = model(tokens).logits
    names, edges, notes = read(tmp_path / "a" / "b" / "profile.json")
    assert [(name, "cpu") for name in names if name != "between ops"] == ran.launches
    assert len(ran.launches) >= 2
    assert (edges > 0) == (level >= 2)
    assert any(note.startswith("Level 3: no data") for note in notes) == (level >= 3)
    assert ("between ops" in names) == (level == 4)
    assert torch.equal(logits, model(tokens).logits)


def test_level_0_writes_nothing(tmp_path):
    with torch_pypto.profile(tmp_path / "off", 0):
        launch(LM_HEAD, Sample().operands(LM_HEAD))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("level", [-1, 5, 2.0, "4", True, None])
def test_other_levels_are_refused(level, tmp_path):
    with pytest.raises(ValueError, match="0, 1, 2, 3 or 4"), torch_pypto.profile(tmp_path, level):
        pass


def test_a_block_that_fails_keeps_what_ran(tmp_path):
    with pytest.raises(KeyError), torch_pypto.profile(tmp_path):
        launch(LM_HEAD, Sample().operands(LM_HEAD), "reference")
        raise KeyError
    assert read(tmp_path / "profile.json")[0] == ["lm_head"]


def test_an_empty_block_says_so(tmp_path):
    with torch_pypto.profile(tmp_path, 1):
        pass
    assert read(tmp_path / "profile.json") == ([], 0, ["Level 1: no data. No fused op ran."])


@pytest.mark.slow
@pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")
def test_sim_adds_the_modelled_cores(tmp_path):
    with torch_pypto.profile(tmp_path, 3):
        launch(LM_HEAD, Sample().operands(LM_HEAD), "sim")
    assert read(tmp_path / "profile.json")[0] == ["lm_head"]
    names, edges, _ = read(tmp_path / "profile-0-lm_head.json")
    assert set(names) == {"lm_head", "dispatch", "poll", "resolve"}
    assert edges > 0
